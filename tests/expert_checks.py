"""vLLM's routed experts one layer at a time. `test_layers.py` runs each `check_` function."""

import itertools
import math
from unittest import mock

import pytest
import torch

from tests.checkpoints import (
    awq_config,
    compressed_tensors_config,
    gptq_config,
)
from tests.expert_layers import (
    ASYMMETRIC_GPTQ,
    AWQ,
    COUNT,
    FORMS,
    FP8,
    INT4,
    MATRICES,
    PREFIX,
    SYMMETRIC_GPTQ,
    AskedStockCode,
    assert_serve,
    expert_ranks,
    finish,
    int4_form,
    make_layer,
    tensor_ranks,
)
from tests.moe_cases import activate
from vllm_ckq import Glu
from vllm_ckq.layouts.orders import ALTERNATING


def check_experts_of_each_format_cut_anywhere():
    """At 768 the ranks cut groups and blocks; at 168, words too, and `down` gains columns."""
    for form, (inner, ranks) in itertools.product(FORMS, [(136, 1), (768, 4), (168, 4)]):
        block = form.block(inner, bias=inner == 168)
        tensors, bias = form.tensors(block), block.biases is not None
        layers = [
            finish(make_layer(form.config, inner, place=place, has_bias=bias), tensors)
            for place in tensor_ranks(ranks)
        ]
        assert_serve(layers, block)
        if form is FP8:  # Hopper's widest tiles need this, and a border at row 192 allows it.
            orders = {layer.quant_method._experts(layer).gate_up.order for layer in layers}
            assert (orders == {ALTERNATING}) == (inner != 168)


def check_experts_spread_over_ranks():
    for form, ranks in itertools.product([INT4, FP8], [2, 3]):
        block = form.block(bias=True)
        layers = [
            finish(make_layer(form.config, place=place, has_bias=True), form.tensors(block))
            for place in expert_ranks(ranks)
        ]
        assert sum(layer.local_num_experts for layer in layers) == COUNT
        assert_serve(layers, block)


def check_experts_activations_are_vllms():
    from vllm.model_executor.layers import activation as stock

    from vllm_ckq.plugin.expert_support import glu_of

    numbers = {"swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
    block = INT4.block(168, bias=True)
    for options, theirs in [
        ({"activation": "gelu"}, stock.GeluAndMul()),
        ({"activation": "gelu_pytorch_tanh"}, stock.GeluAndMul("tanh")),
        ({"swiglu_limit": 1.5}, stock.SiluAndMulWithClamp(1.5)),
        (
            {"activation": "swigluoai_uninterleave", **numbers},
            stock.SiluAndMulWithClamp(*numbers.values()),
        ),
    ]:
        layers = [
            finish(
                make_layer(INT4.config, 168, place=p, has_bias=True, **options), INT4.tensors(block)
            )
            for p in tensor_ranks(2)
        ]
        glu, wide = glu_of(layers[0].moe_config), 3 * torch.randn(9, 64, dtype=torch.float64)
        torch.testing.assert_close(activate(glu, *wide.chunk(2, 1)), theirs.forward_native(wide))
        assert_serve(layers, block, glu=glu)


def check_experts_of_gpt_oss_have_their_rows_interleaved():
    from vllm.model_executor.layers.activation import SwigluOAIAndMul
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    form, glu = int4_form(compressed_tensors_config, 32, True), Glu(alpha=1.702, beta=1, limit=7)
    wide = 9 * torch.randn(9, 64, dtype=torch.float64)
    theirs = SwigluOAIAndMul().forward_native(wide)
    torch.testing.assert_close(activate(glu, wide[:, ::2], wide[:, 1::2]), theirs)
    block = form.block(160, bias=True)
    tensors = form.tensors(block)
    options = {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
    layers = [
        make_layer(form.config, 160, place=p, has_bias=True, **options) for p in tensor_ranks(4)
    ]
    names = ("weight_packed", "weight_scale", "bias")
    for layer, expert, name in itertools.product(layers, range(COUNT), names):
        gate, up, down = (tensors[f"{expert}.{matrix}.{name}"] for matrix in MATRICES)
        for stem, stored in (("w13", torch.stack([gate, up], 1).flatten(0, 1)), ("w2", down)):
            parameter = getattr(layer, f"{stem}_{name}")
            parameter.weight_loader(parameter, stored, name, f"gpt_oss_{stem}", expert)
    assert_serve([finish(layer, {}) for layer in layers], block, spread=4, glu=glu)


def check_experts_with_routing_weights_on_the_input():
    block = FP8.block()
    layer = finish(make_layer(FP8.config, apply_router_weight_on_input=True), FP8.tensors(block))
    assert_serve([layer], block, weight_on_input=True)


def check_experts_stacked_in_the_checkpoint():
    """Qwen3-VL stacks and transposes fp8 experts. Llama 4's loader passes a stack on whole."""
    block = FP8.block(384, hidden=256)
    tensors = FP8.tensors(block)

    def stack(name, *matrices):
        return torch.stack(
            [torch.cat([tensors[f"{e}.{m}.{name}"] for m in matrices]) for e in range(COUNT)]
        )

    stacked = {}
    for name, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
        stacked[f"gate_up_proj{suffix}"] = stack(name, *MATRICES[:2]).mT
        stacked[f"down_proj{suffix}"] = stack(name, MATRICES[2]).mT
    layer = make_layer(FP8.config, 384, 256, is_fused_checkpoint_transposed=True)
    assert_serve([finish(layer, stacked)], block)

    layers = [make_layer(FP8.config, 384, 256, place) for place in expert_ranks(2)]
    for (rank, layer), name in itertools.product(enumerate(layers), ("weight", "weight_scale_inv")):
        for matrix, shard_id in zip(MATRICES, ("w1", "w3", "w2"), strict=True):
            parameter = getattr(layer, f"{'w2' if shard_id == 'w2' else 'w13'}_{name}")
            mine = stack(name, matrix).chunk(2)[rank]
            parameter.weight_loader(parameter, mine, name, shard_id, 2 * rank)
    assert_serve([finish(layer, {}) for layer in layers], block)


def check_experts_follow_rules_for_their_layer():
    rule = {"+:.*experts": {"bits": 4, "group_size": 32, "sym": False}}
    block = ASYMMETRIC_GPTQ.block()
    layer = make_layer(gptq_config(128, True, bits=8, dynamic=rule))
    assert_serve([finish(layer, ASYMMETRIC_GPTQ.tensors(block))], block)
    group = INT4.config["config_groups"]["group_0"]
    for targets in ([r"re:.*experts\.\d+\..*_proj"], [r"re:.*experts\.(gate_up|down)_proj"]):
        config = INT4.config | {"config_groups": {"group_0": group | {"targets": targets}}}
        assert type(make_layer(config).quant_method).__name__ == "CkqMoEMethod"


def check_experts_keep_their_addresses_in_a_layerwise_reload():
    from vllm.model_executor.model_loader.reload import layerwise

    for form in (AWQ, FP8):
        first, second = form.block(bias=True), form.block(bias=True)
        layer = make_layer(form.config, has_bias=True)
        layerwise.record_metadata_for_reloading(layer)
        finish(layer, form.tensors(first))
        addresses = [parameter.data_ptr() for parameter in layer.parameters()]
        layerwise.initialize_layerwise_reload(layer)
        list(layer.load_weights(form.tensors(second).items()))
        assert_serve([layer], second)
        assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses


def check_bad_experts_stop_with_their_cause():
    def one_nan(tensor):
        wide = tensor.float()
        wide.view(-1)[0] = math.nan
        return wide.to(tensor.dtype)

    for form, name, change, cause in [
        (INT4, "3.up_proj.weight_packed", None, "3.up_proj.weight_packed is missing"),
        (INT4, "2.down_proj.weight_scale", None, "2.down_proj.weight_scale is missing"),
        (INT4, "3.gate_proj.weight_zero_point", None, "3.gate_proj.weight_zero_point is missing"),
        (INT4, "2.down_proj.bias", None, "2.down_proj.bias is missing"),
        (INT4, "2.up_proj.bias", one_nan, "biases hold a NaN"),
        (INT4, "2.up_proj.bias", lambda t: t[1:], "up_proj.bias is torch.bfloat16 [255]"),
        (INT4, "2.up_proj.weight_scale", one_nan, "scales hold a NaN"),
        (INT4, "2.up_proj.weight_packed", lambda t: t.repeat(2, 1), "256 entries along axis 0"),
        (INT4, "2.down_proj.weight_scale", lambda t: t.repeat(1, 2), "2 entries along axis 1"),
        (AWQ, "2.gate_proj.qweight", lambda t: t[:, 1:], "32 entries along axis 1"),
        (FP8, "2.down_proj.weight", None, "2.down_proj.weight is missing"),
        (FP8, "2.down_proj.weight", one_nan, "values hold a NaN"),
        (FP8, "2.down_proj.weight", torch.Tensor.bfloat16, "quantizes nothing while loading"),
        (FP8, "2.up_proj.weight_scale_inv", lambda t: t.repeat(2, 1), "2 entries along axis 0"),
        (FORMS[-1], "2.up_proj.weight_scale", lambda t: t.repeat(2), "It should be one value"),
    ]:
        tensors = form.tensors(form.block(bias=True))
        good = tensors.pop(name)
        tensors |= {} if change is None else {name: change(good)}
        with pytest.raises(ValueError, match=f"ckq cannot load {PREFIX}: ") as caught:
            finish(make_layer(form.config, place=expert_ranks(2)[1], has_bias=True), tensors)
        assert cause in str(caught.value)


def check_experts_whose_scales_could_be_misplaced_are_refused():
    with pytest.raises(
        ValueError, match=f"ckq cannot load {PREFIX}: with 200 rows in blocks of 128"
    ):
        make_layer(FP8.config, inner=200)


def _stays_stock(config, **options):
    """Stock code has no kernels on this platform, so it is stopped where it is asked."""
    from vllm_ckq.plugin.config import config_for

    stock = type(config_for(config)).__bases__[-1]
    with mock.patch.object(stock, "get_quant_method", side_effect=AskedStockCode):
        try:
            make_layer(config, **options)
        except AskedStockCode:
            return True
    return False


def check_experts_that_ckq_cannot_compute_stay_with_stock_code():
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    spread = expert_ranks(2)[0]
    for form in (INT4, SYMMETRIC_GPTQ, AWQ, FP8):
        assert not _stays_stock(form.config)
        for options in [
            {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
            {"activation": "swiglustep"},
            {"activation": "swigluoai"},
            {"routed_experts_cls": type("OwnExperts", (RoutedExperts,), {})},
            {"intermediate_size_unpadded": 192},
            {"n_shared_experts": 1, "fuse_shared_experts": True},
            {"place": spread | {"enable_eplb": True}},
            {"place": spread | {"dp_size": 2}},
            {"place": spread | {"all2all_backend": "passthrough"}},
        ]:
            assert _stays_stock(form.config, **options), options
    with pytest.raises(ValueError, match=f"{PREFIX}: .* asymmetric GPTQ experts"):
        make_layer(ASYMMETRIC_GPTQ.config, activation="swiglustep")
    for config in [
        INT4.config | {"ignore": ["re:.*experts.*"]},
        INT4.config | {"ignore": [r"re:.*experts\.\d+\.down_proj"]},
        gptq_config(128, True, dynamic={"-:.*experts": {}}),
        gptq_config(128, True, dynamic={"+:.*experts": {"bits": 8}}),
        awq_config(128, modules_to_not_convert=["experts"]),
        FP8.config | {"ignored_layers": [PREFIX]},
        FP8.config | {"store_dtype": "mxfp4"},
    ]:
        assert _stays_stock(config), config
