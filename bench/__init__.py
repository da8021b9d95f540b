"""Benchmarks. Run them from the checkout, as in `python -m bench.layers`."""
