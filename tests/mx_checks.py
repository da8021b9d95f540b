"""MX checkpoints, and fp8 activations on 4-bit weights. `test_layers.py` runs the checks."""

import contextlib
import functools
import itertools
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests import checkpoints
from tests import expert_layers as experts
from tests.cases import E2M1, assert_right, exact, random_mx, random_weight
from tests.checkpoints import (
    GPT_OSS,
    compressed_mx_config,
    compressed_w4a8_config,
    modelopt_config,
    quark_mx_config,
    stored,
)
from tests.layers import assert_serves, finish, load, load_twice, make_layer, parsed, refused
from tests.mx_cases import E4M3, E5M2, every_scale
from vllm_ckq import Glu
from vllm_ckq.layouts import preshuffled
from vllm_ckq.target import Target

FAMILIES = [
    (compressed_mx_config(E2M1), E2M1),
    (compressed_mx_config(E4M3), E4M3),
    (quark_mx_config(E2M1), E2M1),
    (quark_mx_config(E5M2), E5M2),
    (modelopt_config(), E4M3),
]
FORMS = [
    experts.Form(config, functools.partial(random_mx, element=element), checkpoints.mx)
    for config, element in FAMILIES
]
W4A8 = [compressed_w4a8_config(128, True, format=f) for f in ("pack-quantized", "int-quantized")]


def _with_settings(**settings):
    from vllm.config import get_current_vllm_config

    return mock.patch.dict(get_current_vllm_config().additional_config, ckq=settings)


def _assert_keeps_x(layer, dense):
    """Unlike those of `assert_serves`, these inputs would suffer from any quantization."""
    x = torch.randn(40, dense.shape[1])
    assert_right(finish(layer).quant_method.apply(layer, x), x, dense)


def _assert_quantizes_x(layer, dense):
    x = torch.randn(40, dense.shape[1])
    scales = x.float().abs().amax(1, keepdim=True) / 448
    rounded = (x.float() / scales).to(E4M3).double() * scales
    y = finish(layer).quant_method.apply(layer, x).double()
    to_rounded, to_exact = ((y - t.double() @ dense.T).norm() for t in (rounded, x))
    assert to_rounded < to_exact / 2


def check_mx_ranks_may_cut_a_group_or_a_word():
    for (config, element), k, rank in itertools.product(FAMILIES, [256, 2880, 4 * 42], range(4)):
        weight = random_mx(40, k, element)
        layer = make_layer("RowParallelLinear", config, k, 40, rank=rank, ranks=4)
        _assert_keeps_x(
            load(layer, checkpoints.mx(weight, config)), exact(weight).chunk(4, 1)[rank]
        )


def check_a_reload_keeps_what_hoppers_kernels_assume_of_scales():
    config = compressed_mx_config(E4M3)

    def reloaded(dtype, *sizes):
        layer = make_layer("ReplicatedLinear", config, 64, 16, params_dtype=dtype)
        tensors = [checkpoints.mx(random_mx(16, 64, E4M3, size=size), config) for size in sizes]
        with mock.patch.object(preshuffled, "Target", mock.Mock(of=lambda _: Target("sm90"))):
            return load_twice(layer, *(functools.partial(load, layer, one) for one in tensors))

    for dtype, far, cause in (torch.bfloat16, 20, "pass 2^7"), (torch.float16, -20, "fp16's range"):
        assert reloaded(dtype, far, -4).quant_method.layout[-1] == "fp8-moderate-scales"
        with refused(cause):
            reloaded(dtype, -4, far)


def check_mx_merged_layers_and_a_padded_head():
    for (config, element), rank in itertools.product(FAMILIES, range(2)):
        weights, place = [random_mx(n, 96, element) for n in (200, 36)], {"rank": rank, "ranks": 2}
        layer = make_layer("MergedColumnParallelLinear", config, 96, [200, 36], **place)
        for index, weight in enumerate(weights):
            load(layer, checkpoints.mx(weight, config), index)
        _assert_keeps_x(layer, torch.cat([exact(w).chunk(2)[rank] for w in weights]))
    packed = compressed_mx_config(E2M1, ignore=[])
    packed["config_groups"]["group_0"]["targets"] = ["lm_head"]
    for config, element in [(packed, E2M1), (modelopt_config(ignore=[]), E4M3)]:
        weight = random_mx(336, 128, element)
        layer = make_layer("ParallelLMHead", config, 336, 128, rank=1, ranks=2, prefix="lm_head")
        padded = torch.cat([exact(weight), torch.zeros(48, 128)])
        _assert_keeps_x(load(layer, checkpoints.mx(weight, config)), padded[192:])


def check_mx_keeps_every_code_and_scale_in_its_stored_size():
    for (config, element), typed in itertools.product(FAMILIES, [False, True]):
        weight = every_scale(element, torch.bfloat16)
        tensors = checkpoints.mx(weight, config)
        if typed:
            tensors = dict(zip(tensors, (weight.values, weight.scales), strict=True))
        layer = load(make_layer("ReplicatedLinear", config, 128, 64), tensors)
        sizes = [sum(p.nbytes for p in layer.parameters())]
        y = finish(layer).quant_method.apply(layer, torch.eye(128))
        assert torch.equal(y.T, exact(weight).float().bfloat16())
        sizes.append(sum(p.nbytes for p in layer.parameters()))
        assert sizes == [sum(t.nbytes for t in tensors.values())] * 2


def check_mx_experts_cut_anywhere_and_spread_over_ranks():
    places = [(128, experts.expert_ranks(2)), (192, experts.tensor_ranks(4))]
    for form, (inner, ranks) in itertools.product(FORMS, [*places, (168, places[1][1])]):
        block = form.block(inner, bias=True)
        layers = [experts.make_layer(form.config, inner, place=p, has_bias=True) for p in ranks]
        experts.assert_serve([experts.finish(e, form.tensors(block)) for e in layers], block)


def _one_nan(tensor):
    spoiled = tensor.clone()
    spoiled.view(torch.uint8).view(-1)[-1] = 255
    return spoiled


def _faults(values, scales):
    """Yields a tensor's name, a change that spoils it or None to drop it, and the cause."""
    yield scales, _one_nan, "scales hold a NaN"
    for name in (values, scales):
        yield name, None, "is missing"
        yield name, lambda t: t[..., 1:], "does not fit"
        yield name, lambda t: t[1:], "does not fit"
        yield name, lambda t: t.repeat(2, 1), "along axis 0"
        yield name, torch.Tensor.float, "It should be torch."


def _spoiled(tensors, name, change):
    others = {key: tensor for key, tensor in tensors.items() if key != name}
    return others | ({name: change(tensors[name])} if change else {})


def check_bad_mx_tensors_stop_with_layer_tensor_and_cause():
    for form in FORMS:
        good, routed = form.store(form.make(64, 128), form.config), form.tensors(form.block(64))
        for name, change, cause in _faults(*good):
            layer = make_layer("MergedColumnParallelLinear", form.config, 128, [64, 64])
            with refused(name, cause):
                finish(load(load(layer, good, 0), _spoiled(good, name, change), 1))
            name = f"3.down_proj.{name}"
            with pytest.raises(ValueError, match=f"ckq cannot load {experts.PREFIX}: ") as caught:
                experts.finish(experts.make_layer(form.config, 64), _spoiled(routed, name, change))
            assert name in str(caught.value)
            assert cause in str(caught.value)
    config, weight = FAMILIES[0][0], random_mx(64, 66)
    layer = make_layer("RowParallelLinear", config, 66, 64, ranks=2)
    with refused("must end on a whole byte"):
        finish(load(layer, checkpoints.mx(weight, config)))


def _gpt_oss_tensors(block):
    rows = [
        [checkpoints.mx(w, GPT_OSS) for w in ws] for ws in (block.gates, block.ups, block.downs)
    ]
    found = {}
    for name, stacks in [
        ("blocks", [torch.stack([t["weight"].unflatten(1, (-1, 16)) for t in r]) for r in rows]),
        ("scales", [torch.stack([t["weight_scale"] for t in r]) for r in rows]),
        ("bias", block.biases),
    ]:
        found[f"gate_up_proj_{name}"] = torch.stack(list(stacks[:2]), 2).flatten(1, 2)
        found[f"down_proj_{name}"] = stacks[2]
    return found


def _gpt_oss_experts(config, inner, hidden=experts.HIDDEN, place=None):
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    options = {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
    return experts.make_layer(config, inner, hidden, place, has_bias=True, **options)


def _load_gpt_oss(tensors, inner, hidden, place):
    """Runs the model's own renaming and loading, for a model that is one layer's experts."""
    from vllm.model_executor.models import gpt_oss

    layer = _gpt_oss_experts(GPT_OSS, inner, hidden, place)
    model = gpt_oss.GptOssModel.__new__(gpt_oss.GptOssModel)
    torch.nn.Module.__init__(model)
    owner = model
    for name in ("layers", "0", "mlp", "experts"):
        owner.add_module(name, owner := torch.nn.Module())
    owner.routed_experts = layer
    model.parallel_config = SimpleNamespace(enable_expert_parallel="use_ep" in place)
    model.config = SimpleNamespace(
        num_local_experts=experts.COUNT, intermediate_size=inner, quantization_config=GPT_OSS
    )
    spread = SimpleNamespace(
        world_size=place.get("ep_size", 1), rank_in_group=place.get("ep_rank", 0)
    )
    cut = place.get("tp_size", 1), place.get("tp_rank", 0)
    named = [(f"layers.0.mlp.experts.{name}", tensor) for name, tensor in tensors.items()]
    with (
        mock.patch.object(gpt_oss, "get_ep_group", return_value=spread),
        mock.patch.object(
            gpt_oss.FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", return_value=cut
        ),
    ):
        model.load_weights(gpt_oss.GptOssForCausalLM.hf_to_vllm_mapper.apply(named))
    return finish(layer)


def check_gpt_oss_as_published_on_each_rank():
    """vLLM gives four ranks 23, 23, 23 and 21 of the 90 groups."""
    glu = Glu(alpha=1.702, beta=1, limit=7)
    for inner, hidden, places, streamed in [
        (2880, 64, experts.tensor_ranks(4), False),
        (64, 2880, experts.expert_ranks(2), False),
        (96, 64, experts.tensor_ranks(2), True),
    ]:
        block = FORMS[0].block(inner, bias=True, hidden=hidden)
        tensors = _gpt_oss_tensors(block)
        if streamed:
            tensors = {f"{e}.{n}": t[e] for n, t in tensors.items() for e in range(experts.COUNT)}
        layers = [_load_gpt_oss(tensors, inner, hidden, place) for place in places]
        experts.assert_serve(layers, block, spread=8, glu=glu)


def check_bad_gpt_oss_tensors_stop_with_layer_tensor_and_cause():
    good = _gpt_oss_tensors(FORMS[0].block(64, bias=True))
    for name, change, cause in [
        *((name, None, r"\[0\] is missing") for name in good),
        ("down_proj_scales", _one_nan, r"\[3\]$"),
        ("down_proj_scales", lambda t: t[1:], "should have 4 experts"),
        ("gate_up_proj_scales", lambda t: t[:, 1:], "128 entries along axis 0"),
        ("gate_up_proj_blocks", lambda t: t[:, :, 1:].contiguous(), "64 entries along axis 1"),
    ]:
        with pytest.raises(ValueError, match=f"cannot load {experts.PREFIX}: .*{name}.*{cause}"):
            _load_gpt_oss(_spoiled(good, name, change), 64, experts.HIDDEN, {})


def check_gpt_oss_tensors_that_vllm_would_crop_are_refused():
    good = _gpt_oss_tensors(FORMS[0].block(64, bias=True))
    for name, tensor in good.items():
        config, longer = parsed(GPT_OSS), good | {name: torch.cat([tensor, tensor], -1)}
        with tempfile.TemporaryDirectory() as folder:
            named = {f"{experts.PREFIX}.{key}": t for key, t in longer.items()}
            save_file(named, f"{folder}/model.safetensors", {"format": "pt"})
            config.maybe_update_config(folder)
            with (
                mock.patch("vllm_ckq.plugin.config.config_for", return_value=config),
                pytest.raises(ValueError, match=f"{experts.PREFIX}: the checkpoint's {name} is"),
            ):
                _gpt_oss_experts(None, 64)


def _left(config, build):
    """Returns why the layer stays with stock code, or None. Stock code is stopped when asked."""
    from vllm_ckq.plugin.method import logger

    stock = type(parsed(config)).__bases__[-1]
    with (
        mock.patch.object(stock, "get_quant_method", side_effect=experts.AskedStockCode),
        mock.patch.object(logger, "info_once") as info,
        contextlib.suppress(experts.AskedStockCode),
    ):
        build(config)
        return None
    return info.call_args.args[-1]


def _dense(config):
    return make_layer("ReplicatedLinear", config, 256, 64)


def check_gpt_oss_experts_that_ckq_cannot_load_stay_with_stock_code():
    build = functools.partial(_gpt_oss_experts, inner=96)
    assert "in its own way" in _left(quark_mx_config(E2M1), build)
    crowded = functools.partial(build, place=experts.tensor_ranks(4)[0])
    assert _left(GPT_OSS, crowded) == "the last rank holds no group"


def check_experts_that_neither_ckq_nor_stock_code_can_serve_are_refused():
    from vllm.utils.torch_utils import set_default_torch_dtype

    with pytest.raises(ValueError, match=r"activation .* no stock kernel reads unpacked int4"):
        experts.make_layer(W4A8[1], activation="swiglustep")
    with set_default_torch_dtype(torch.float16), pytest.raises(ValueError, match="lacks this"):
        experts.make_layer(modelopt_config(), activation="swiglustep")


def check_declared_fp8_activations_on_4_bit_weights():
    weight = random_weight(64, 4 * 171, 128)
    for config, rank in itertools.product(W4A8, range(4)):
        layer = make_layer("RowParallelLinear", config, 4 * 171, 64, rank=rank, ranks=4)
        _assert_quantizes_x(load(layer, stored(weight, config)), exact(weight).chunk(4, 1)[rank])
    for config in W4A8:
        form = experts.int4_form(mock.Mock(return_value=config), 128, True)
        block = form.block()
        experts.assert_serve(
            [experts.finish(experts.make_layer(config), form.tensors(block))], block
        )
    with refused("weight is torch.int8", "between -8 and 7"):
        load(_dense(W4A8[1]), {"weight": torch.full((64, 256), 8, dtype=torch.int8)})

    static = quark_mx_config(E2M1)
    inputs = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    static["global_quant_config"]["input_tensors"] = inputs
    weight = random_mx(64, 256)
    tensors = checkpoints.mx(weight, static) | {"input_scale": torch.tensor(2**-10)}
    assert_serves(load(_dense(static), tensors), exact(weight) * 448 / 2**10)


def check_fp8_activations_are_a_setting_for_4_bit_linear_layers():
    int4, ordered = random_weight(64, 256), checkpoints.gptq_config(128, True, desc_act=True)
    for config, weight, store, permitted in [
        (checkpoints.compressed_tensors_config(128, True), int4, stored, True),
        (ordered, checkpoints.Shuffled(int4), stored, True),
        (compressed_mx_config(E2M1), random_mx(64, 256), checkpoints.mx, True),
        (compressed_mx_config(E4M3), random_mx(64, 256, E4M3), checkpoints.mx, False),
    ]:
        _assert_keeps_x(load(_dense(config), store(weight, config)), exact(weight))
        with _with_settings(activations="fp8"):
            layer = load(_dense(config), store(weight, config))
        (_assert_quantizes_x if permitted else _assert_keeps_x)(layer, exact(weight))
    with _with_settings(activations="fp8"):
        block, layer = FORMS[0].block(), experts.make_layer(FORMS[0].config)
        config = checkpoints.awq_config(128, True, lm_head=True)
        head = make_layer("ParallelLMHead", config, 64, 256, prefix="lm_head")
    experts.assert_serve([experts.finish(layer, FORMS[0].tensors(block))], block)
    _assert_keeps_x(load(head, stored(int4, config)), exact(int4))
    with _with_settings(activations="int8"), pytest.raises(ValueError, match="not 'int8'"):
        _dense(W4A8[0])
