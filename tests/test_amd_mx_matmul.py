"""The MX quantizer and `mx_matmul` on the interpreted AMD targets."""

import functools
import re

import pytest
import torch

from bench import isa
from tests.amd.card import interpreted_card
from tests.cases import E2M1, assert_right, exact, random_mx
from tests.mx_cases import (
    E4M3,
    E5M2,
    assert_every_scale_is_right,
    assert_opposite_scales_cancel,
    assert_quantized_by_the_specification,
    name_of,
)
from vllm_ckq import mx_matmul, quantize_mx
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.triton import mx_gemm, mx_quantize
from vllm_ckq.ops import mx_plan
from vllm_ckq.ops.choice import mx_tiles
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0

BF16, FP16 = torch.bfloat16, torch.float16
# The target, A's and B's elements, C's dtype, and which candidate for how many tokens.
CASES = [
    ("gfx950", E2M1, E2M1, BF16, 16, 0),
    ("gfx950", E4M3, E2M1, BF16, 64, 0),
    ("gfx950", E5M2, E4M3, BF16, 1024, 0),
    ("gfx950", None, E2M1, FP16, 16, 0),
    ("gfx942", E4M3, E4M3, BF16, 16, 1),
    ("gfx942", None, E2M1, FP16, 1024, 0),
    ("gfx1100", E4M3, E2M1, BF16, 16, 0),
    ("gfx1151", E2M1, E2M1, FP16, 64, 0),
    ("gfx1151", E4M3, E2M1, BF16, 1024, 0),
    ("gfx1201", None, E4M3, BF16, 256, 1),
]


def problem_for(arch, a_element, b_element, dtype):
    form = a_element and Fp8Tokens(a_element, 32, "given")
    return Problem(Target(arch, 40), dtype, E8M0, False, 32, 0, 0, "nearest", b_element, 1, form)


@pytest.mark.parametrize(("arch", "a_element", "b_element", "dtype", "m", "at"), CASES, ids=name_of)
def test_a_tile_off_its_edges_and_over_all_scales(arch, a_element, b_element, dtype, m, at):
    problem = problem_for(arch, a_element, b_element, dtype)
    kernel = mx_tiles(problem, "auto", m)[at]
    expands = isinstance(kernel, mx_gemm.ExpandedMxGemm)

    def multiply(a, b, bias=None, splits=1):
        c = torch.full((a.shape[0], b.shape[0] + -b.shape[0] % 8), torch.nan, dtype=dtype)
        with interpreted_card(arch) as gpu:
            kernel.load(problem)(a, b, bias, c, splits)
        assert sum(launch.name != "expand" for launch in gpu.launches) == min(splits, 2)
        return c[:, : b.shape[0]]

    m, k = kernel.tokens + 3, 160 if expands else 288
    b, bias = random_mx(69, k, b_element), torch.randn(72).to(dtype)
    a = random_mx(m, k, a_element, size=1) if a_element else torch.randn(m, k).to(dtype)
    wide = exact(a) if a_element else a
    if a_element:
        a.scales.view(torch.uint8)[0, 3] = 255
    else:
        a[0, 100] = torch.nan
    for splits in (1, 2):
        c = multiply(a, b, bias, splits)
        assert_right(c[1:], wide[1:], exact(b), bias[:69])
        assert c[0].isnan().all()
    if a_element:
        assert_opposite_scales_cancel(multiply, a_element, b_element, in_bf16=expands)
    else:
        assert_every_scale_is_right(multiply, b_element, dtype, tokens=32)

    assembly = isa.assembly_of(kernel.compile(problem))
    assert isa.figures("", assembly)["spills"] == 0
    assert not re.search(r"^\t\w+_atomic_", assembly, re.MULTILINE)
    products = {name for name in isa.main_loop(assembly) if re.match("v_(wmma|mfma)", name)}
    scaled = arch == "gfx950" and a_element is not None
    assert [name.startswith("v_mfma_scale") for name in products] == [scaled]


@pytest.mark.parametrize(
    ("a_element", "b_element"),
    [(E2M1, E2M1), (E4M3, E4M3), (E4M3, E2M1), (None, E2M1), (None, E4M3)],
    ids=name_of,
)
def test_many_rows_leave_the_alus_to_the_products(a_element, b_element):
    problem = problem_for("gfx1151", a_element, b_element, BF16)
    (kernel,) = mx_tiles(problem, "auto", 1024)
    assert isa.report(problem, kernel)["alu_ceiling"] >= 0.90
    assert isa.expander_report(problem, kernel.expanders(problem)[1])["spills"] == 0


@pytest.fixture
def short_input(monkeypatch):
    whole = mx_plan._hard_input
    monkeypatch.setattr(mx_plan, "_hard_input", lambda dtype: whole(dtype)[::31].contiguous())


@pytest.mark.parametrize(
    ("arch", "element", "dtype"),
    [("gfx1151", E2M1, BF16), ("gfx1201", E5M2, torch.float32), ("gfx942", E4M3, FP16)],
    ids=name_of,
)
def test_the_quantizer(short_input, caplog, arch, element, dtype):
    with interpreted_card(arch) as gpu:
        assert_quantized_by_the_specification(quantize_mx, element, dtype)
    assert [launch.name for launch in gpu.launches] == ["quantize_mx"] * 2
    assert "drops" not in caplog.text


def test_a_wrong_quantizer_never_serves(short_input, monkeypatch, caplog):
    monkeypatch.setitem(mx_quantize._ENCODINGS, E2M1, (4, 1, -1))
    with interpreted_card("gfx1151"):
        assert_quantized_by_the_specification(quantize_mx, E2M1, BF16)
    assert "drops its MX quantizer" in caplog.text


def test_a_wrong_tile_never_serves(untimed_trials, monkeypatch, caplog):
    """One candidate loses the last group of K."""
    monkeypatch.setattr(mx_plan, "TIMED_TOKENS", (16,))
    monkeypatch.setattr(mx_plan, "SAMPLE_SHAPE", (40, 288))
    load = mx_plan.MxGemm.load

    def short(launch, a, b, *rest):
        scales = b.scales.view(torch.uint8).clone()
        scales[:, -1] = 0
        launch(a, b.mx(b.values, scales), *rest)

    def load_faulty(kernel, problem):
        launch = load(kernel, problem)
        return functools.partial(short, launch) if kernel.split else launch

    monkeypatch.setattr(mx_plan.MxGemm, "load", load_faulty)
    a, b = random_mx(3, 1056), random_mx(21, 1056)
    with interpreted_card("gfx950") as gpu:
        assert_right(mx_matmul(a, b), exact(a), exact(b))
    assert [launch.name for launch in gpu.launches[-2:]] == ["mx_gemm", "sum_parts"]
    assert caplog.text.count("drops") == caplog.text.count("is wrong by") == 1
