"""vLLM's layers one at a time, on the CPU, with each rank of a sharded layer built in turn.

The file is a script too, since vLLM needs its own process. Each `check_` function runs there.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

from tests import (
    checkpoints,
    config_checks,
    expert_checks,
    fusion_checks,
    lora_checks,
    mx_checks,
    order_checks,
)
from tests.cases import assert_right, exact, random_weight
from tests.checkpoints import compressed_fp8_config, fp8_config, random_fp8
from tests.layers import assert_serves, finish, load, make_layer, refused

BLOCK, TENSOR, CHANNEL = (128, 128), (None, None), (1, None)
FP8_FORMATS = [
    (fp8_config(BLOCK, "token"), BLOCK),
    (fp8_config(TENSOR, "token"), TENSOR),
    (fp8_config((1, 32), "token"), (1, 32)),
    (compressed_fp8_config((32, 64), 64), (32, 64)),
    (compressed_fp8_config(CHANNEL, "tensor"), CHANNEL),
    (compressed_fp8_config((1, 128), None), (1, 128)),
]
STATIC = fp8_config(TENSOR, "static")


def check_replicated_layers_of_any_size():
    config = checkpoints.compressed_tensors_config(32, False)
    for n, k in [(64, 64), (60, 64), (21, 77), (576, 200)]:
        weight = random_weight(n, k, 32, True)
        layer = make_layer("ReplicatedLinear", config, k, n)
        assert_serves(load(layer, checkpoints.compressed_tensors(weight)), exact(weight))
        for fp8, block in FP8_FORMATS:
            weight, layer = random_fp8(n, k, block), make_layer("ReplicatedLinear", fp8, k, n)
            assert_serves(load(layer, checkpoints.fp8(weight, fp8)), exact(weight))


def check_merged_fp8_layers_keep_each_matrixs_scales():
    for (config, block), sizes, ranks in itertools.product(
        FP8_FORMATS, [[384, 384], [192, 576], [200, 36]], [1, 4]
    ):
        weights = [random_fp8(n, 192, block) for n in sizes]
        for rank in range(ranks):
            layer = make_layer(
                "MergedColumnParallelLinear", config, 192, sizes, rank=rank, ranks=ranks
            )
            for index, weight in enumerate(weights):
                load(layer, checkpoints.fp8(weight, config), index)
            assert_serves(layer, torch.cat([exact(w).chunk(ranks)[rank] for w in weights]))


def check_fp8_qkv_with_replicated_heads_fused_on_disk_or_not():
    """Four ranks share two key heads of 80 features."""
    for (config, block), fused, rank in itertools.product(FP8_FORMATS, [False, True], range(4)):
        layer = make_layer("QKVParallelLinear", config, 128, 80, 4, 2, rank=rank, ranks=4)
        if fused:
            weight = random_fp8(640, 128, block)
            load(layer, checkpoints.fp8(weight, config))
            q, k, v = exact(weight).split([320, 160, 160])
        else:
            weights = [random_fp8(n, 128, block) for n in (320, 160, 160)]
            for name, weight in zip("qkv", weights, strict=True):
                load(layer, checkpoints.fp8(weight, config), name)
            q, k, v = map(exact, weights)
        mine = [q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]]
        assert_serves(layer, torch.cat(mine))


def check_ranks_may_cut_k_anywhere():
    int4 = checkpoints.compressed_tensors_config(128, False)
    for k, rank in itertools.product([512, 384, 4 * 168, 4 * 171], range(4)):
        weight = random_weight(64, k, 128, True)
        cases = [(int4, weight, checkpoints.compressed_tensors(weight))]
        for config, block in FP8_FORMATS:
            weight = random_fp8(192, k, block)
            cases.append((config, weight, checkpoints.fp8(weight, config)))
        for config, weight, tensors in cases:
            layer = make_layer("RowParallelLinear", config, k, weight.shape[0], rank=rank, ranks=4)
            assert_serves(load(layer, tensors), exact(weight).chunk(4, 1)[rank])


def check_an_fp8_head_with_a_padded_vocabulary():
    for block, rank in itertools.product([BLOCK, CHANNEL, TENSOR], range(2)):
        config, weight = compressed_fp8_config(block, None, ignore=[]), random_fp8(336, 128, block)
        config["config_groups"]["group_0"]["targets"] = ["lm_head"]
        layer = make_layer("ParallelLMHead", config, 336, 128, rank=rank, ranks=2, prefix="lm_head")
        padded = torch.cat([exact(weight), torch.zeros(48, 128)])
        assert_serves(load(layer, checkpoints.fp8(weight, config)), padded.chunk(2)[rank])


def check_fp8_elements_and_scale_types():
    config, e8m0 = fp8_config(BLOCK, "token"), torch.float8_e8m0fnu
    for element, scale_dtype in itertools.product(
        [torch.float8_e4m3fn, torch.float8_e5m2], [torch.bfloat16, torch.float16, e8m0, torch.uint8]
    ):
        meant = e8m0 if scale_dtype == torch.uint8 else scale_dtype
        weight = random_fp8(256, 256, BLOCK, element, meant)
        tensors = checkpoints.fp8(weight, config, meant)
        tensors["weight_scale_inv"] = tensors["weight_scale_inv"].view(scale_dtype)
        layer = load(make_layer("ReplicatedLinear", config, 256, 256), tensors)
        assert_serves(layer, exact(weight))
        assert layer.weight.dtype == element


def check_a_static_scale_is_applied():
    weight, x = random_fp8(64, 64, TENSOR), torch.randn(3, 64).sign()
    tensors = checkpoints.fp8(weight, STATIC, input_scale=2**-10)
    layer = finish(load(make_layer("ReplicatedLinear", STATIC, 64, 64), tensors))
    assert_right(layer(x)[0], x * 448 / 2**10, exact(weight))


def check_mla_recovers_its_weight_to_the_last_bit_of_bf16():
    """The static scale would clip the identity that vLLM multiplies by."""
    from vllm.model_executor.layers.attention import mla_attention

    for (config, block), element in itertools.product(
        [(STATIC, TENSOR), FP8_FORMATS[0]], [torch.float8_e4m3fn, torch.float8_e5m2]
    ):
        weight = random_fp8(512, 512, block, element)
        tensors = checkpoints.fp8(weight, config, input_scale=1e-3 if config is STATIC else None)
        layer = load(make_layer("ColumnParallelLinear", config, 512, 512), tensors)
        layer.is_mla_kv_b_proj = True
        halves = mla_attention.split_kv_b_proj(finish(layer), torch.bfloat16, 512, 2, 128, 128)
        recovered = torch.cat(halves, -1).flatten(1).T.double()
        assert ((recovered - exact(weight)).abs() <= exact(weight).abs() * 2**-8).all()
        for fp8_prefill in (False, True):
            assert mla_attention._get_kv_b_proj_input_dtype(layer, fp8_prefill) == torch.bfloat16


def check_an_fp8_layer_that_vllm_runs_in_16_bits():
    """DeepSeek-V3.2's indexer has one. Its weight may arrive in 16 bits too."""
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

    config, weight = fp8_config(BLOCK, "token"), random_fp8(192, 256, BLOCK)
    dense = exact(weight).float().bfloat16()
    for tensors in (checkpoints.fp8(weight, config), {"weight": dense}):
        layer = make_layer("ReplicatedLinear", config, 256, 192)
        assert DequantLinearMethod.wrap(layer)
        layer._cpu_skip_gemm_dispatch = True
        assert torch.equal(finish(load(layer, tensors)).weight, dense)


def check_a_layerwise_reload_keeps_addresses():
    from vllm.model_executor.model_loader.reload import layerwise

    def tensors(weight, input_scale):
        return checkpoints.fp8(weight, STATIC, input_scale=input_scale)

    first, second = (random_fp8(128, 64, TENSOR, torch.float8_e5m2) for _ in range(2))
    layer = make_layer("ColumnParallelLinear", STATIC, 64, 128)
    layerwise.record_metadata_for_reloading(layer)
    finish(load(layer, tensors(first, 2**-10)))
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layerwise.initialize_layerwise_reload(layer)
    load(layer, tensors(second, 2**-4))
    x = torch.randn(3, 64).sign()
    assert_right(layer(x)[0], x, exact(second))
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses


def check_bad_fp8_tensors_stop_with_their_cause():
    block, one_nan = fp8_config(BLOCK, "token"), torch.tensor([[1, math.nan], [1, 1]])
    nan_code = torch.eye(256).masked_fill(torch.eye(256) > 0, math.nan).to(torch.float8_e4m3fn)
    for config, name, tensor, cause in [
        (block, "weight", None, "weight is missing"),
        (block, "weight", nan_code, "values hold a NaN"),
        (block, "weight", torch.ones(256, 256).to(torch.float8_e5m2), "already holds"),
        (block, "weight", torch.ones(256, 256).to(torch.float8_e4m3fnuz), "It should be torch."),
        (block, "weight_scale_inv", None, "weight_scale_inv is missing"),
        (block, "weight_scale_inv", one_nan, "scales hold a NaN"),
        (block, "weight_scale_inv", torch.ones(1, 2), "[1, 2], which does not fit"),
        (block, "weight_scale_inv", torch.ones(4, 2), "256 output features need 2"),
        (block, "weight_scale_inv", torch.ones(2, 4), "2 entries along axis 1"),
        (STATIC, "weight_scale", None, "weight_scale is missing"),
        (STATIC, "weight_scale", torch.ones(256, 1), "It should be one value"),
        (STATIC, "input_scale", None, "input_scale is missing"),
        (STATIC, "input_scale", torch.tensor(0.0), "input_scale must be positive and finite"),
        (STATIC, "input_scale", torch.tensor(math.inf), "input_scale must be positive and finite"),
    ]:
        weight = random_fp8(256, 256, TENSOR if config is STATIC else BLOCK)
        good = checkpoints.fp8(weight, config, input_scale=1.0 if config is STATIC else None)
        bad = {key: t for key, t in (good | {name: tensor}).items() if t is not None}
        layer = load(make_layer("MergedColumnParallelLinear", config, 256, [256, 256]), good, 0)
        with refused(cause):
            finish(load(layer, bad, 1))


def check_bad_fp8_blocks_are_refused():
    for block, cause in [((128, 0), "not (1, 0)"), ((-1, 128), "cannot have -1 rows")]:
        with refused(cause):
            make_layer("ReplicatedLinear", fp8_config(block, "token"), 256, 256)


CHECKS = {
    name: check
    for names in (
        globals(),
        *map(vars, (expert_checks, order_checks, config_checks, mx_checks, lora_checks)),
        vars(fusion_checks),
    )
    for name, check in list(names.items())
    if name.startswith("check_")
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("layers") / "failures.json"
    done = subprocess.run(
        [sys.executable, "-m", "tests.test_layers", report],
        env=os.environ
        | {
            "CKQ_CPU": "1",
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(report.read_text())


@pytest.mark.engine
@pytest.mark.parametrize("check", CHECKS)
def test_layers(failures, check):
    assert not failures[check], failures[check]


def main(report):
    from vllm_ckq.plugin import standalone
    from vllm_ckq.synthetic import MODELS, Format

    found = dict.fromkeys(CHECKS, "")
    with standalone.engine_config(MODELS["Qwen3-0.6B"], Format(), quantization="ckq"):
        for name, check in CHECKS.items():
            torch.manual_seed(0)
            try:
                check()
            except (Exception, pytest.fail.Exception):
                found[name] = traceback.format_exc()
    report.write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
