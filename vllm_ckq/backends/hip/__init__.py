"""Compiles and launches the C++ sources in `kernels/`."""
