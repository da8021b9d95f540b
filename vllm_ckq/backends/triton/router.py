"""An MoE router: the logits of a few tokens, and each token's top k under a softmax.

Both are so small that launching them is most of their cost. On Hopper, they start early, and let
the kernel behind them do so too.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.overlap import start_next_then_wait
from vllm_ckq.target import Target

Logits = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Called with an aligned x, and a weight [E, K] and a bias that are contiguous and complete."""

TopK = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""Called with contiguous logits, and which tokens are padding, a mask that is complete.

It gives fp32 weights and int32 ids, best first. Of equal logits, the lower id wins. Padding gets
the id -1.
"""

_TAKEN = tl.constexpr(-(2**31))
_MOST_WARPS = 8


@triton.jit
def router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    x_stride: tl.tensor,
    has_bias: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write one token's logit for one expert."""
    expert, token, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row = tl.load(weight + expert * K + column, column < K, 0)
    total = tl.load(bias + expert, has_bias != 0, 0).to(tl.float32)
    start_next_then_wait(EARLY)
    values = tl.load(x + token * x_stride + column, column < K, 0)
    total += tl.sum(values.to(tl.float32) * row.to(tl.float32))
    tl.store(logits + token * tl.num_programs(0) + expert, total.to(row.dtype))


@triton.jit
def router_top_k(
    logits: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    has_padding: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Route one token."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_padding = tl.load(padding + token, has_padding != 0, 0) != 0
    start_next_then_wait(EARLY)
    values = tl.load(logits + token * COUNT + expert, expert < COUNT, -float("inf")).to(tl.float32)
    # Integers in the floats' order, since a warp reduces those in one instruction. -0 is 0.
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(expert < COUNT, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    shares, rank = tl.exp(values - tl.max(values)), tl.full((BLOCK,), TOP_K, tl.int32)
    for i in tl.static_range(TOP_K):
        taken = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        keys, rank = tl.where(taken, _TAKEN, keys), tl.where(taken, i, rank)
    chosen, slot = rank < TOP_K, token * TOP_K + rank
    shares /= tl.sum(tl.where(chosen, shares, 0) if RENORMALIZE else shares)
    tl.store(weights + slot, tl.where(is_padding, 0, shares), chosen)
    tl.store(ids + slot, tl.where(is_padding, -1, expert), chosen)


def load_logits(target: Target, dtype: torch.dtype, k: int) -> Logits:
    """Build the first kernel for a `k` that is aligned, and put it on the current device."""
    block, early = triton.next_power_of_2(k), target.sm >= 90
    constants = k, block, early
    signature = (*[POINTERS[dtype]] * 4, "i64", "i32"), (16, 16, 2, 16, ALIGNMENT, 1), constants
    problem, warps = Problem(target, dtype, dtype, False, k, k, k), max(1, block // 512)
    built = build(router_logits, problem, *signature, min(warps, _MOST_WARPS), 1, False, early)
    kernel = on_device(built)

    def launch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = x.new_empty(len(x), len(weight))
        tensors = x, weight, weight if bias is None else bias, logits
        if len(x):
            kernel[len(weight), len(x), 1](*tensors, x.stride(0), int(bias is not None), *constants)
        return logits

    return launch


def load_top_k(
    target: Target, dtype: torch.dtype, count: int, top_k: int, renormalize: bool
) -> TopK:
    """Build the second for logits of `dtype`, and put it on the current device."""
    early = target.sm >= 90
    constants = count, top_k, renormalize, triton.next_power_of_2(count), early
    signature = (POINTERS[dtype], "*u8", "*fp32", "*i32", "i32"), (1,) * 5, constants
    problem = Problem(target, torch.float16, dtype, False, count, count, count)
    kernel = on_device(build(router_top_k, problem, *signature, 1, 1, False, early))

    def launch(logits: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        m = len(logits)
        weights = logits.new_empty(m, top_k, dtype=torch.float32)
        ids = logits.new_empty(m, top_k, dtype=torch.int32)
        mask = (ids if padding is None else padding).view(torch.uint8)
        if m:
            kernel[m, 1, 1](logits, mask, weights, ids, int(padding is not None), *constants)
        return weights, ids

    return launch
