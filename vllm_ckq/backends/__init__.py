"""Kernels that multiply by a preshuffled weight: plain torch, Triton and C++."""
