"""Groups an MoE block's slots by expert, and sums each token's rows afterwards.

`order` lists the slots expert by expert, in a way that never varies, and `places` is its inverse,
with -1 for a slot that has no expert. A span (expert, first place, count) is one tile's tokens. An
expert's spans have about equal sizes. Spare spans come last, with the expert -1 and no positive
count. One more row lies behind them in memory, whose first place is the number of spans in use.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.backends.moe import MoeProblem, Routes, Sorted
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.overlap import wait_then_start_next

_STEP, _WARPS = 1024, 4
_LONG_STEP, _LONG_WARPS, _LONG_TILE = 8192, 16, 64
_PARTS = 32


@triton.jit
def expert_of(
    ids: tl.tensor, slot: tl.tensor, expert_map: tl.tensor, map_size: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Return a slot's expert on this rank, or -1. A `map_size` of 0 means that there is no map."""
    expert = tl.load(ids + slot)
    local = tl.load(expert_map + expert, (expert >= 0) & (expert < map_size), -1)
    expert = tl.where(map_size > 0, local, expert)
    return tl.where((expert >= 0) & (expert < count), expert, -1)


@triton.jit
def tally_slots(
    ids: tl.tensor,
    expert_map: tl.tensor,
    tallies: tl.tensor,
    map_size: tl.tensor,
    slots: tl.tensor,
    COUNT: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Count each expert's slots in one part of many. That is most of the work of sorting them."""
    part, lane, counts = tl.program_id(0), tl.arange(0, STEP), tl.zeros((BINS,), tl.int32)
    wait_then_start_next(EARLY)
    for start in range(part * STEP, slots, tl.num_programs(0) * STEP):
        expert = expert_of(ids, tl.minimum(start + lane, slots - 1), expert_map, map_size, COUNT)
        counts += tl.histogram(expert, BINS, (start + lane < slots) & (expert >= 0))
    tl.store(tallies + part * BINS + tl.arange(0, BINS), counts)


@triton.jit
def sort_slots(
    ids: tl.tensor,
    expert_map: tl.tensor,
    tallies: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    spans: tl.tensor,
    map_size: tl.tensor,
    slots: tl.tensor,
    span_count: tl.tensor,
    COUNT: tl.constexpr,
    BINS: tl.constexpr,
    TOKENS: tl.constexpr,
    GRAIN: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write one expert's part of everything. All its spans but the last hold whole grains.

    It counts all experts' slots itself, unless it has the tallies of some `PARTS`.
    """
    own, lane, bins = tl.program_id(0), tl.arange(0, STEP), tl.arange(0, BINS)
    counts, held = tl.zeros((BINS,), tl.int32), tl.zeros((STEP,), tl.int32)
    wait_then_start_next(EARLY)
    if PARTS:
        counts += tl.sum(tl.load(tallies + tl.arange(0, PARTS)[:, None] * BINS + bins), 0)
    for start in range(0, slots, STEP):
        expert = expert_of(ids, tl.minimum(start + lane, slots - 1), expert_map, map_size, COUNT)
        routed = (start + lane < slots) & (expert >= 0)
        if not PARTS:
            counts += tl.histogram(expert, BINS, routed)
        held += (routed & (expert == own)).to(tl.int32)
    first, size = tl.sum(tl.where(bins < own, counts, 0), 0), tl.sum(held, 0)

    # Each lane has a run of places, so that lanes need not meet again.
    place = first + tl.cumsum(held, 0) - held
    for start in range(0, slots, STEP):
        slot = start + lane
        expert = expert_of(ids, tl.minimum(slot, slots - 1), expert_map, map_size, COUNT)
        mine = (slot < slots) & (expert == own)
        tl.store(order + place, slot, mine)
        unrouted = (slot < slots) & (expert < 0) & (own == 0)
        tl.store(places + slot, tl.where(mine, place, -1), mine | unrouted)
        place += mine.to(tl.int32)

    first_span = tl.sum(tl.where(bins < own, tl.cdiv(counts, TOKENS), 0), 0)
    used = tl.cdiv(size, TOKENS)
    share = tl.cdiv(size, tl.maximum(used, 1) * GRAIN) * GRAIN
    owned = tl.where(own == COUNT - 1, span_count - first_span, used)
    tl.store(spans + 3 * span_count + 1, first_span + used, own == COUNT - 1)
    for start in range(0, owned, BINS):
        index = start + bins
        span = spans + 3 * (first_span + index)
        tl.store(span, tl.where(index < used, own, -1), index < owned)
        tl.store(span + 1, first + index * share, index < owned)
        tl.store(span + 2, tl.minimum(size - index * share, share), index < owned)


@triton.jit
def sum_slots(
    places: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    TOP_K: tl.constexpr,
    WEIGHS: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sum some features of one token."""
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros((STEP,), tl.float32)
    wait_then_start_next(EARLY)
    for i in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + i).to(tl.int64)
        row = tl.load(rows + place * n + feature, (place >= 0) & (feature < n), 0).to(tl.float32)
        total += row * tl.load(weights + token * TOP_K + i, place >= 0, 0) if WEIGHS else row
    tl.store(y + token * n + feature, total.to(y.dtype.element_ty), feature < n)


def _bins(problem: MoeProblem) -> int:
    return max(64, int(triton.next_power_of_2(problem.count)))


class Router:
    """The kernels on the current device, for spans of at most `tokens`, a multiple of `grain`."""

    def __init__(self, problem: MoeProblem, tokens: int, grain: int) -> None:
        self._count, self._bins, self._tokens = problem.count, _bins(problem), tokens
        self._sort, self._sum, *self._tally = (
            (on_device(built), constants)
            for built, constants in self.compile(problem, tokens, grain)
        )

    @staticmethod
    def compile(problem: MoeProblem, tokens: int, grain: int) -> list[tuple[Any, tuple[int, ...]]]:
        """Return each kernel with its constants. Only long spans have the third."""
        one, act = problem.down, POINTERS[problem.down.dtype]
        early, experts = one.target.sm >= 90, (problem.count, _bins(problem))
        # Each step waits for memory once. No long step has been timed on AMD.
        long = one.target.sm and tokens >= _LONG_TILE
        parts, step, warps = (_PARTS, _LONG_STEP, _LONG_WARPS) if long else (0, _STEP, _WARPS)
        sorting = *experts, tokens, grain, parts, step, early
        summing = problem.top_k, not problem.weight_on_input, _STEP, early
        sort = ("*i32",) * 6 + ("i32",) * 3, (4,) * 6 + (1,) * 3, sorting, warps
        total = ("*i32", "*fp32", act, act, "i32"), (4, 4, 16, 16, ALIGNMENT), summing, _WARPS
        tally = ("*i32",) * 3 + ("i32",) * 2, (4, 4, 16, 1, 1), (*experts, _STEP, early), warps
        kernels = (sort_slots, sort), (sum_slots, total), (tally_slots, tally)
        return [
            (build(kernel, one, *signature, 1, False, early), signature[2])
            for kernel, signature in kernels[: None if long else 2]
        ]

    def sort(self, routes: Routes) -> Sorted:
        """Group the slots."""
        ids, slots = routes.ids, routes.ids.numel()
        span_count = min(slots, slots // self._tokens + self._count)
        out = ids.new_empty(slots), ids.new_empty(slots), ids.new_empty(span_count + 1, 3)
        tallies = ids.new_empty(_PARTS, self._bins) if self._tally else ids
        inputs = ids, routes.expert_map if routes.map_size else ids, tallies
        for kernel, constants in self._tally:
            kernel[_PARTS, 1, 1](*inputs, routes.map_size, slots, *constants)
        kernel, constants = self._sort
        kernel[self._count, 1, 1](*inputs, *out, routes.map_size, slots, span_count, *constants)
        return Sorted(*out[:2], out[2][:span_count])

    def sum(self, routes: Routes, places: Tensor, rows: Tensor, y: Tensor) -> None:
        """Fill y with the weighted sums of each token's rows."""
        (m, n), (kernel, constants) = y.shape, self._sum
        kernel[m, -(-n // _STEP), 1](places, routes.weights, rows, y, n, *constants)
