"""What `layers.py` times: real vLLM layers under each backend, the layer API, and cuBLAS."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import vllm_ckq
from vllm_ckq import QuantizedWeight
from vllm_ckq.plugin.method import CkqMethod
from vllm_ckq.plugin.standalone import engine_config, finish_loading, kernel_name, loaded_layers
from vllm_ckq.synthetic import AnyFormat, Model, MxFormat, stored_bytes

Layer = Callable[[Tensor], Tensor]

FORMAT_PEERS = {
    "w4a16": ("machete", "marlin", "humming", "triton", "conch"),
    "fp8": ("deep_gemm", "cutlass", "marlin", "humming", "triton"),
    "mxfp4": ("marlin", "humming"),
    "mxfp8": ("marlin", "humming", "emulation"),
}
"""vLLM's `--linear-backend` choices that have a kernel for each format on Hopper."""
HUMMING_FP8 = "humming-fp8"
"""Humming's MXFP4 as vLLM sets it up when nothing else is asked for: with fp8 activations."""
PEERS = (*dict.fromkeys(peer for peers in FORMAT_PEERS.values() for peer in peers), HUMMING_FP8)
SIDES = ("ckq", "ckq-triton", *PEERS, "ckq-api", "dense")


def is_peer(side: str) -> bool:
    """Return whether a side is one of vLLM's backends."""
    return not side.startswith("ckq") and side not in ("dense", "floor")


def default_sides(format_name: str, form: AnyFormat) -> list[str]:
    """Return every side that can serve the format, and that quantizes x only if ckq may."""
    peers = [*FORMAT_PEERS[format_name]]
    peers += [HUMMING_FP8] if format_name == "mxfp4" and form.activations else []
    return [side for side in SIDES if side in peers or not is_peer(side)]


def _engine_flags(side: str, form: AnyFormat) -> dict[str, Any]:
    if not is_peer(side):
        settings = {"backend": "triton"} if side == "ckq-triton" else {}
        settings |= {"activations": "fp8"} if form.activations else {}
        return {"quantization": "ckq", "additional_config": {"ckq": settings}}
    flags: dict[str, Any] = {"linear_backend": side.partition("-")[0]}
    if side == "humming" and isinstance(form, MxFormat) and form.bits == 4:
        flags["quantization_config"] = {"linear": {"activation": None}}
    return flags


def require_ours(layers: Iterable[Any]) -> None:
    """Stop the benchmark if ckq has left a layer to stock code."""
    for layer in layers:
        if not isinstance(layer.quant_method, CkqMethod):
            raise SystemExit(f"ckq left a layer to {type(layer.quant_method).__name__}")


def _require_peer(side: str, form: AnyFormat, layer: Any) -> None:
    """vLLM picks another kernel, and Humming other activations, with only a warning."""
    backend, kernel = side.partition("-")[0], kernel_name(layer)
    if not kernel.lower().startswith(backend.replace("_", "")):
        raise ValueError(f"vLLM fell back to {kernel}")
    if side == HUMMING_FP8 or (side == "humming" and isinstance(form, MxFormat)):
        bits = layer.scheme.kernel.layer_config.a_dtype.num_bits
        if bits != (8 if side == HUMMING_FP8 else 16):
            raise ValueError(f"Humming chose activations of {bits} bits")


def build(
    side: str, model: Model, form: AnyFormat, weights: Sequence[QuantizedWeight]
) -> list[Layer]:
    """Return one layer for each weight, with its own copy of it."""
    if side == "dense":
        dense = [weight.dequantize(form.dtype) for weight in weights]
        return [functools.partial(torch.matmul, other=matrix.T) for matrix in dense]
    if side == "ckq-api":
        linear = functools.partial(vllm_ckq.linear, activations=form.activations)
        return [functools.partial(linear, weight=vllm_ckq.preshuffle(w)) for w in weights]
    with engine_config(model, form, **_engine_flags(side, form)) as config:
        layers = loaded_layers(config, weights)
        require_ours(() if is_peer(side) else layers)
        finish_loading(config, layers)
    for layer in layers if is_peer(side) else ():
        _require_peer(side, form, layer)
    return list(layers)


def load_cost(
    model: Model, form: AnyFormat, weights: Sequence[QuantizedWeight]
) -> dict[str, float]:
    """Return the time and the memory to preshuffle a whole model, given one decoder layer."""
    stored = stored_bytes(weights)
    before = torch.cuda.memory_allocated()
    with engine_config(model, form, **_engine_flags("ckq", form)) as config:
        layers = loaded_layers(config, [*weights] * model.layers)
        torch.cuda.synchronize()
        start = time.perf_counter()
        finish_loading(config, layers)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    kept = torch.cuda.memory_allocated() - before
    return {"preshuffle_seconds": seconds, "memory_ratio": kept / (stored * model.layers)}
