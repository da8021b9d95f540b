"""MXFP4 and MXFP8 weights through the layer API, and their kernels for NVIDIA."""

import dataclasses
import functools
import re
import subprocess

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

import vllm_ckq
from tests.cases import E2M1, assert_right, exact, random_mx, random_weight
from tests.moe_cases import Block, random_routes
from tests.mx_cases import (
    E4M3,
    E5M2,
    ELEMENTS,
    assert_every_scale_is_right,
    assert_groups_far_apart_add_up,
    assert_right_around_moderate_scales,
    assert_right_around_small_scales,
    name_of,
    with_every_code,
)
from tests.runners import BF16, FP16, Runner, on_cpu
from vllm_ckq import Glu, QuantizedWeight, preshuffle, preshuffle_experts, unshuffle
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.hazards import overwritten_operands
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.wgmma import Wgmma
from vllm_ckq.layouts import preshuffled
from vllm_ckq.ops import tuning
from vllm_ckq.ops.choice import candidates, needs_timing
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0

each_element = pytest.mark.parametrize("element", ELEMENTS, ids=name_of)


def problem_for(arch, dtype=BF16, element=E2M1, n=4096, k=4096):
    return Problem(Target(arch, 132), dtype, E8M0, False, 32, n, k, element=element)


@given(
    n=st.integers(1, 150),
    pairs=st.integers(1, 150),
    element=st.sampled_from(ELEMENTS),
    order=st.sampled_from(["fp4", "fp4-mfma", "fp4-nvidia"]),
)
def test_each_layout_round_trips_exactly(n, pairs, element, order):
    weight = random_mx(n, 2 * pairs, element)
    weight.scales.view(torch.uint8).random_(255)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preshuffled, "order_for", lambda *_: order if element == E2M1 else "fp8")
        back = unshuffle(preshuffle(weight))
    assert (back.values.dtype, back.block, back.shape) == (element, (1, 32), (n, 2 * pairs))
    assert torch.equal(back.scales.view(torch.uint8), weight.scales.view(torch.uint8))
    assert element != E2M1 or torch.equal(back.codes(), weight.codes())
    assert torch.equal(exact(back), exact(weight))
    assert torch.equal(weight.dequantize(torch.float64), exact(weight))


def test_the_even_column_is_the_low_nibble():
    values, scale = torch.tensor([[0x21, 0xF7]]).byte(), torch.tensor([[128]]).byte()
    assert QuantizedWeight.mx(values, scale).dequantize().tolist() == [[1, 2, 12, -12]]


@pytest.mark.parametrize(("element", "bits"), [(E2M1, 4), (E4M3, 8)], ids=name_of)
def test_weights_and_experts_stay_packed(element, bits):
    weight, stored = random_mx(128, 2880, element), 128 * 2880 * (bits / 8 + 1 / 32)
    assert preshuffle(weight).nbytes == stored
    down = random_mx(2880, 128, element)
    assert preshuffle_experts([weight], [weight], [down]).nbytes == 3 * stored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": torch.full((8, 2), 255).byte().view(E8M0)}, "scales hold a NaN"),
        ({"scales": torch.ones(8, 2)}, "scales must be torch.float8_e8m0fnu"),
        ({"scales": torch.ones(8, 1).to(E8M0)}, r"scales must have shape \[8, 2\]"),
        ({"values": torch.zeros(8, 64).byte()}, "values must be torch.float4_e2m1fn_x2"),
        ({"values": torch.full((8, 64), torch.nan).to(E4M3)}, "values hold a NaN"),
        ({"block": (1, 64)}, r"the block \(1, 32\)"),
        ({"zeros": torch.zeros(8, 2).byte()}, "no zeros"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(random_mx(8, 64), **change)


def test_other_scales_do_not_pass_for_mx():
    with pytest.raises(ValueError, match="MX scales must be"):
        QuantizedWeight.mx(torch.zeros(8, 32).byte(), torch.ones(8, 2))
    mx = random_mx(64, 64, E4M3)
    plain = QuantizedWeight(mx.values, torch.ones(64, 2), (1, 32))
    with pytest.raises(ValueError, match="experts must share"):
        preshuffle_experts([mx], [plain], [mx])


@on_cpu
@each_element
@pytest.mark.parametrize(("m", "n", "k"), [(3, 64, 2880), (19, 21, 100), (1, 8, 2)])
def test_linear(run, element, m, n, k):
    run.check(run.randn(m, k), random_mx(n, k, element), run.randn(n))


@on_cpu
@each_element
def test_the_whole_range_of_scales(run, element):
    def multiply(x, weight):
        return run.linear(x, preshuffle(weight))

    for dtype in run.dtypes:
        assert_every_scale_is_right(multiply, element, dtype)
    assert_groups_far_apart_add_up(multiply, element)


@on_cpu
def test_a_group_of_mx_and_other_weights(run):
    plain = [random_mx(72, 96), random_mx(21, 200), random_mx(40, 64, E5M2), random_weight(8, 64)]
    xs = [run.randn(3, weight.shape[1]) for weight in plain]
    ys = vllm_ckq.grouped_gemm(xs, list(map(preshuffle, plain)), backend=run.backend)
    for y, x, weight in zip(ys, xs, plain, strict=True):
        assert_right(y, x, exact(weight))


@on_cpu
@pytest.mark.parametrize(("element", "m"), [(E2M1, 2), (E2M1, 9), (E4M3, 9)], ids=name_of)
def test_moe(run, element, m):
    block = Block.random(functools.partial(random_mx, element=element), 3, 96, 40, run.dtype)
    x, routes, glu = run.randn(m, 96), random_routes(m, 3, 2), Glu("silu", 1.702, 1, 7)
    y = vllm_ckq.moe(x, block.preshuffled(), *routes, glu=glu, backend=run.backend)
    block.assert_right(y, x, *routes, glu=glu)


def test_torch_compile_keeps_the_format():
    block, (ids, weights) = Block.random(random_mx, 2, 64, 32), random_routes(3, 2, 2)
    experts, weight = block.preshuffled(), preshuffle(random_mx(64, 64))

    def layers(x):
        return vllm_ckq.moe(vllm_ckq.linear(x, weight), experts, ids, weights)

    x = torch.randn(3, 64).to(BF16)
    assert torch.equal(torch.compile(layers, fullgraph=True, backend="aot_eager")(x), layers(x))


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm120", "gfx1151", "gfx950"])
def test_only_hoppers_rule_serves_unchecked(arch):
    for backend in ("auto", "timed", "hip", "triton", "dense"):
        by_rule = arch == "sm90" and backend in ("auto", "hip")
        assert needs_timing(problem_for(arch, BF16), backend) != by_rule
        assert needs_timing(problem_for(arch, FP16), backend)


@each_element
def test_hoppers_ring_serves_only_where_its_operand_has_the_range(element):
    def has_ring(dtype):
        options = tuning.timed_options(problem_for("sm90", dtype, element), "auto")
        return any(isinstance(kernel, Wgmma) for kernel in tuning.distinct(options))

    assert has_ring(BF16)
    assert not has_ring(FP16)


@pytest.mark.parametrize(
    ("arch", "backend", "m", "dtype", "element"),
    [
        ("sm90", "hip", 1, BF16, E2M1),
        ("sm90", "hip", 64, BF16, E4M3),
        ("sm90", "hip", 2048, BF16, E2M1),
        ("sm90", "triton", 64, FP16, E2M1),
        ("sm80", "hip", 16, FP16, E2M1),
        ("sm89", "triton", 16, BF16, E2M1),
    ],
    ids=name_of,
)
def test_nvidia_kernels_build_without_spills(tmp_path, arch, backend, m, dtype, element):
    problem = problem_for(arch, dtype, element, k=2880)
    built = candidates(problem, backend, m)[0].compile(problem)
    (path := tmp_path / "kernel.cubin").write_bytes(getattr(built, "kernel", built))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
    listing = subprocess.check_output(command, text=True)
    assert "STACK:0 " in listing
    assert re.search("HG?MMA", listing)
    assert arch != "sm90" or overwritten_operands(path.read_bytes()) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "element"), [(BF16, E2M1), (FP16, E2M1), (BF16, E4M3)], ids=str)
def test_a_kernel_of_each_family_on_the_gpu(dtype, element):
    problem = Problem.of(preshuffle(with_every_code(element, torch.ones(64, 4).cuda())), dtype)
    families = {type(k): k for m in (16, 64) for k in candidates(problem, "auto", m)[::-1]}
    for kernel in families.values():

        def multiply(x, weight, kernel=kernel):
            shuffled, y = preshuffle(weight), x.new_full((len(x), weight.shape[0]), torch.nan)
            launch = kernel.load(Problem.of(shuffled, dtype))
            most = kernel.tokens if isinstance(kernel, Decode) else len(x)
            for rows, out in zip(x.split(most), y.split(most), strict=True):
                launch(rows, shuffled, None, out)
            return y

        assert_every_scale_is_right(multiply, element, dtype, "cuda")
        x, weight = torch.randn(70, 640).to("cuda", dtype), random_mx(200, 640, element, "cuda")
        assert_right(multiply(x, weight), x, exact(weight))


@pytest.mark.gpu
@each_element
def test_the_layer_api_on_the_gpu(caplog, element):
    run, weight = Runner("cuda", "auto"), random_mx(1096, 2880, element, "cuda")
    for m in (1, 3, 7, 16, 27, 60, 100, 200, 700, 2500):
        run.check(run.randn(m, 2880), weight, run.randn(1096))
    assert "drops" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_mxfp8_on_either_side_of_small_scales(element):
    assert_right_around_small_scales(
        lambda x, w: vllm_ckq.linear(x, preshuffle(w)), element, "cuda"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("element", ELEMENTS, ids=name_of)
def test_mx_in_fp16_on_either_side_of_moderate_scales(element):
    assert_right_around_moderate_scales(
        lambda x, w: vllm_ckq.linear(x, preshuffle(w)), element, "cuda"
    )
