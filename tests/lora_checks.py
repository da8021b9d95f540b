"""Routed experts inside vLLM's LoRA layer. `test_layers.py` runs each `check_` function."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch

from tests import expert_layers as experts
from tests import moe_cases, order_checks
from tests.cases import exact
from tests.expert_layers import COUNT, TOP_K
from tests.moe_cases import Block, random_routes

RANK, ADAPTERS = 8, [0, -1, 1, 1, 0, -1, 0]
"""Each token's adapter, or -1."""


def _factors(block):
    """Returns A and B of gate, up and down, each with all experts."""
    shapes = [weights[0].shape for weights in (block.gates, block.ups, block.downs)]
    return [
        (0.1 * torch.randn(COUNT, RANK, k), 0.1 * torch.randn(COUNT, n, RANK)) for n, k in shapes
    ]


def _merged(block, factors):
    matrices = [
        torch.stack(list(map(exact, weights))) + b.double() @ a.double()
        for weights, (a, b) in zip((block.gates, block.ups, block.downs), factors, strict=True)
    ]
    return Block(*matrices, block.biases)


def _punica():
    from vllm_ckq.plugin.cpu_lora import TorchPunicaWrapper

    punica = TorchPunicaWrapper(len(ADAPTERS), 1, "cpu")
    punica._token_lora_indices[:], punica.indices_len[0] = torch.tensor(ADAPTERS), len(ADAPTERS)
    return punica


def _adapted(config, tensors, adapters, stacked, **options):
    from vllm.config import LoRAConfig, get_current_vllm_config
    from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA

    engine, dtype = get_current_vllm_config(), torch.get_default_dtype()
    lora = LoRAConfig(max_lora_rank=RANK, max_loras=len(adapters), lora_dtype=dtype)
    with mock.patch.object(engine, "lora_config", lora):
        layer = experts.finish(experts.make_layer(config, has_bias=True, **options), tensors)
    runner = engine.compilation_config.static_forward_context[experts.PREFIX]
    wrapper = (FusedMoE3DWithLoRA if stacked else FusedMoEWithLoRA)(runner)
    wrapper.create_lora_weights(len(adapters), lora, SimpleNamespace(architectures=["Any"]))
    own = slice(None) if layer.expert_map is None else layer.expert_map >= 0
    for index, (gate, up, down) in enumerate(adapters):
        parts = [(gate[0], torch.cat([gate[1], up[1]], 1)), down] if stacked else [gate, down, up]
        wrapper.set_lora(index, *([part[side][own] for part in parts] for side in range(2)))
    wrapper.set_mapping(_punica())
    return layer


def _assert_adapt(config, block, tensors, places, stacked=False, on_input=False):
    (inner, hidden), adapters = block.gates[0].shape, [_factors(block), _factors(block)]
    for gate, up, _ in adapters if stacked else ():
        up[0].copy_(gate[0])
    x, (ids, weights) = (
        torch.randn(len(ADAPTERS), hidden),
        random_routes(len(ADAPTERS), COUNT, TOP_K),
    )
    ids[0, 0] = -1
    options = {"inner": inner, "hidden": hidden, "apply_router_weight_on_input": on_input}
    layers = [_adapted(config, tensors, adapters, stacked, place=p, **options) for p in places]
    y = sum(layer.forward_modular(x, weights, ids).float() for layer in layers).to(x.dtype)
    rows_of = [[t for t, own in enumerate(ADAPTERS) if own == index] for index in (0, 1, -1)]
    none = [(0 * a, b) for a, b in adapters[0]]
    for rows, factors in zip(rows_of, [*adapters, none], strict=True):
        merged, given = _merged(block, factors), (t[rows] for t in (y, x, ids, weights))
        with mock.patch.object(moe_cases, "exact", lambda matrix: matrix):
            merged.assert_right(*given, weight_on_input=on_input)


def check_lora_on_experts_of_any_ranks():
    """At four ranks, `down` gains leading columns."""
    spreads = [experts.tensor_ranks(4), experts.expert_ranks(2)]
    for turn, (form, places) in enumerate(itertools.product([experts.AWQ, experts.FP8], spreads)):
        block = form.block(168, bias=True)
        options = {"stacked": turn % 2 == 0, "on_input": turn > 1}
        _assert_adapt(form.config, block, form.tensors(block), places, **options)


def check_lora_on_act_order_experts():
    for orders, places in [
        ("all", [None]),
        ("pairs", experts.expert_ranks(2)),
        ("none", experts.tensor_ranks(2)),
    ]:
        block, config = order_checks.shuffled_block(168, orders, hidden=136), order_checks.GPTQ
        _assert_adapt(config, block, experts.named_tensors(block, config), places)
