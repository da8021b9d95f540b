"""MoE blocks and grouped products in the interpreter, through the product's own launch code."""

import functools
import itertools

import pytest
import torch

import vllm_ckq
from bench import isa
from tests.amd import ARCHITECTURES
from tests.amd.card import grouped_in_one_launch, interpreted_card
from tests.cases import assert_right, exact, random_fp8, random_weight
from tests.moe_cases import Block, random_routes
from vllm_ckq import ActivationFormat, Glu, quantize, unshuffle
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.grouped import Grouped
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.wmma import Wmma
from vllm_ckq.backends.moe import MoeProblem, Routes
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.ops import grouped_plan, moe_plan, tuning
from vllm_ckq.ops.choice import shared_tiles
from vllm_ckq.target import Target

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = [
    (BF16, functools.partial(random_weight, group=64, zeros=True, scale=0.02)),
    (BF16, functools.partial(random_fp8, block=(128, 128))),
    (FP16, functools.partial(random_weight, group=32, scale_dtype=FP16, scale=0.02)),
    (FP16, functools.partial(random_fp8, block=(1, None))),
    (BF16, functools.partial(random_weight, group=None, scale=0.02)),
]
GLUS = [Glu(), Glu("silu", 1.702, 1, 1.5), Glu("gelu"), Glu("gelu_tanh")]


def any_problem(arch, k=2048):
    target = Target(arch, 40)
    return Problem(target, BF16, BF16, True, 128, 1536, k, target.default_dequant)


def moe_kernels(arch):
    problem = MoeProblem(any_problem(arch), any_problem(arch, 768), 128, 8, Glu(), False)
    options = {m: moe_plan.candidates(problem, "auto", m) for m in moe_plan.TIMED_TOKENS}
    return problem, tuning.distinct(options)


def each_kernel():
    """Formats, functions and options take turns. Similar targets share out the kernels."""
    turns = itertools.count()
    for pair in (("gfx1100", "gfx1151"), ("gfx1201",), ("gfx942", "gfx950")):
        for kernel in moe_kernels(pair[0])[1]:
            turn = next(turns)
            arch = pair[turn % len(pair)]
            yield pytest.param(arch, kernel, turn, id=f"{arch}-{kernel}")


def run(arch, kernel, block, x, ids, weights, glu, weight_on_input=False, expert_map=None):
    y = torch.full_like(x, torch.nan)
    with interpreted_card(arch) as gpu:
        experts = block.preshuffled()
        problem = MoeProblem.of(experts, x.dtype, "auto", ids.shape[1], glu, weight_on_input)
        kernel.load(problem)(x, Routes(ids, weights, expert_map), experts, y)
    return y, len(gpu.launches)


@pytest.mark.parametrize(("arch", "kernel", "turn"), list(each_kernel()))
def test_each_kernel_on_hard_routes(arch, kernel, turn):
    (dtype, make), m = (
        FORMATS[turn % len(FORMATS)],
        kernel.tile.tokens // 2 + 5 if kernel.sorted else 3,
    )
    block = Block.random(make, 3, 72, 40, dtype if turn % 3 else None)
    x, (ids, weights) = torch.randn(m, 72).to(dtype), random_routes(m, 3, 3)
    ids[:, :2] = 2  # more than a tile for one expert, and each token twice; expert 1 gets little
    ids[0], ids[1, 1] = -1, 7
    options = {"glu": GLUS[turn % len(GLUS)], "weight_on_input": turn % 7 < 2}
    if turn % 2:
        options["expert_map"] = torch.tensor([-1, 0, 2, 1], dtype=torch.int32)
    y, launches = run(arch, kernel, block, x, ids, weights, **options)
    block.assert_right(y, x, ids, weights, **options)
    assert launches == (4 if kernel.sorted else 2)


FEW, MANY = Experts(Decode(1, 4, 8, 1, 2, 1), False), Experts(Decode(16, 2, 4, 1, 2, 1), True)


@pytest.mark.parametrize("kernel", [FEW, MANY, Experts(Wmma(64), True)], ids=repr)
def test_a_row_of_nan_and_a_rank_with_no_tokens(kernel):
    block = Block.random(FORMATS[0][1], 2, 256, 128)
    x, (ids, weights) = torch.randn(3, 256).bfloat16(), random_routes(3, 2, 2)
    x[2] = torch.nan
    y, _ = run("gfx1151", kernel, block, x, ids, weights, GLUS[1])
    block.assert_right(y[:2], x[:2], ids[:2], weights[:2], glu=GLUS[1])
    assert y[2].isnan().all()
    elsewhere = torch.full((2,), -1, dtype=torch.int32)
    assert not run("gfx1151", kernel, block, x, ids, weights, GLUS[1], False, elsewhere)[0].any()


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201"])
def test_no_hip_kernel_spills(arch):
    problem, kernels = moe_kernels(arch)
    built = [b for k in kernels if not isinstance(k.tile, TritonGemm) for b in k.compile(problem)]
    tiles = {t for m in grouped_plan.TIMED_TOKENS for t in shared_tiles(problem.up, "hip", m)}
    built += [Grouped(tile).compile(any_problem(arch, 8)) for tile in tiles]
    assert [isa.figures("", binary.assembly)["spills"] for binary in built] == [0] * len(built)


@pytest.fixture
def small_trials(untimed_trials, monkeypatch):
    monkeypatch.setattr(moe_plan, "TIMED_TOKENS", (1, 6))


def test_moe_through_the_layer_api(small_trials, caplog):
    block = Block.random(FORMATS[0][1], 3, 68, 33, BF16)
    with interpreted_card("gfx1151"):
        experts = block.preshuffled()
        summary = vllm_ckq.warm_up_moe(experts, BF16, 2, backend="hip")
        for m in (0, 1, 9):
            x, (ids, weights) = torch.randn(m, 68).bfloat16(), random_routes(m, 3, 2)
            block.assert_right(
                vllm_ckq.moe(x, experts, ids.long(), weights, backend="hip"), x, ids, weights
            )
    assert summary == "hip-decode up to 1 tokens, sorted hip-decode above"
    assert "drops" not in caplog.text


SHAPES = [(3, 72, 64), (0, 64, 128), (19, 21, 192), (1, 136, 333)]
"""K of one chunk, an odd number of them, and a ragged tail; and an empty product."""


@pytest.mark.parametrize(
    ("arch", "backend", "form", "most"),
    [
        ("gfx1151", "hip", 0, 16),
        ("gfx1100", "hip", 1, 256),
        ("gfx1201", "hip", 2, 256),
        ("gfx1201", "triton", 4, 16),
        ("gfx942", "auto", 0, 16),
        ("gfx950", "auto", 3, 16),
    ],
)
def test_a_mixed_group_takes_one_launch(
    small_group_trials, monkeypatch, caplog, arch, backend, form, most
):
    monkeypatch.setattr(grouped_plan, "TIMED_TOKENS", (most,))
    dtype, make = FORMATS[form]
    xs, plain = zip(*[(torch.randn(m, k).to(dtype), make(n, k)) for m, n, k in SHAPES], strict=True)
    biases = [torch.randn(n).to(dtype) if m % 3 else None for m, n, _ in SHAPES]
    with interpreted_card(arch) as gpu:
        ys = grouped_in_one_launch(gpu, xs, plain, biases, backend)
    for y, x, weight, bias in zip(ys, xs, plain, biases, strict=True):
        assert_right(y, x, exact(weight), bias)
    assert "drops" not in caplog.text


@pytest.mark.parametrize("arch", [ARCHITECTURES[2], ARCHITECTURES[3]])
def test_a_group_with_fp8_tokens(small_group_trials, arch):
    shapes = [shape for shape in SHAPES if shape[0]]
    plain = [random_fp8(n, k, (32, 128)) for _, n, k in shapes]
    with interpreted_card(arch) as gpu:
        xs = [
            quantize(torch.randn(m, k).bfloat16(), ActivationFormat((1, 64))) for m, _, k in shapes
        ]
        ys = grouped_in_one_launch(gpu, xs, plain)
    for y, x, weight in zip(ys, xs, plain, strict=True):
        assert_right(y, exact(unshuffle(x)), exact(weight))
