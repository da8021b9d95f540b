"""What `layers.py` times: real vLLM layers under each backend, the layer API, and cuBLAS."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import vllm_ckq
from bench.models import DEVICE, Format, Model, stored_tensors, write_config
from vllm_ckq import QuantizedWeight

Layer = Callable[[Tensor], Tensor]

PEERS = ("machete", "marlin", "humming", "triton", "conch")
"""vLLM's `--linear-backend` choices that have a W4A16 kernel."""

_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "ckq": {"quantization": "ckq"},
    "ckq-triton": {"quantization": "ckq", "additional_config": {"ckq": {"backend": "triton"}}},
    **{peer: {"linear_backend": peer} for peer in PEERS},
}
SIDES = (*_ENGINE_FLAGS, "ckq-api", "dense")


@contextmanager
def _engine_config(side: str, model: Model, form: Format) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, form, Path(folder))
        small = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 4096}
        config = EngineArgs(model=folder, **small, **_ENGINE_FLAGS[side]).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(form.dtype):
        if not distributed.model_parallel_is_initialized():
            store = Path(tempfile.mkdtemp(), "store").as_uri()
            distributed.init_distributed_environment(1, 0, store, 0, current_platform.dist_backend)
            distributed.initialize_model_parallel(1, 1)
            init_workspace_manager(torch.device(DEVICE, 0))  # or Marlin clears locks on each call
        yield config


def _loaded_layers(config: Any, weights: Sequence[QuantizedWeight]) -> Any:
    layers = torch.nn.ModuleList()
    for index, weight in enumerate(weights):
        n, k = weight.shape
        options = {"bias": False, "return_bias": False, "prefix": f"model.layers.{index}.linear"}
        with torch.device(DEVICE):
            layer = RowParallelLinear(k, n, quant_config=config.quant_config, **options)
        for name, tensor in stored_tensors(weight).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor)
        layers.append(layer)
    return layers


def build(side: str, model: Model, form: Format, weights: Sequence[QuantizedWeight]) -> list[Layer]:
    """Return one layer for each weight, with its own copy of it."""
    if side == "dense":
        dense = [weight.dequantize(form.dtype) for weight in weights]
        return [functools.partial(torch.matmul, other=matrix.T) for matrix in dense]
    if side == "ckq-api":
        return [functools.partial(vllm_ckq.linear, weight=vllm_ckq.preshuffle(w)) for w in weights]
    with _engine_config(side, model, form) as config:
        layers = _loaded_layers(config, weights)
        process_weights_after_loading(layers, config.model_config, torch.device(DEVICE))
    for layer in layers if side in PEERS else ():
        if side not in (kernel := type(layer.scheme.kernel).__name__).lower():
            raise ValueError(f"vLLM fell back to {kernel}")
    return list(layers)


def load_cost(model: Model, form: Format, weights: Sequence[QuantizedWeight]) -> dict[str, float]:
    """Return the time and the memory to preshuffle a whole model, given one decoder layer."""
    stored = sum(t.nbytes for weight in weights for t in stored_tensors(weight).values())
    before = torch.cuda.memory_allocated()
    with _engine_config("ckq", model, form) as config:
        layers = _loaded_layers(config, [*weights] * model.layers)
        torch.cuda.synchronize()
        start = time.perf_counter()
        process_weights_after_loading(layers, config.model_config, torch.device(DEVICE))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    kept = torch.cuda.memory_allocated() - before
    return {"preshuffle_seconds": seconds, "memory_ratio": kept / (stored * model.layers)}
