"""The MoE block that LoRA runs on, whose activation is left to torch, on each kind of kernel."""

import contextlib
import dataclasses
import functools

import pytest
import torch

from tests.amd.card import interpreted_card
from tests.cases import random_fp8, random_mx, random_weight
from tests.moe_cases import TOLERANCE, Block, hopper_kernels, random_routes
from tests.nvidia.card import emulated_hopper
from tests.runners import BF16, FP16, INTERPRETING, assert_pass_interpreted
from vllm_ckq import Glu
from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.moe import MoeProblem, Routes, activate
from vllm_ckq.ops import moe_plan
from vllm_ckq.ops.moe import unfused_moe

INT4 = functools.partial(random_weight, group=64, zeros=True, scale=0.015)
FORMATS = [INT4, random_fp8, random_mx]
COUNT, TOP_K, HIDDEN, INNER, GELU = 3, 2, 200, 100, Glu("gelu")
UNSORTED_AND_SORTED = {kernel.sorted: kernel for kernel in hopper_kernels(False)[1]}.values()
interpreted = pytest.mark.skipif(not INTERPRETING, reason="another test runs it, interpreted")


def _check(run, make, m, on_input, dtype=BF16, device="cpu"):
    """The block is built for SiLU. `between` applies GELU, and drops a slot by its number."""
    block = Block.random(functools.partial(make, device=device), COUNT, HIDDEN, INNER, dtype)
    x = torch.randn(m, HIDDEN, device=device).to(dtype)
    (ids, weights), table = random_routes(m, 4, TOP_K, device), x.new_tensor([2, -1, 0, 1]).int()
    ids[0, 0] = -1

    def between(pairs):
        dropped = torch.arange(len(pairs), device=device) == 3
        return activate(GELU, pairs).masked_fill(dropped[:, None], 0)

    block.biases[2].zero_()
    y = run(x, block.preshuffled(), Routes(ids.contiguous(), weights, table), between, on_input)
    ids[1, 1] = -1
    expected = block.answer(x, ids, weights, GELU, on_input, table)
    # Gates and ups are rounded too, which takes the worst of many rows just past a block's limit.
    assert ((y - expected).norm(dim=1) <= 2 * TOLERANCE[dtype] * expected.norm(dim=1)).all()


def _check_kernel(card, choose, make, on_input, m, dtype=BF16):
    def run(x, experts, routes, between, on_input):
        problem = MoeProblem.of(experts, dtype, "auto", TOP_K, Glu(), on_input)
        problem, y = dataclasses.replace(problem, fused=False), torch.full_like(x, torch.nan)
        choose(problem).load(problem)(x, routes, experts, y, between)
        return y

    with card:
        _check(run, make, m, on_input, dtype)


def test_hopper_and_triton_kernels_pass_interpreted():
    assert_pass_interpreted(__file__, "-k", "emulated", OMP_NUM_THREADS="1")


@interpreted
@pytest.mark.parametrize(("turn", "kernel"), list(enumerate(UNSORTED_AND_SORTED)))
def test_emulated_hopper(turn, kernel):
    m = 21 if kernel.sorted else 3
    _check_kernel(emulated_hopper(), lambda _: kernel, FORMATS[turn], kernel.sorted, m)


@interpreted
@pytest.mark.parametrize("m", [3, 9])
def test_emulated_triton(m):
    def choose(problem):
        return moe_plan.candidates(problem, "triton", m)[0]

    _check_kernel(contextlib.nullcontext(), choose, random_fp8, m == 3, m, FP16)


@pytest.mark.parametrize("sort", [False, True])
def test_amd(sort):
    kernel = Experts(Decode(16, 2, 4, 1, 2, 1) if sort else Decode(1, 4, 8, 1, 2, 1), sort)
    _check_kernel(interpreted_card("gfx1151"), lambda _: kernel, INT4, sort, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", FORMATS, ids=["int4", "fp8", "mxfp4"])
def test_each_range_of_tokens(make, device):
    def block(x, experts, routes, between, on_input):
        options = {"glu": Glu(), "weight_on_input": on_input, "activations": None}
        return unfused_moe(x, experts, routes, between, backend="auto", dequant="auto", **options)

    for m in (2, 7, 30, 100, 700):
        _check(block, make, m, False, device=device)
