"""MX weights on each interpreted AMD target."""

import functools
import itertools

import pytest
import torch

import vllm_ckq
from bench import isa
from tests.amd import ARCHITECTURES, snippets
from tests.amd.card import grouped_in_one_launch, interpreted_card, orders_of, run_kernel
from tests.cases import E2M1, E2M1_VALUES, assert_right, exact, random_mx
from tests.moe_cases import Block, random_routes
from tests.mx_cases import (
    E4M3,
    E5M2,
    ELEMENTS,
    assert_every_scale_is_right,
    assert_groups_far_apart_add_up,
    name_of,
)
from vllm_ckq import Glu, preshuffle
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.hip import clang
from vllm_ckq.backends.hip.compiler import CPP_TYPES, SOURCES, all_sources
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.wmma import Wmma
from vllm_ckq.backends.triton.dense import Dense
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.layouts import orders
from vllm_ckq.ops import moe_plan, tuning
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0

BF16, FP16 = torch.bfloat16, torch.float16
VARIANTS = [(BF16, E2M1), (FP16, E2M1), (BF16, E4M3), (BF16, E2M1), (FP16, E4M3), (BF16, E5M2)]


def problem_for(arch, dtype=BF16, element=E2M1):
    return Problem(Target(arch, 40), dtype, E8M0, False, 32, 4096, 4096, element=element)


def each_kernel():
    """Formats take turns. Similar targets share out the kernels."""
    turns = itertools.count()
    for pair in (("gfx1100", "gfx1151"), ("gfx1201",), ("gfx942", "gfx950")):
        for at in range(len(isa.shipped(problem_for(pair[0])))):
            turn = next(turns)
            arch, (dtype, element) = pair[turn // 3 % len(pair)], VARIANTS[turn % len(VARIANTS)]
            kernels = isa.shipped(problem_for(arch, dtype, element))
            yield arch, kernels[at % len(kernels)], dtype, element


@pytest.mark.parametrize(("arch", "kernel", "dtype", "element"), list(each_kernel()), ids=name_of)
def test_each_kernel_is_right_off_the_tile_and_does_not_spill(arch, kernel, dtype, element):
    """K ends inside a group, and takes each wave round its loop again."""
    decode, tokens = isinstance(kernel, Decode), getattr(kernel, "tokens", 6)
    m = max(1, tokens - 1) if decode else tokens + 3
    k = 200 + 128 * kernel.warps if decode or getattr(kernel, "split", False) else 200
    weight, bias = random_mx(72, k, element), torch.randn(72).to(dtype)
    x = torch.full((m, k + 8), torch.nan, dtype=dtype)[:, :k].normal_()
    y, problem = run_kernel(arch, kernel, x, weight, bias)
    assert_right(y, x, exact(weight), bias)
    assert isa.report(problem, kernel)["spills"] == 0


def multiplier(arch, kernel):
    def multiply(x, weight):
        parts = x.split(kernel.tokens if isinstance(kernel, Decode) else len(x))
        return torch.cat([run_kernel(arch, kernel, part, weight)[0] for part in parts])

    return multiply


@pytest.mark.parametrize(
    ("arch", "kernel", "dtype", "element"),
    [
        ("gfx1151", Wmma(128), BF16, E2M1),
        ("gfx1151", Wmma(128), FP16, E2M1),
        ("gfx1100", Wmma(128), FP16, E5M2),
        ("gfx1201", Wmma(128), FP16, E4M3),
        ("gfx1201", Wmma(128), BF16, E4M3),
        ("gfx1151", Decode(4, 4, 8, 1, 2, 1), BF16, E2M1),
        ("gfx1100", Decode(4, 4, 8, 1, 2, 1), FP16, E2M1),
        ("gfx1201", Decode(64, 2, 4, 1, 1, 1), FP16, E4M3),
        ("gfx1151", TritonGemm(64, 64, 8, 2), FP16, E2M1),
        ("gfx942", TritonGemm(64, 32, 4, 2, split=True), FP16, E2M1),
        ("gfx942", TritonGemm(64, 64, 4, 2), FP16, E5M2),
        ("gfx950", TritonGemm(64, 64, 4, 2), BF16, E2M1),
        ("gfx950", Dense(), FP16, E2M1),
    ],
    ids=name_of,
)
def test_every_code_and_every_scale(arch, kernel, dtype, element):
    tokens = 32 if getattr(kernel, "tokens", 0) == 4 else 128
    assert_every_scale_is_right(multiplier(arch, kernel), element, dtype, tokens=tokens)
    if dtype == FP16:
        assert_groups_far_apart_add_up(multiplier(arch, kernel), element)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
def test_tritons_reading_of_nvidias_order(dtype):
    with orders_of("sm90"):
        assert_every_scale_is_right(multiplier("gfx950", TritonGemm(64, 64, 4, 2)), E2M1, dtype)


PLACING = """
#define ACT f16
#define ELEMENT e2m1
#define SCALE e8m0
#define GROUP 32
#include "fp4_nvidia.h"
KERNEL(32, 1) snippet(Words* data) {{
  data[thread_index()] = placed_fp4<{type}>(data[thread_index()].at[0]);
}}
"""


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 2.0**126), (FP16, 2.0**14)], ids=name_of)
def test_the_cpp_reading_of_nvidias_order(dtype, factor):
    """It is plain integer code, so an AMD target can run it."""
    codes = torch.cat([torch.arange(16)[:, None].expand(16, 8), torch.randint(16, (16, 8))]).byte()
    data = orders.ORDERS["fp4-nvidia"].pack(codes).repeat(1, 4)
    text = PLACING.format(type=CPP_TYPES[dtype])
    snippets.launch(
        "gfx1151", clang.build(text, "gfx1151", SOURCES, text + all_sources()).assembly, data
    )
    expected = torch.tensor(E2M1_VALUES)[codes.long() % 8] * (1 - codes // 8 * 2.0)
    by_register = expected.view(32, 2, 4).mT.flatten(1)
    assert torch.equal(data.view(dtype).double() * factor, by_register.double())


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("element", ELEMENTS, ids=name_of)
def test_wmma_leaves_the_alus_to_the_products(dtype, element):
    found = isa.report(problem_for("gfx1151", dtype, element), Wmma(256))
    assert found["alu_ceiling"] >= 0.92
    assert found["spills"] == 0


@pytest.fixture
def small_trials(untimed_trials, monkeypatch):
    monkeypatch.setattr(tuning, "TIMED_TOKENS", (32,))
    monkeypatch.setattr(moe_plan, "TIMED_TOKENS", (1, 64))


@pytest.mark.parametrize(("size", "x_size", "k"), [(-4, 1, 2880), (20, 2**-12, 96)])
def test_linear_passes_its_check_at_load(small_trials, caplog, size, x_size, k):
    """The check's own x would overflow y with the larger weight."""
    weight, x = random_mx(40, k, size=size), (torch.randn(3, k) * x_size).half()
    with interpreted_card("gfx1151") as gpu:
        assert_right(vllm_ckq.linear(x, preshuffle(weight), backend="hip"), x, exact(weight))
    assert len(gpu.launches) > 1
    assert "drops" not in caplog.text


@pytest.mark.parametrize(
    ("arch", "backend", "dtype", "element"),
    [("gfx1151", "hip", FP16, E2M1), ("gfx1201", "triton", BF16, E2M1)],
    ids=name_of,
)
def test_moe(small_trials, caplog, arch, backend, dtype, element):
    block = Block.random(functools.partial(random_mx, element=element), 3, 96, 32, dtype)
    glu = Glu("silu", 1.702, 1, 7)
    with interpreted_card(arch):
        experts = block.preshuffled()
        for m in (1, 9):
            x, routes = torch.randn(m, 96).to(dtype), random_routes(m, 3, 2)
            y = vllm_ckq.moe(x, experts, *routes, glu=glu, backend=backend)
            block.assert_right(y, x, *routes, glu=glu)
    assert "drops" not in caplog.text


@pytest.mark.parametrize(
    ("arch", "backend", "element"),
    [(ARCHITECTURES[0], "hip", E4M3), (ARCHITECTURES[3], "auto", E2M1)],
    ids=name_of,
)
def test_a_group_takes_one_launch(small_group_trials, caplog, arch, backend, element):
    plain = [random_mx(n, k, element) for n, k in ((72, 32), (21, 192), (136, 334))]
    xs = [torch.randn(m, w.shape[1]).to(BF16) for m, w in zip((3, 19, 1), plain, strict=True)]
    with interpreted_card(arch) as gpu:
        ys = grouped_in_one_launch(gpu, xs, plain, backend=backend)
    for y, x, weight in zip(ys, xs, plain, strict=True):
        assert_right(y, x, exact(weight))
    assert "drops" not in caplog.text
