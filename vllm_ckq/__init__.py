"""Fast W4A16 linear layers, for vLLM and for plain torch. See docs/layer-api.md."""

from vllm_ckq.layouts import PreshuffledWeight, preshuffle, unshuffle
from vllm_ckq.ops.linear import linear, warm_up
from vllm_ckq.weight import QuantizedWeight

__all__ = ["PreshuffledWeight", "QuantizedWeight", "linear", "preshuffle", "unshuffle", "warm_up"]
