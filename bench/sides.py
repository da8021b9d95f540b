"""What `layers.py` times: real vLLM layers under each backend, the layer API, and cuBLAS."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import vllm_ckq
from vllm_ckq import QuantizedWeight
from vllm_ckq.plugin.standalone import engine_config, finish_loading, kernel_name, loaded_layers
from vllm_ckq.synthetic import Format, Model, stored_tensors

Layer = Callable[[Tensor], Tensor]

PEERS = ("machete", "marlin", "humming", "triton", "conch")
"""vLLM's `--linear-backend` choices that have a W4A16 kernel."""

_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "ckq": {"quantization": "ckq"},
    "ckq-triton": {"quantization": "ckq", "additional_config": {"ckq": {"backend": "triton"}}},
    **{peer: {"linear_backend": peer} for peer in PEERS},
}
SIDES = (*_ENGINE_FLAGS, "ckq-api", "dense")


def build(side: str, model: Model, form: Format, weights: Sequence[QuantizedWeight]) -> list[Layer]:
    """Return one layer for each weight, with its own copy of it."""
    if side == "dense":
        dense = [weight.dequantize(form.dtype) for weight in weights]
        return [functools.partial(torch.matmul, other=matrix.T) for matrix in dense]
    if side == "ckq-api":
        return [functools.partial(vllm_ckq.linear, weight=vllm_ckq.preshuffle(w)) for w in weights]
    with engine_config(model, form, **_ENGINE_FLAGS[side]) as config:
        layers = loaded_layers(config, weights)
        finish_loading(config, layers)
    for layer in layers if side in PEERS else ():
        if side not in (kernel := kernel_name(layer)).lower():
            raise ValueError(f"vLLM fell back to {kernel}")
    return list(layers)


def load_cost(model: Model, form: Format, weights: Sequence[QuantizedWeight]) -> dict[str, float]:
    """Return the time and the memory to preshuffle a whole model, given one decoder layer."""
    stored = sum(t.nbytes for weight in weights for t in stored_tensors(weight).values())
    before = torch.cuda.memory_allocated()
    with engine_config(model, form, **_ENGINE_FLAGS["ckq"]) as config:
        layers = loaded_layers(config, [*weights] * model.layers)
        torch.cuda.synchronize()
        start = time.perf_counter()
        finish_loading(config, layers)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    kept = torch.cuda.memory_allocated() - before
    return {"preshuffle_seconds": seconds, "memory_ratio": kept / (stored * model.layers)}
