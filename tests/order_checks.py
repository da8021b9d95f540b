"""Act-order layers and experts. `test_layers.py` runs each `check_` function."""

import itertools

import pytest
import torch

from tests import expert_layers as experts
from tests.cases import assert_right, exact, random_weight
from tests.checkpoints import (
    Shuffled,
    compressed_tensors_config,
    gptq_config,
    random_groups,
    stored,
)
from tests.layers import assert_serves, finish, load, load_twice, make_layer, refused
from tests.moe_cases import Block

GPTQ = gptq_config(32, False, desc_act=True)


def _configs(group, symmetric):
    return [
        gptq_config(group, symmetric, desc_act=True),
        compressed_tensors_config(group, symmetric, actorder="group"),
    ]


def _weight(n, k, group=32, symmetric=False, groups=None):
    return Shuffled(random_weight(n, k, group, not symmetric, torch.float16, scale=0.02), groups)


def _in_order(k, group=32):
    return (torch.arange(k) // group).int()


def _gathers(layer, k):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer.quant_method.apply(layer, torch.randn(2, k))
    calls = [event for event in profile.events() if event.cpu_parent is None]
    return sum(call.name == "aten::index_select" for call in calls)


def check_act_order_on_ranks_that_cut_k():
    shapes = [(16, 64), (32, 200), (96, 480), (128, 1024), (256, 648)]
    for (group, k), symmetric, ranks in itertools.product(shapes, [False, True], [1, 2, 4]):
        weight = _weight(72, k, group, symmetric)
        for config, rank in itertools.product(_configs(group, symmetric), range(ranks)):
            layer = make_layer("RowParallelLinear", config, k, 72, rank=rank, ranks=ranks)
            assert_serves(load(layer, stored(weight, config)), exact(weight).chunk(ranks, 1)[rank])
            assert ranks > 1 or layer.quant_method.layout[1] == k, "whole groups need no padding"


def check_act_order_with_groups_of_any_size():
    for groups in (torch.randint(8, (256,)), torch.full((256,), 5), torch.arange(256) // 40):
        weight = _weight(64, 256, groups=groups.int())
        layer = load(make_layer("ReplicatedLinear", GPTQ, 256, 64), stored(weight, GPTQ))
        assert torch.equal(layer.quant_method.dequantize_weight(layer).double(), exact(weight))
        assert_serves(layer, exact(weight))


def check_act_order_in_merged_layers_whose_orders_agree_or_not():
    """Four ranks share two key heads. A product is run for each run of equal orders."""
    orders = [random_groups(128, 32), random_groups(128, 32), _in_order(128)]
    for picks, products in [((0, 0, 0), 1), ((0, 1, 1), 2), ((0, 2, 0), 3), ((2, 2, 2), 0)]:
        weights = [
            _weight(n, 128, groups=orders[i]) for n, i in zip((160, 80, 80), picks, strict=True)
        ]
        for config, rank in itertools.product(_configs(32, False), [0, 3]):
            layer = make_layer("QKVParallelLinear", config, 128, 40, 4, 2, rank=rank, ranks=4)
            for name, weight in zip("qkv", weights, strict=True):
                load(layer, stored(weight, config), name)
            q, k, v = map(exact, weights)
            dense = torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])
            x, bias = torch.randn(2, 3, 128), torch.randn(120)
            assert_right(finish(layer).quant_method.apply(layer, x, bias), x, dense, bias)
            assert _gathers(layer, 128) == products


def check_act_order_in_matrices_that_are_fused_on_disk():
    first, second = _weight(96, 128), _weight(64, 128)
    layer = make_layer("MergedColumnParallelLinear", GPTQ, 128, [32, 64, 64])
    load(load(layer, stored(first, GPTQ), (0, 1)), stored(second, GPTQ), 2)
    assert_serves(layer, torch.cat([exact(first), exact(second)]))
    layer = make_layer("MergedColumnParallelLinear", GPTQ, 128, [32, 64])
    assert_serves(load(layer, stored(first, GPTQ)), exact(first))


def check_a_declared_order_that_moves_nothing_costs_no_gather():
    """Static groups leave the columns in order, and compressed-tensors may leave -1 instead."""
    gptq, packed = _configs(128, False)
    weight = _weight(64, 384, 128, groups=_in_order(384, 128))
    unset = stored(weight, packed) | {"weight_g_idx": torch.full((384,), -1, dtype=torch.int32)}
    for (config, tensors), rank in itertools.product(
        [(gptq, stored(weight, gptq)), (packed, unset)], range(4)
    ):
        layer = make_layer("RowParallelLinear", config, 384, 64, rank=rank, ranks=4)
        assert_serves(load(layer, tensors), exact(weight).chunk(4, 1)[rank])
        assert _gathers(layer, 96) == 0
    config, weight = gptq_config(None, True, desc_act=True), random_weight(64, 128, None)
    layer = make_layer("ReplicatedLinear", config, 128, 64)
    assert_serves(load(layer, stored(weight, config)), exact(weight))


def check_act_order_in_a_head_and_in_mla():
    from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj

    config, weight = GPTQ | {"lm_head": True}, _weight(336, 128)
    for rank in range(2):
        layer = make_layer("ParallelLMHead", config, 336, 128, rank=rank, ranks=2, prefix="lm_head")
        padded = torch.cat([exact(weight), torch.zeros(48, 128)])
        assert_serves(load(layer, stored(weight, config)), padded.chunk(2)[rank])
    weight = _weight(256, 128)
    layer = finish(load(make_layer("ColumnParallelLinear", GPTQ, 128, 256), stored(weight, GPTQ)))
    recovered = torch.cat(split_kv_b_proj(layer, torch.bfloat16, 128, 2, 64, 64), -1).flatten(1).T
    assert torch.equal(recovered, exact(weight).float().bfloat16())


def check_a_reload_may_bring_another_order():
    def reloaded(first, second, ranks):
        layer = make_layer("RowParallelLinear", GPTQ, 2048, 64, ranks=ranks)
        loads = [lambda w=w: load(layer, stored(w, GPTQ)) for w in (first, second)]
        return load_twice(layer, *loads)

    plain = _weight(64, 2048, groups=_in_order(2048))
    for second, ranks in itertools.product([_weight(64, 2048), plain], [1, 2]):
        layer, x = reloaded(_weight(64, 2048), second, ranks), torch.randn(3, 2048 // ranks)
        assert_right(layer.quant_method.apply(layer, x), x, exact(second).chunk(ranks, 1)[0])
    with refused("the reloaded g_idx needs a restart, as graphs assume that columns are in order"):
        reloaded(plain, _weight(64, 2048), 1)


def check_vllms_compile_cache_tells_orders_apart():
    from vllm.config import get_current_vllm_config

    keys = []
    for groups in (_in_order(128), None, None):
        layer = make_layer("ReplicatedLinear", GPTQ, 128, 64)
        finish(load(layer, stored(_weight(64, 128, groups=groups), GPTQ)))
        keys.append(str(get_current_vllm_config().compile_factors()))
    assert keys[0] != keys[1] == keys[2]


BAD_INDICES = [
    (lambda t: None, "g_idx is missing"),
    (lambda t: t + 1, "It holds 4, out of range for 4 groups"),
    (lambda t: t - 1, "It holds -1, out of range for 4 groups"),
    (lambda t: t[1:], "It should be 128 integers"),
    (torch.Tensor.float, "It should be 128 integers"),
]


def _changed(tensors, name, change):
    return {key: t for key, t in (tensors | {name: change(tensors[name])}).items() if t is not None}


def check_a_bad_index_stops_with_its_cause():
    for config, name in zip(_configs(32, False), ["g_idx", "weight_g_idx"], strict=True):
        for change, cause in BAD_INDICES:
            good = stored(_weight(64, 128), config)
            layer = load(make_layer("MergedColumnParallelLinear", config, 128, [64, 64]), good, 0)
            with refused(name, cause):
                finish(load(layer, _changed(good, name, change), 1))
    for config in (gptq_config(32, False), compressed_tensors_config(32, False, actorder="weight")):
        with refused("out of order, but no activation order is declared"):
            load(make_layer("ReplicatedLinear", config, 128, 64), stored(_weight(64, 128), config))


def shuffled_block(inner, orders, group=32, symmetric=False, hidden=experts.HIDDEN):
    """`orders` says which gates and ups share one: "all", "pairs", "none", or "natural"."""
    block = Block.random(
        lambda n, k: _weight(n, k, group, symmetric), experts.COUNT, hidden, inner, torch.bfloat16
    )
    for e, weights in itertools.product(range(experts.COUNT), (block.gates, block.ups)):
        groups = {
            "all": block.gates[0].groups,
            "pairs": block.gates[e].groups,
            "none": weights[e].groups,
            "natural": _in_order(hidden, group),
        }[orders]
        weights[e] = Shuffled(weights[e].grouped, groups)
    return block


def _experts(config, block, place=None):
    inner, hidden = block.gates[0].shape
    return experts.make_layer(config, inner, hidden, place, has_bias=True)


def _assert_experts_serve(config, block, places):
    layers = [
        experts.finish(_experts(config, block, p), experts.named_tensors(block, config))
        for p in places
    ]
    experts.assert_serve(layers, block)
    return layers


def check_act_order_experts_on_any_ranks():
    """A hidden size of 136 has a ragged group."""
    spreads = [[None], experts.tensor_ranks(4), experts.expert_ranks(3)]
    for orders, places in itertools.product(["all", "pairs", "none", "natural"], spreads):
        for config, symmetric, hidden in [(GPTQ, False, 136), (_configs(32, True)[1], True, 128)]:
            block = shuffled_block(168, orders, symmetric=symmetric, hidden=hidden)
            layers = _assert_experts_serve(config, block, places)
            assert (layers[0].quant_method.order_name is None) == (orders == "natural")


def check_act_order_experts_whose_down_is_in_order():
    block = shuffled_block(168, "pairs")
    block.downs = [Shuffled(weight.grouped, _in_order(168)) for weight in block.downs]
    _assert_experts_serve(GPTQ, block, experts.tensor_ranks(4))


def check_act_order_experts_skip_slots_without_an_expert():
    block, x = shuffled_block(64, "pairs"), torch.randn(3, experts.HIDDEN)
    ids = torch.tensor([[-1, 2], [-1, -1], [3, 3]], dtype=torch.int32)
    weights = torch.rand(3, 2, dtype=torch.float32)
    for places in ([None], experts.expert_ranks(2)):
        layers = _assert_experts_serve(GPTQ, block, places)
        block.assert_right(sum(e.forward_modular(x, weights, ids) for e in layers), x, ids, weights)


def check_act_order_experts_reload_with_another_order():
    def reloaded(first, second):
        layer = _experts(GPTQ, first)
        loads = [
            lambda b=b: list(layer.load_weights(experts.named_tensors(b, GPTQ).items()))
            for b in (first, second)
        ]
        return load_twice(layer, *loads)

    second = shuffled_block(64, "pairs")
    experts.assert_serve([reloaded(shuffled_block(64, "pairs"), second)], second)
    with pytest.raises(ValueError, match="graphs assume that experts share an order"):
        reloaded(shuffled_block(64, "all"), second)


def check_a_bad_index_of_an_expert_stops_with_its_cause():
    block, name = shuffled_block(128, "pairs"), "3.down_proj.g_idx"
    cases = [(GPTQ, change, cause) for change, cause in BAD_INDICES]
    for config, change, cause in [*cases, (gptq_config(32, False), None, "no activation order")]:
        tensors = experts.named_tensors(block, config)
        tensors = _changed(tensors, name, change) if change else {name: tensors[name]}
        with pytest.raises(ValueError, match=f"load {experts.PREFIX}: .*{name}") as caught:
            experts.finish(_experts(config, block, experts.expert_ranks(2)[1]), tensors)
        assert cause in str(caught.value)


def check_act_order_never_reaches_a_stock_kernel():
    """It would drop the index and answer wrongly."""
    gptq, packed = _configs(128, True)
    for config in (gptq, packed):
        with pytest.raises(ValueError, match=r"ckq lacks the activation .* reads act-order"):
            experts.make_layer(config, activation="swiglustep")
    packed["config_groups"]["group_0"]["weights"]["num_bits"] = 8
    for config in (gptq | {"bits": 8}, packed):
        with refused("no stock kernel reads act-order"):
            make_layer("ReplicatedLinear", config, 128, 64)
