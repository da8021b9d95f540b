"""The emulated kernels, through the product's own launch code. tests/test_nvidia.py runs this file.

The int4 and fp8 linear kernels are right on a GPU, so they test the emulation in turn.
"""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cases import E2M1, assert_right, exact, random_fp8, random_mx, random_weight
from tests.fused_cases import activated, assert_close
from tests.moe_cases import Block, hopper_kernels
from tests.mx_cases import (
    assert_right_around_moderate_scales,
    assert_right_around_small_scales,
    with_every_code,
)
from tests.nvidia import card, translate
from tests.nvidia.card import Fault, emulated_hopper
from tests.runners import BF16, FP16
from vllm_ckq import Glu, preshuffle
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.expanding import Expanding
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma, Wgmma
from vllm_ckq.backends.moe import MoeProblem, Routes
from vllm_ckq.backends.reference import Reference
from vllm_ckq.backends.triton.routing import Router
from vllm_ckq.layouts import WHOLE_ROW
from vllm_ckq.layouts.experts import preshuffle_pairs
from vllm_ckq.ops.bind import bind
from vllm_ckq.ops.choice import fits_hopper
from vllm_ckq.ops.trial import on_fp8_grid

E4M3 = torch.float8_e4m3fn
INT4 = functools.partial(random_weight, group=64, zeros=True, scale=0.015)
MXFP8 = functools.partial(random_mx, element=E4M3)
FORMATS = [
    (BF16, INT4),
    (FP16, random_fp8),
    (FP16, functools.partial(random_weight, group=128, scale_dtype=FP16, scale=0.015)),
    (BF16, functools.partial(random_weight, group=None, scale=0.015)),
    (BF16, functools.partial(random_fp8, block=(1, None))),
    (BF16, random_mx),
]
KERNELS = hopper_kernels(False)[1]
FP8_KERNELS = [kernel for kernel in hopper_kernels(True)[1] if kernel.takes_fp8]
GLUS = [Glu(), Glu("silu", 1.702, 1, 1.5), Glu("gelu"), Glu("gelu_tanh")]


def routes_for(kernel):
    """Return ids that give each width a span, and the last expert more than two spans."""
    if not kernel.sorted:
        return torch.tensor([[0, 0], [-1, 7], [2, 1]], dtype=torch.int32), 3
    counts = [0, *(width - 3 for width in getattr(kernel.tile, "narrower", ())), 1]
    counts += [kernel.tile.tokens, kernel.tile.tokens + 21]
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = torch.cat([ids, torch.full((2 + len(ids) % 2,), -1)])
    return ids[torch.randperm(len(ids))].view(-1, 2).int(), len(counts)


def run_block(kernel, block, x, routes, glu, weight_on_input=False, group=None):
    y = torch.full_like(x, torch.nan)
    with emulated_hopper():
        experts, forms = block.preshuffled(), [group and Fp8Tokens(E4M3, group, "dynamic")] * 2
        problem = MoeProblem.of(experts, x.dtype, "auto", 2, glu, weight_on_input, forms)
        kernel.load(problem)(x, routes, experts, y)
    return y


def without_cluster(kernel):
    tile = dataclasses.replace(kernel.tile.tile, sharers=1)
    return dataclasses.replace(kernel, tile=dataclasses.replace(kernel.tile, tile=tile))


def check_linear(kernel, m, dtype=BF16, make=INT4):
    weight = make(264, 384)
    x, bias = on_fp8_grid(torch.randn(m, 384).to(dtype)), torch.randn(264).to(dtype)
    y = torch.full((m, 264), torch.nan, dtype=dtype)
    with emulated_hopper():
        shuffled = preshuffle(weight)
        form = Fp8Tokens(E4M3, 128, "dynamic") if kernel.takes_fp8 else None
        bind(kernel, Problem.of(shuffled, dtype, "auto", form))(x, None, shuffled, bias, y)
    assert_right(y, x, exact(weight), bias)


DECODE, STAGED = Decode(8, 2, 8, 1, 2, 4), Wgmma(96, 1, 1, 1, 3)


@pytest.mark.parametrize(
    ("kernel", "m", "dtype", "make"),
    [
        (DECODE, 7, BF16, INT4),
        (STAGED, 100, BF16, INT4),
        (Fp8Wgmma(128, 2, 2, 2, 1, panels=4), 137, BF16, random_fp8),
        (DECODE, 7, BF16, random_mx),
        (DECODE, 7, FP16, random_mx),
        (DECODE, 7, FP16, MXFP8),
        (STAGED, 9, BF16, random_mx),
        (Wgmma(16, 1, 1, 2, 3), 9, BF16, MXFP8),
    ],
)
def test_linear_kernels(kernel, m, dtype, make):
    check_linear(kernel, m, dtype, make)


@pytest.mark.parametrize(
    ("kernel", "make"),
    [
        (Expanding(192, 2, 1, 2, 1), functools.partial(INT4, group=128)),
        (Expanding(128, 2, 1, 2, 1), functools.partial(random_weight, group=None)),
        (Expanding(128, 2, 1, 2, 1, panels=3), random_mx),
    ],
)
def test_4_bit_weights_by_fp8_tokens(kernel, make):
    check_linear(kernel, 70, BF16, make)


@pytest.mark.parametrize(
    ("kernel", "m", "make"),
    [
        (DECODE, 7, INT4),
        (Wgmma(16, 1, 1, 2, 3), 9, INT4),
        (STAGED, 100, random_mx),
        (Wgmma(72, 2, 1, 2, 1), 75, MXFP8),
        (Fp8Wgmma(64, 2, 1, 4, 1), 70, functools.partial(random_fp8, block=(8, 128))),
        (Fp8Wgmma(128, 2, 1, 2, 1, panels=3), 137, functools.partial(random_fp8, block=(32, 128))),
    ],
)
def test_linear_kernels_that_activate(kernel, m, make):
    weight, x = (
        make(320 if kernel.takes_fp8 else 272, 384),
        on_fp8_grid(torch.randn(m, 384).to(BF16)),
    )
    y = x.new_full((m, weight.shape[0] // 2), torch.nan)
    with emulated_hopper():
        shuffled = preshuffle_pairs(weight)
        form = Fp8Tokens(E4M3, 128, "dynamic") if kernel.takes_fp8 else None
        problem = dataclasses.replace(Problem.of(shuffled, BF16, "auto", form), glu=Glu())
        bind(kernel, problem)(x, None, shuffled, None, y)
    assert_close(y, activated(x, weight), 2)


def problems_of(assert_right_around, element):
    """Run such a check on the kernel that Hopper's rule permits, and return its problems."""
    problems = []

    def multiply(x, weight):
        y = x.new_full((len(x), weight.shape[0]), torch.nan)
        with emulated_hopper():
            problem = Problem.of(shuffled := preshuffle(weight), x.dtype)
            kernel = Wgmma(64, 1, 1, 2, 2) if fits_hopper(problem) else Reference()
            kernel.load(problem)(x, shuffled, None, y)
        problems.append(problem)
        return y

    assert_right_around(multiply, element)
    return problems


@pytest.mark.parametrize("element", [E2M1, E4M3, torch.float8_e5m2])
def test_mx_in_fp16_on_either_side_of_moderate_scales(element):
    problems = problems_of(assert_right_around_moderate_scales, element)
    assert [fits_hopper(problem) for problem in problems] == [True, False, False]


@pytest.mark.parametrize("element", [E4M3, torch.float8_e5m2])
def test_mxfp8_on_either_side_of_small_scales(element):
    problems = problems_of(assert_right_around_small_scales, element)
    assert all(map(fits_hopper, problems))
    assert [problem.small_scales for problem in problems] == [True, False]


def test_expanded_fp4_codes_are_exact_unless_their_row_dwarfs_them():
    rows = torch.arange(64)
    scales = torch.stack([50 + 2 * rows] * 17 + [18 + 3 * rows], 1)
    weight, below = with_every_code(E2M1, scales), scales.amax(1, keepdim=True) - scales
    x = 7 * torch.eye(weight.shape[1], dtype=BF16)[-64:]
    y = torch.full((64, 64), torch.nan, dtype=BF16)
    with emulated_hopper():
        shuffled = preshuffle(weight)
        problem = Problem.of(shuffled, BF16, "auto", Fp8Tokens(E4M3, WHOLE_ROW, "dynamic"))
        bind(Expanding(64, 1, 1, 2, 1), problem)(x, None, shuffled, None, y)
    kept = exact(weight) * (below <= 27).repeat_interleave(32, 1)
    assert torch.equal(y.double(), x.double() @ kept.T)


@pytest.mark.parametrize(
    ("dropped", "kernel", "cause"),
    [
        ("cp.async.wait_group", DECODE, "worst row"),
        ("try_wait", STAGED, "worst row|too many arrivals"),
        ("mbarrier.arrive.shared", STAGED, "every thread waits"),
        ("wait_group.read", STAGED, "work in flight"),
    ],
)
def test_a_dropped_instruction_shows(dropped, kernel, cause):
    without = {pattern: "" for pattern in translate.INSTRUCTIONS if dropped in pattern}
    with (
        mock.patch.dict(translate.INSTRUCTIONS, without),
        mock.patch.object(card, "library", translate.library.__wrapped__),
        pytest.raises((AssertionError, Fault), match=cause),
    ):
        check_linear(kernel, 7)


@settings(max_examples=15)
@example([20000, 0, 14000], 7, (144, 16))  # Some tallies take a second step.
@given(
    st.lists(st.integers(0, 700), min_size=1, max_size=5),
    st.integers(1, 40),
    st.sampled_from([(8, 8), (32, 16), (144, 16), (128, 64)]),
)
def test_spans_cover_each_experts_slots_in_equal_parts(counts, unrouted, sizes):
    ids = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor([unrouted, *counts]))
    ids, (tokens, grain) = ids[torch.randperm(len(ids))].int(), sizes
    problem = dataclasses.replace(hopper_kernels(False)[0], count=len(counts))
    with emulated_hopper():
        order, places, spans = Router(problem, *sizes).sort(Routes(ids[:, None], None, None))
    order, used = order[: sum(counts)].long(), sum(-(-count // tokens) for count in counts)
    assert torch.equal(places[order], torch.arange(len(order)).int())
    assert (places[ids < 0] == -1).all()
    assert (spans[used:, 0] == -1).all()
    assert (spans[used:, 2] <= 0).all()
    assert spans._base[len(spans), 1] == used
    experts, firsts, lengths = spans[:used].T.long()
    assert torch.equal(firsts, lengths.cumsum(0) - lengths)
    assert torch.equal(ids[order].long(), experts.repeat_interleave(lengths))
    for expert in experts.unique():
        own = lengths[experts == expert]
        assert 0 < own.min() <= own.max() <= tokens
        assert own.max() < counts[expert] / len(own) + grain


@pytest.mark.parametrize(("turn", "kernel"), list(enumerate(KERNELS + KERNELS[:1])), ids=repr)
def test_each_kernel_for_experts(turn, kernel):
    """Formats, functions and options take turns."""
    (dtype, make), (ids, count) = FORMATS[turn % len(FORMATS)], routes_for(kernel)
    hidden, inner = (256, 128) if turn % 2 else (200, 100)
    block = Block.random(make, count, hidden, inner, dtype if turn % 3 else None)
    x, weights = torch.randn(len(ids), hidden + 8).to(dtype)[:, 8:], 0.1 + torch.rand(ids.shape)
    options = {"glu": GLUS[turn % len(GLUS)], "weight_on_input": turn % 4 == 1}
    y = run_block(kernel, block, x, Routes(ids, weights, None), **options)
    block.assert_right(y, x, ids, weights, **options)


@pytest.mark.parametrize(("turn", "kernel"), list(enumerate(FP8_KERNELS)), ids=repr)
def test_each_kernel_for_experts_with_fp8_activations(turn, kernel):
    sizes, group = [((128, 128), 128), ((32, 64), 64), ((1, None), WHOLE_ROW)][turn % 4 % 3]
    (ids, count), make = routes_for(kernel), functools.partial(random_fp8, block=sizes)
    block = Block.random(make, count, 256, 256 if turn % 2 else 136, BF16 if turn % 3 else None)
    x, weights = on_fp8_grid(torch.randn(len(ids), 256).to(BF16)), 0.1 + torch.rand(ids.shape)
    options = {"glu": Glu(), "weight_on_input": turn % 2 == 1}
    routes = Routes(ids, weights, None)
    y = run_block(without_cluster(kernel), block, x, routes, group=group, **options)
    block.assert_right(y, x, ids, weights, fp8=True, **options)
