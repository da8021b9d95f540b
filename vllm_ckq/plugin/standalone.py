"""Real vLLM linear layers outside an engine, so that vLLM's kernels can be timed beside ours."""

import copy
import functools
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from vllm_ckq.synthetic import DEVICE, MOST_TOKENS, AnyFormat, Model, stored_tensors, write_config
from vllm_ckq.weight import QuantizedWeight


def _start_one_rank() -> None:
    store = Path(tempfile.mkdtemp(), "store").as_uri()
    distributed.init_distributed_environment(1, 0, store, 0, current_platform.dist_backend)
    distributed.initialize_model_parallel(1, 1)
    renew_workspace()


def renew_workspace() -> None:
    """Free the scratch memory that stock kernels share. No graph that uses it may run again."""
    reset_workspace_manager()
    init_workspace_manager(torch.device(DEVICE, 0))  # or Marlin clears locks on each call


@functools.cache
def _config_and_folder(model: Model, form: AnyFormat, flags: str) -> tuple[Any, object]:
    """The folder lasts as long as the cache holds it."""
    folder = tempfile.TemporaryDirectory()
    write_config(model, form, Path(folder.name))
    lengths = {"max_model_len": 4096, "max_num_batched_tokens": MOST_TOKENS}
    small = {"skip_tokenizer_init": True, "enforce_eager": True, **lengths}
    arguments = EngineArgs(model=folder.name, **small, **json.loads(flags))
    return arguments.create_engine_config(), folder


@contextmanager
def engine_config(model: Model, form: AnyFormat, **flags: Any) -> Iterator[Any]:
    """Make current the config of an engine with these flags, without starting one."""
    config = copy.copy(_config_and_folder(model, form, json.dumps(flags))[0])
    # Layers register themselves here, where the cache must not keep them alive.
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    with set_current_vllm_config(config), set_default_torch_dtype(form.dtype):
        if not distributed.model_parallel_is_initialized():
            _start_one_rank()
        yield config


def loaded_layers(config: Any, weights: Sequence[QuantizedWeight]) -> Any:
    """Return a layer for each weight, as it is before `finish_loading`."""
    layers = torch.nn.ModuleList()
    stored = functools.cache(stored_tensors)  # Weights may repeat.
    for index, weight in enumerate(weights):
        n, k = weight.shape
        options = {"bias": False, "return_bias": False, "prefix": f"model.layers.{index}.linear"}
        with torch.device(DEVICE):
            layer = RowParallelLinear(k, n, quant_config=config.quant_config, **options)
        for name, tensor in stored(weight).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor)
        layers.append(layer)
    return layers


def finish_loading(config: Any, layers: Any) -> None:
    """Let each layer's kernel reorder its weight."""
    process_weights_after_loading(layers, config.model_config, torch.device(DEVICE))


def kernel_name(layer: Any) -> str:
    """Return the class name of the stock kernel behind a layer."""
    kernel = getattr(layer.quant_method, "fp8_linear", None) or layer.scheme.kernel
    return type(kernel).__name__
