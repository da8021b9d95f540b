"""The rotary embedding of queries and keys, with any RMS norm of each head before it.

A program takes some heads of one token. On Hopper, it starts while the product before it runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.target import Target

Pair = tuple[Tensor, Tensor]
Rotation = Callable[[Pair, Pair | None, Tensor, Tensor], Pair]
"""Called with queries and keys [M, heads x size], their gains, int64 positions and the table.

A row of the table holds a position's cosines, then its sines. All but the queries and keys must be
complete, as a preshuffled weight is. A position beyond the table gives NaN.
"""

_PAIRS, _WARPS = 512, 2  # in a program


class Heads(NamedTuple):
    """How many there are, their size, and the epsilon of their norm if they have one."""

    queries: int
    keys: int
    size: int
    epsilon: float | None


@triton.jit
def rotate(
    queries: tl.tensor,
    keys: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    table_rows: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Turn each feature of a head's first half with its partner in the second."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half: tl.constexpr = SIZE // 2
    query_blocks: tl.constexpr = (QUERIES + ROWS - 1) // ROWS
    # With one shape for all loads, no value passes through shared memory.
    column = tl.arange(0, COLUMNS)[None, :].broadcast_to(ROWS, COLUMNS)
    is_key = block >= query_blocks
    head = tl.where(is_key, block - query_blocks, block) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (head < tl.where(is_key, KEYS, QUERIES)) & (column < half)
    x = tl.where(is_key, keys + token * key_stride, queries + token * query_stride)
    y = tl.where(is_key, new_keys + token * KEYS * SIZE, new_queries + token * QUERIES * SIZE)
    place, position = head * SIZE + column, tl.load(positions + token)
    known = (column < half) & (position >= 0) & (position < table_rows)
    cos = tl.load(table + position * SIZE + column, known, float("nan")).to(tl.float32)
    sin = tl.load(table + position * SIZE + half + column, known, 0).to(tl.float32)
    if EPSILON is not None:
        gain = tl.where(is_key, key_gain, query_gain) + column
        first_gain = tl.load(gain, column < half, 0).to(tl.float32)
        second_gain = tl.load(gain + half, column < half, 0).to(tl.float32)
    if EARLY:
        gdc_wait()
    first = tl.load(x + place, inside, 0).to(tl.float32)
    second = tl.load(x + place + half, inside, 0).to(tl.float32)
    if EPSILON is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + EPSILON)
        first, second = first * factor * first_gain, second * factor * second_gain
    tl.store(y + place, (first * cos - second * sin).to(table.dtype.element_ty), inside)
    tl.store(y + place + half, (second * cos + first * sin).to(table.dtype.element_ty), inside)


def load_rotation(target: Target, dtype: torch.dtype, heads: Heads) -> Rotation:
    """Build the kernel for heads whose halves are aligned, and put it on the current device."""
    columns, early = triton.next_power_of_2(heads.size // 2), target.sm >= 90
    rows = max(1, _PAIRS // columns)
    constants = *heads, rows, columns, early
    types = *[POINTERS[dtype]] * 7, "*i64", "i64", "i64", "i32"
    multiples = *[16] * 7, 8, ALIGNMENT, ALIGNMENT, 1
    problem = Problem(target, dtype, dtype, False, heads.size, heads.size, heads.size)
    kernel = on_device(build(rotate, problem, types, multiples, constants, _WARPS, 1, False, early))
    blocks = triton.cdiv(heads.queries, rows) + triton.cdiv(heads.keys, rows)

    def launch(both: Pair, gains: Pair | None, positions: Tensor, table: Tensor) -> Pair:
        queries, keys = both
        new = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
        tensors = *both, *(gains or both), *new, table, positions
        sizes = queries.stride(0), keys.stride(0), len(table)
        if len(queries):
            kernel[len(queries), blocks, 1](*tensors, *sizes, *constants)
        return new

    return launch
