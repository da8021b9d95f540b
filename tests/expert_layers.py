"""Builds and loads vLLM's routed experts, inside the process of `test_layers.py`."""

import dataclasses
import functools
from unittest import mock

import torch

from tests import checkpoints
from tests.cases import random_weight
from tests.checkpoints import (
    awq_config,
    compressed_fp8_config,
    compressed_tensors_config,
    fp8_config,
    gptq_config,
    random_fp8,
)
from tests.moe_cases import Block, random_routes

PREFIX, COUNT, TOP_K, HIDDEN = "model.layers.0.mlp.experts", 4, 2, 128
BLOCK, TENSOR, CHANNEL = (128, 128), (None, None), (1, None)
MATRICES = ("gate_proj", "up_proj", "down_proj")


def named_tensors(block, config, store=checkpoints.stored):
    """Returns the block as a checkpoint holds it, under the names that follow the layer's."""
    found = {}
    for kind, weights in enumerate((block.gates, block.ups, block.downs)):
        for expert, weight in enumerate(weights):
            stored = store(weight, config)
            stored |= {"bias": block.biases[kind][expert]} if block.biases else {}
            found |= {f"{expert}.{MATRICES[kind]}.{name}": t for name, t in stored.items()}
    return found


@dataclasses.dataclass
class Form:
    config: dict
    make: object
    store: object

    def block(self, inner=256, bias=False, hidden=HIDDEN):
        return Block.random(self.make, COUNT, hidden, inner, torch.bfloat16 if bias else None)

    def tensors(self, block):
        """A model drops `g_idx` before its layers see it."""
        found = named_tensors(block, self.config, self.store)
        return {name: tensor for name, tensor in found.items() if not name.endswith(".g_idx")}


def int4_form(make_config, group, symmetric, **more):
    make = functools.partial(
        random_weight, group=group, zeros=not symmetric, scale_dtype=torch.float16, scale=0.02
    )
    return Form(make_config(group, symmetric, **more), make, checkpoints.stored)


def fp8_form(make_config, block, activations, **more):
    store = functools.partial(
        checkpoints.fp8, input_scale=1e-4 if activations == "static" else None
    )
    make = functools.partial(random_fp8, block=block, **more)
    return Form(make_config(block, activations), make, store)


INT4, FP8 = int4_form(compressed_tensors_config, 128, False), fp8_form(fp8_config, BLOCK, "token")
SYMMETRIC_GPTQ, ASYMMETRIC_GPTQ = (
    int4_form(gptq_config, 128, True),
    int4_form(gptq_config, 32, False),
)
AWQ = int4_form(awq_config, 128, False)
FORMS = [
    INT4,
    int4_form(compressed_tensors_config, 32, True),
    int4_form(compressed_tensors_config, None, False),
    SYMMETRIC_GPTQ,
    ASYMMETRIC_GPTQ,
    int4_form(gptq_config, None, False, **checkpoints.GPTQMODEL),
    AWQ,
    FP8,
    fp8_form(fp8_config, TENSOR, "static", element=torch.float8_e5m2),
    fp8_form(compressed_fp8_config, (32, 64), 64),
    fp8_form(compressed_fp8_config, CHANNEL, "token"),
    fp8_form(compressed_fp8_config, TENSOR, "static"),
]


def make_layer(config, inner=256, hidden=HIDDEN, place=None, **options):
    """`place` changes fields of vLLM's parallel config, as another rank would have them."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.fused_moe import layer

    from vllm_ckq.plugin.config import config_for

    get_current_vllm_config().compilation_config.static_forward_context.clear()
    parallel = dataclasses.replace(layer.FusedMoEParallelConfig.make_no_parallel(), **place or {})
    with (
        mock.patch.object(layer, "make_parallel_config", return_value=parallel),
        mock.patch.object(layer.ExpertMapManager, "_init_aiter_shared_experts_topK_buffer"),
    ):
        return layer.FusedMoEFactory(
            COUNT, TOP_K, hidden, inner, quant_config=config_for(config), prefix=PREFIX, **options
        ).routed_experts


def finish(layer, tensors):
    list(layer.load_weights(tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def tensor_ranks(count):
    return [{"tp_size": count, "tp_rank": rank} for rank in range(count)]


def expert_ranks(count):
    return [{"use_ep": True, "ep_size": count, "ep_rank": rank} for rank in range(count)]


def assert_serve(layers, block, spread=1, **options):
    x = spread * torch.randn(6, block.gates[0].shape[1])
    ids, weights = random_routes(len(x), COUNT, TOP_K)
    y = sum(layer.forward_modular(x, weights, ids).float() for layer in layers)
    block.assert_right(y.to(x.dtype), x, ids, weights, **options)


class AskedStockCode(Exception):
    """Stops a layer where it turns to stock code, which has no kernels on this platform."""
