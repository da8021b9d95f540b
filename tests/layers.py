"""Builds and loads one of vLLM's linear layers, inside the process of `test_layers.py`."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.cases import assert_right


def parsed(config):
    from vllm_ckq.plugin.config import config_for

    if not isinstance(config, dict):
        return config
    result = config_for(config)
    result.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    return result


def make_layer(kind, config, *sizes, rank=0, ranks=1, prefix="proj", bias=False, **options):
    from vllm.model_executor.layers import linear, vocab_parallel_embedding

    module = linear if hasattr(linear, kind) else vocab_parallel_embedding
    place = {
        "get_tensor_model_parallel_rank": lambda: rank,
        "get_tensor_model_parallel_world_size": lambda: ranks,
    }
    with mock.patch.multiple(module, **place):
        return getattr(module, kind)(
            *sizes, bias=bias, quant_config=parsed(config), prefix=prefix, **options
        )


def load(layer, tensors, *shard_id):
    for name, tensor in tensors.items():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor, *shard_id)
    return layer


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_twice(layer, first, second):
    """`first` and `second` load the layer."""
    from vllm.model_executor.model_loader.reload import layerwise

    layerwise.record_metadata_for_reloading(layer)
    first()
    layer.quant_method.process_weights_after_loading(layer)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layerwise.initialize_layerwise_reload(layer)
    second()
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    return layer


def assert_serves(layer, dense):
    """Any dynamic quantization keeps these inputs, as they have one magnitude."""
    x = torch.randn(3, dense.shape[1]).sign()
    assert_right(finish(layer).quant_method.apply(layer, x), x, dense)


@contextlib.contextmanager
def refused(*causes):
    with pytest.raises(ValueError, match=r"ckq cannot (load|serve) \w*proj: ") as caught:
        yield
    assert all(cause in str(caught.value) for cause in causes), caught.value
