"""Device orders for weights and scales, each with an exact inverse."""

from vllm_ckq.layouts.fragments import LAYOUT_VERSION, PreshuffledWeight, preshuffle, unshuffle

__all__ = ["LAYOUT_VERSION", "PreshuffledWeight", "preshuffle", "unshuffle"]
