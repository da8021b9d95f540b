"""The torch operators, and the choice of kernel behind them."""
