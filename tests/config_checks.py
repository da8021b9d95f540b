"""Which layer gets which scheme, in each family of configs. `test_layers.py` runs the checks."""

import contextlib
import itertools
import json
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests import checkpoints
from tests import expert_layers as experts
from tests.cases import exact, random_weight
from tests.checkpoints import (
    GPTQMODEL,
    auto_round_config,
    awq_config,
    compressed_fp8_config,
    compressed_tensors_config,
    fp8_config,
    gptq_config,
    quark_config,
    random_fp8,
    stored,
)
from tests.layers import assert_serves, finish, load, make_layer, parsed, refused

V2 = {"checkpoint_format": "gptq_v2"}
FAMILIES = [
    (gptq_config, False, {}),
    (gptq_config, False, GPTQMODEL),
    (gptq_config, False, V2),
    (compressed_tensors_config, False, {}),
    (awq_config, False, {}),
    (quark_config, True, {}),
    (quark_config, False, {}),
    (quark_config, False, {"dtype": "int4", "pack_method": "order"}),
    (auto_round_config, True, {}),
    (auto_round_config, False, {"packing_format": "auto_round"}),
    (auto_round_config, False, {"packing_format": "auto_round:gptqmodel"}),
    (auto_round_config, False, {"packing_format": "auto_round:auto_awq"}),
]


def _weight(n, k, group, symmetric):
    return random_weight(n, k, group, not symmetric, torch.float16)


def check_each_int4_family_with_rare_groups_and_a_ragged_one():
    """Multiplying the identity shows that no fp16 scale was rounded to the model's bf16."""
    for (make, symmetric, more), group in itertools.product(FAMILIES, [16, 96, 256, None]):
        config, weight = make(group, symmetric, **more), _weight(40, 600, group, symmetric)
        for rank in range(2):
            layer = make_layer("RowParallelLinear", config, 600, 40, rank=rank, ranks=2)
            y = finish(load(layer, stored(weight, config))).quant_method.apply(
                layer, torch.eye(300)
            )
            assert torch.equal(y.T, exact(weight).chunk(2, 1)[rank].float().bfloat16()), config
        layer = make_layer("MergedColumnParallelLinear", config, 600, [40, 40], rank=1, ranks=2)
        for index in range(2):
            load(layer, stored(weight, config), index)
        assert_serves(layer, exact(weight)[20:].repeat(2, 1))


def _assert_experts_serve(form, inner, ranks, hidden=experts.HIDDEN, config=None):
    block = form.block(inner, hidden=hidden)
    with mock.patch(
        "vllm_ckq.plugin.config.config_for", return_value=parsed(config or form.config)
    ):
        layers = [experts.make_layer(None, inner, hidden, p) for p in experts.tensor_ranks(ranks)]
    experts.assert_serve([experts.finish(e, form.tensors(block)) for e in layers], block)


def check_experts_of_each_int4_family_with_rare_and_ragged_groups():
    groups = itertools.cycle([16, 96, 256, 96, None])
    for (make, symmetric, more), group in zip(FAMILIES, groups, strict=False):
        _assert_experts_serve(experts.int4_form(make, group, symmetric, **more), 328, 2, hidden=264)


@contextlib.contextmanager
def _folder(names=(), **files):
    with tempfile.TemporaryDirectory() as folder:
        save_file({name: torch.zeros(1).int() for name in names}, Path(folder, "model.safetensors"))
        for name, settings in files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(settings))
        yield folder


def check_experts_with_ragged_fp8_blocks_unless_fused_on_disk():
    def told(folder):
        config = parsed(experts.FP8.config)
        config.maybe_update_config(folder)
        return config

    with _folder([f"{experts.PREFIX}.0.up_proj.weight_scale_inv"]) as folder:
        for inner, ranks in itertools.product([200, 248, 136], [1, 2]):
            _assert_experts_serve(experts.FP8, inner, ranks, 200, told(folder))
    for fused in ("gate_up_proj_scale_inv", "0.gate_up_proj.weight_scale_inv"):
        refusal = pytest.raises(ValueError, match="gate and up must be separate")
        with _folder([f"{experts.PREFIX}.{fused}"]) as folder, refusal:
            _assert_experts_serve(experts.FP8, 200, 1, config=told(folder))


def _quark_fp8(qscheme, inputs):
    config = quark_config(None, True, dtype="fp8_e4m3")
    config["global_quant_config"]["weight"] |= {"qscheme": qscheme, "block_size": [128, 128]}
    config["global_quant_config"]["input_tensors"] = inputs and {"dtype": "fp8_e4m3", **inputs}
    return config


def check_quark_fp8():
    for qscheme, block, shape, inputs in [
        ("per_tensor", (None, None), (), {"qscheme": "per_tensor", "is_dynamic": False}),
        ("per_channel", (1, None), (200,), {"qscheme": "per_channel", "is_dynamic": True}),
        ("per_block", (128, 128), (2, 2), None),
    ]:
        weight = random_fp8(200, 192, block)
        tensors = {"weight": weight.values, "weight_scale": weight.scales.reshape(shape)}
        tensors |= {"input_scale": torch.tensor(2**-4)} if qscheme == "per_tensor" else {}
        config = _quark_fp8(qscheme, inputs)
        layer = make_layer("ColumnParallelLinear", config, 192, 200, rank=1, ranks=2)
        assert_serves(load(layer, tensors), exact(weight)[100:])


def _with_rules(pattern, names):
    """Returns configs in groups of 128, whose rules give these matrices asymmetric groups of 32."""
    rule, entry = {"group_size": 32, "sym": False}, quark_config(32, False)["global_quant_config"]
    return [
        gptq_config(128, True, dynamic={f"+:{pattern}": rule}),
        auto_round_config(128, True, extra_config={pattern: rule}),
        auto_round_config(128, True, extra_config=dict.fromkeys(names, rule)),
        quark_config(128, True, layer_quant_config={f"*{name}": entry for name in names}),
    ]


def _ruled(config):
    return quark_config(32, False) if config["quant_method"] == "quark" else config


def check_rules_that_name_the_matrices_of_a_merged_layer():
    weight = _weight(64, 128, 32, False)
    for config in _with_rules(".*(?<!_)(gate|up)_proj", ["gate_proj", "up_proj"]):
        layer = make_layer(
            "MergedColumnParallelLinear", config, 128, [64, 64], prefix="gate_up_proj"
        )
        for index in range(2):
            load(layer, stored(weight, _ruled(config)), index)
        assert_serves(layer, exact(weight).repeat(2, 1))
    for config in _with_rules("^up_proj", ["up_proj"]):
        with refused("gate_up_proj"):
            make_layer("MergedColumnParallelLinear", config, 128, [64, 64], prefix="gate_up_proj")


def check_rules_that_name_the_matrices_of_experts():
    names = [f"{experts.PREFIX}.{e}.{m}" for e in range(experts.COUNT) for m in experts.MATRICES]
    for config in _with_rules(r".*experts\.\d+\.", names):
        form = experts.int4_form(mock.Mock(return_value=_ruled(config)), 32, False)
        _assert_experts_serve(form, 128, 1, config=config)


def check_ignored_layers_stay_unquantized():
    names = ["gate_proj", "up_proj"]
    for config in [
        gptq_config(128, True, dynamic={"-:(gate|up)_proj$": {}}),
        gptq_config(128, True, modules_in_block_to_quantize=[["down_proj"]]),
        awq_config(128, modules_to_not_convert=names),
        auto_round_config(128, True, extra_config={name: {"bits": 16} for name in names}),
        auto_round_config(128, True, block_name_to_quantize="model.layers"),
        quark_config(128, True, exclude=names),
        compressed_tensors_config(128, True, ignore=names),
    ]:
        layer = make_layer(
            "MergedColumnParallelLinear", config, 128, [64, 64], prefix="gate_up_proj"
        )
        assert type(layer.quant_method).__name__ == "UnquantizedLinearMethod", config


def check_a_quantized_head_in_each_family():
    packed = compressed_tensors_config(32, False, ignore=[])
    packed["config_groups"]["group_0"]["targets"] = ["Linear", "lm_head"]
    weight = _weight(336, 128, 32, False)
    padded = torch.cat([exact(weight), torch.zeros(48, 128)])
    for settings in [
        gptq_config(32, False, lm_head=True),
        awq_config(32, lm_head=True),
        auto_round_config(32, False, "auto_round", extra_config={"lm_head": {"bits": 4}}),
        quark_config(32, False, exclude=[]),
        packed,
    ]:
        with _folder(f"lm_head.{name}" for name in stored(weight, settings)) as folder:
            config = parsed(settings)
            config.maybe_update_config(folder)
            for rank in range(2):
                place = {"rank": rank, "ranks": 2, "prefix": "lm_head"}
                layer = make_layer("ParallelLMHead", config, 336, 128, **place)
                assert_serves(load(layer, stored(weight, settings)), padded.chunk(2)[rank])
    layer = make_layer("ParallelLMHead", quark_config(32, False, exclude=[]), 336, 128)
    assert layer.weight.is_floating_point()


def check_settings_in_a_file_beside_config_json():
    from vllm_ckq.plugin.entry import CkqConfig

    gptq = gptq_config(32, False, desc_act=True, **V2)
    awq = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    plain = _weight(64, 128, 32, False)
    unnamed = {key: value for key, value in gptq.items() if key != "quant_method"}
    partial = parsed({"quant_method": "gptq", "bits": 4, "group_size": 32})
    for config, files, weight, written_as in [
        (CkqConfig(), {"quantize_config": unnamed}, checkpoints.Shuffled(plain), gptq),
        (partial, {"quantize_config": gptq}, checkpoints.Shuffled(plain), gptq),
        (CkqConfig(), {"quant_config": awq}, plain, awq_config(32)),
    ]:
        with _folder(["proj.qweight"], **files) as folder:
            config.maybe_update_config(folder)
        layer = make_layer("ReplicatedLinear", config, 128, 64)
        assert_serves(load(layer, stored(weight, written_as)), exact(weight))


def _packed_with(**changes):
    config = compressed_tensors_config(128, True)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def check_a_checkpoint_that_ckq_has_no_kernel_for_goes_to_vllm():
    from vllm_ckq.plugin.entry import CkqConfig
    from vllm_ckq.plugin.method import logger

    mx = {"data_type": "mx_fp", "packing_format": "auto_round:llm_compressor"}
    mxfp4 = _packed_with(type="float", group_size=32) | {"format": "mxfp4-pack-quantized"}
    for settings, model_type, method in [
        (gptq_config(128, True, bits=8), "llama", "auto_gptq"),
        (_packed_with(num_bits=8), "llama", "compressed-tensors"),
        (_packed_with(group_size=8), "llama", "compressed-tensors"),
        (mxfp4, "llama", "ckq"),
        (fp8_config((128, 24), "token"), "llama", "fp8"),
        (quark_config(32, True, dtype="fp4"), "llama", "quark"),
        (auto_round_config(128, True, bits=8), "llama", "inc"),
        (auto_round_config(32, True, **mx), "llama", "inc"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "llama", "modelopt_fp4"),
        ({"quant_method": "mxfp4"}, "gpt_oss", "ckq"),
        ({"quant_method": "mxfp4"}, "llama", "mxfp4"),
        ({"quant_method": "mxfp8"}, "llama", "mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "llama", "modelopt"),
        (checkpoints.modelopt_config(), "llama", "ckq"),
        (fp8_config((128, 128), "token"), "deepseek_v4", "deepseek_v4_fp8"),
        (gptq_config(128, True, bits=8, dynamic={".*down_proj": {"bits": 4}}), "llama", "ckq"),
        (auto_round_config(128, True, bits=8, extra_config={"a": {"bits": 4}}), "llama", "ckq"),
        (compressed_fp8_config((1, None), "token"), "llama", "ckq"),
    ]:
        model = SimpleNamespace(model_type=model_type)
        with mock.patch.object(logger, "warning_once") as warning:
            assert CkqConfig.override_quantization_method(settings, "ckq", model) == method
            assert CkqConfig.override_quantization_method(settings, None, model) is None
        assert [call.args[1] for call in warning.call_args_list] == [method] * (method != "ckq")


def check_a_layer_that_ckq_has_no_kernel_for_loads_into_a_stock_method():
    """The CPU platform has no stock kernel, so a stand-in is chosen."""
    from vllm.model_executor.layers.quantization import auto_gptq

    from vllm_ckq.plugin.method import logger

    config = gptq_config(128, True, dynamic={"(gate|up)_proj$": {"bits": 8}})
    with (
        mock.patch.object(
            auto_gptq, "choose_mp_linear_kernel", return_value=mock.Mock(__name__="")
        ),
        mock.patch.object(auto_gptq, "verify_marlin_supported"),
        mock.patch.object(logger, "info_once") as info,
    ):
        layer = make_layer(
            "MergedColumnParallelLinear", config, 128, [64, 64], prefix="gate_up_proj"
        )
    assert type(layer.quant_method) is auto_gptq.AutoGPTQLinearMethod
    assert layer.qweight.shape == (32, 128)
    assert info.call_args.args[1:] == ("gate_up_proj", "ckq has no kernel for 8-bit weights")
    assert list(layer.load_weights([("g_idx", torch.zeros(128).int())])) == ["g_idx"]
    rule = {"proj": {"bits": 8}}
    with refused("no stock kernel reads asymmetric GPTQ"):
        make_layer("ReplicatedLinear", auto_round_config(32, False, extra_config=rule), 128, 64)


def check_experts_that_stay_with_stock_code_still_take_their_g_idx():
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig

    stock = mock.Mock(FusedMoEMethodBase, requantization_source=None, is_monolithic=False)
    stock.maybe_roundup_sizes.return_value = experts.HIDDEN, 256
    with mock.patch.object(AutoGPTQConfig, "get_quant_method", return_value=stock):
        layer = experts.make_layer(gptq_config(128, True, bits=8))
    tensors = [(f"1.{matrix}.g_idx", torch.zeros(128).int()) for matrix in experts.MATRICES]
    assert list(layer.load_weights(tensors)) == ["w13_g_idx", "w13_g_idx", "w2_g_idx"]


def check_unknown_settings_are_refused():
    from vllm_ckq.plugin.entry import CkqConfig

    for settings, cause in [
        (quark_config(32, True, pack_method="zigzag"), "pack_method is one of .* not 'zigzag'"),
        (auto_round_config(32, True, "auto_round:mlx"), "packing_format: auto_round:mlx"),
        (compressed_tensors_config(32, True, actorder="sideways"), "actorder"),
        (gptq_config(32, True, checkpoint_format="marlin"), "not 'marlin'"),
        (gptq_config(-7, True), "cannot have -7 columns"),
        (awq_config(32, version="gemv"), "not 'gemv'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            CkqConfig.override_quantization_method(settings, "ckq")


def check_bad_int4_tensors_stop_with_layer_tensor_and_cause():
    def spoiled(tensor):
        return tensor.index_fill(0, torch.tensor([1]), math.inf)

    for make, symmetric, more in FAMILIES:
        config = make(32, symmetric, **more)
        good = stored(_weight(64, 128, 32, symmetric), config)
        scheme = make_layer("ReplicatedLinear", config, 128, 64).quant_method.scheme
        cases = [(scheme.scales.name, spoiled, "a NaN or an infinity")]
        for part in scheme.parts:
            rows, columns = part.output_dim, 1 - part.output_dim
            cases += [
                (part.name, None, "is missing"),
                (part.name, lambda t, axis=rows: torch.cat([t, t], axis), "output features need"),
                (part.name, lambda t, axis=rows: t.chunk(2, axis)[0], "does not fit"),
                (part.name, lambda t, axis=columns: torch.cat([t, t], axis), "does not fit"),
                (part.name, torch.Tensor.long, "It should be torch."),
            ]
        for name, change, cause in cases:
            bad = {key: tensor for key, tensor in good.items() if key != name}
            bad |= {name: change(good[name])} if change else {}
            layer = load(make_layer("MergedColumnParallelLinear", config, 128, [64, 64]), good, 0)
            with refused(name, cause):
                finish(load(layer, bad, 1))


def check_a_nan_in_an_expert_is_named():
    tensors = experts.AWQ.tensors(experts.AWQ.block())
    tensors["3.up_proj.scales"][0, 0] = math.nan
    with pytest.raises(ValueError, match=r"a NaN or an infinity, in .* 3\.up_proj\.scales"):
        experts.finish(
            experts.make_layer(experts.AWQ.config, place=experts.expert_ranks(2)[1]), tensors
        )
