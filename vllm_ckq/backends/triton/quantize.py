"""Quantizes activations to fp8, and writes values and scales in the order that the GEMMs read.

A program takes ROWS tokens and a span of columns that holds whole groups. A span of one
step is read once. A longer group is read twice, first for its largest magnitude.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends import reference
from vllm_ckq.backends.base import ALIGNMENT, Fp8Tokens, Problem
from vllm_ckq.backends.moe import Sorted
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.overlap import start_next_then_wait
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, WHOLE_ROW, Preshuffled

Quantize = Callable[[Tensor, Tensor | None], Preshuffled]
"""Called with x [M, K] and the static scale, if any."""

_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)
_FEW_ELEMENTS = 2**20


@triton.jit
def _load(rows: tl.tensor, first: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    column = (first + tl.arange(0, STEP))[None, :]
    return tl.load(rows + column, column < end, 0).to(tl.float32)


@triton.jit
def _encode(
    scaled: tl.tensor, E5M2: tl.constexpr, FNUZ: tl.constexpr, SATURATES: tl.constexpr
) -> tl.tensor:
    """Round to nearest, to the same bits on every GPU but for NaN and negative zero."""
    largest: tl.constexpr = 57344.0 if E5M2 else 448.0
    if not SATURATES:
        scaled = tl.clamp(scaled, -largest, largest, tl.PropagateNan.ALL)
    if FNUZ:
        codes = (scaled * 0.5).to(tl.float8e5b16 if E5M2 else tl.float8e4b8)
    else:
        codes = scaled.to(tl.float8e5 if E5M2 else tl.float8e4nv)
    return codes.to(tl.uint8, bitcast=True)


@triton.jit
def write_span(
    values: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    static_scale: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    GROUP: tl.constexpr,
    STATIC: tl.constexpr,
    E5M2: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Quantize a tile's span, whose first step is `values`. Further steps are read from `rows`."""
    ROWS: tl.constexpr = values.shape[0]
    STEP: tl.constexpr = values.shape[1]
    SPAN: tl.constexpr = STEP if STATIC or GROUP <= STEP else GROUP
    GROUPS: tl.constexpr = (STEP + GROUP - 1) // GROUP
    chunks, groups, end = tl.cdiv(k, 64), (k - 1) // GROUP + 1, tl.minimum(start + SPAN, k)
    panel, row = (tile * ROWS // 64).to(tl.int64), (tile * ROWS + tl.arange(0, ROWS)) % 64
    if STATIC:
        scale = tl.load(static_scale).broadcast_to(ROWS, GROUPS)
    else:
        sizes = tl.abs(values)
        if SPAN > STEP:
            for first in range(start + STEP, end, STEP):
                sizes = tl.maximum(sizes, tl.abs(_load(rows, first, end, STEP)))
        size = tl.max(sizes.reshape(ROWS, GROUPS, STEP // GROUPS), 2)
        scale = tl.maximum(size * (1 / (57344.0 if E5M2 else 448.0)), _SMALLEST_SCALE)
    group = start // GROUP + tl.arange(0, GROUPS)[None, :]
    scale_at = (panel * groups + group) * 64 + row[:, None]
    tl.store(scales + scale_at, scale, (group < groups) & (start == 0 if STATIC else True))
    inverse = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)[:, :, None]

    # The "fp8" order of layouts/orders.py, as [row, chunk, quad, byte].
    chunk = tl.arange(0, STEP // 64)[None, :, None, None]
    line = (row // 16 * 16 + row % 2 * 8 + row % 16 // 2)[:, None, None, None]
    piece = line * 4 + (tl.arange(0, 4)[None, None, :, None] ^ (line >> 1 & 3))
    words += (panel * chunks + chunk) * 4096 + piece * 16 + tl.arange(0, 16)[None, None, None, :]
    for step in range(tl.cdiv(end - start, STEP) if SPAN > STEP else 1):
        first = start + step * STEP
        if SPAN > STEP:
            values = _load(rows, first, end, STEP)
        scaled = values.reshape(ROWS, GROUPS, STEP // GROUPS) * inverse
        codes = _encode(scaled, E5M2, FNUZ, SM > 0).reshape(ROWS, STEP // 64, 8, 4, 2)
        codes = codes.permute(0, 1, 3, 2, 4).reshape(ROWS, STEP // 64, 4, 16)
        tl.store(words + first * 64, codes, first + chunk * 64 < end)


@triton.jit
def quantize(
    x: tl.tensor,
    static_scale: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STATIC: tl.constexpr,
    E5M2: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Write one span of ROWS tokens. Tokens past M repeat the last."""
    SPAN: tl.constexpr = STEP if STATIC or GROUP <= STEP else GROUP
    spans = (k - 1) // SPAN + 1
    tile, start = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN
    token = tile * ROWS + tl.arange(0, ROWS)
    rows = x + tl.minimum(token, m - 1).to(tl.int64)[:, None] * x_stride
    start_next_then_wait(SM >= 90)  # The GEMM behind may fetch its weights meanwhile.
    values = _load(rows, start, tl.minimum(start + SPAN, k), STEP)
    write_span(
        values, rows, tile, start, k, static_scale, words, scales, GROUP, STATIC, E5M2, FNUZ, SM
    )


@triton.jit
def quantize_slots(
    x: tl.tensor,
    order: tl.tensor,
    runs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    k: tl.tensor,
    TOKENS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STATIC: tl.constexpr,
    E5M2: tl.constexpr,
    FNUZ: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Give TOKENS rows to each of `runs`, the spans of routing.py. Spare rows stay unwritten.

    x has a row for each token, or with a TOP_K of 0, for each place of the sorted slots.
    """
    SPAN: tl.constexpr = STEP if GROUP <= STEP else GROUP
    spans = (k - 1) // SPAN + 1
    tile, start = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN
    run, row = runs + 3 * (tile * ROWS // TOKENS), tile * ROWS % TOKENS
    start_next_then_wait(SM >= 90)
    first, count = tl.load(run + 1), tl.load(run + 2)
    if row < count:
        token = first + tl.minimum(row + tl.arange(0, ROWS), count - 1)
        if TOP_K:
            token = tl.load(order + token) // TOP_K
        rows = x + token.to(tl.int64)[:, None] * x_stride
        values = _load(rows, start, tl.minimum(start + SPAN, k), STEP)
        write_span(
            values, rows, tile, start, k, scales, words, scales, GROUP, STATIC, E5M2, FNUZ, SM
        )


class _Tile(NamedTuple):
    rows: int
    step: int
    warps: int


def _tiles(form: Fp8Tokens, k: int) -> tuple[_Tile, _Tile]:
    """Return the tile for few tokens, where latency counts, and the one for many."""
    if form.source == "static" or 256 % form.group == 0:
        return _Tile(4, 256, 4), _Tile(16, 256, 4)
    if form.group == WHOLE_ROW:
        step = min(max(triton.next_power_of_2(k), 2 * CHUNK_K), 4096)
        return _Tile(max(1, 1024 // step), step, max(4, step // 256)), _Tile(4096 // step, step, 4)
    return _Tile(16, CHUNK_K, 4), _Tile(16, CHUNK_K, 4)


def _constants(problem: Problem, form: Fp8Tokens, tile: _Tile) -> tuple[int, ...]:
    kinds = form.source == "static", form.element == torch.float8_e5m2
    return form.group, tile.rows, tile.step, *kinds, problem.target.fnuz, problem.target.sm


def compile_quantizer(problem: Problem, form: Fp8Tokens) -> dict[_Tile, Any]:
    """Build the binaries."""
    types = (POINTERS[problem.dtype], "*fp32", "*u8", "*fp32", "i64", "i32", "i32")
    signature = (quantize, problem, types, (16, 4, 16, 16, ALIGNMENT, 1, ALIGNMENT))
    early = problem.target.sm >= 90
    return {
        tile: build(*signature, _constants(problem, form, tile), tile.warps, 1, False, early)
        for tile in _tiles(form, problem.k)
    }


def empty_tokens(x: Tensor, m: int, k: int, form: Fp8Tokens) -> Preshuffled:
    """Return room for `m` quantized rows of `k` columns, on the device of x."""
    panels, chunks, groups = -(-m // PANEL_ROWS), -(-k // CHUNK_K), -(-k // form.group)
    words = x.new_empty(panels, chunks, PANEL_ROWS * CHUNK_K, dtype=form.element)
    scales = x.new_empty(panels, groups, PANEL_ROWS, dtype=torch.float32)
    return Preshuffled(words, scales, None, m, k, form.group, 1, "fp8")


def load_quantizer(problem: Problem, form: Fp8Tokens) -> Quantize:
    """Put the binaries on the current device."""
    kernels = compile_quantizer(problem, form)
    longest = 0 if form.source == "static" else form.group
    versions = [
        (on_device(kernels[tile]), tile, _constants(problem, form, tile))
        for tile in _tiles(form, problem.k)
    ]

    def launch(x: Tensor, static_scale: Tensor | None) -> Preshuffled:
        m, k = x.shape
        kernel, tile, constants = versions[m * k > _FEW_ELEMENTS]
        tokens = empty_tokens(x, m, problem.k, form)
        words, scales = tokens.words.view(torch.uint8), tokens.scales
        tensors = (x, scales if static_scale is None else static_scale, words, scales)
        programs = -(-m // tile.rows) * -(-k // max(tile.step, longest))
        kernel[programs, 1, 1](*tensors, x.stride(0), m, k, *constants)
        return tokens

    return launch


def load_slot_quantizer(
    problem: Problem, form: Fp8Tokens, tokens: int, top_k: int
) -> Callable[[Tensor, Sorted], Preshuffled]:
    """Put `quantize_slots` on the current device, for spans of at most `tokens`."""
    tile, early = _tiles(form, problem.k)[1], problem.target.sm >= 90
    constants = tokens, top_k, *_constants(problem, form, tile)
    types = (POINTERS[problem.dtype], "*i32", "*i32", "*u8", "*fp32", "i64", "i32")
    signature = types, (16, 4, 4, 16, 16, ALIGNMENT, ALIGNMENT), constants
    kernel = on_device(build(quantize_slots, problem, *signature, tile.warps, 1, False, early))

    def launch(x: Tensor, slots: Sorted) -> Preshuffled:
        m, k = len(slots.spans) * tokens, x.shape[1]
        out = empty_tokens(x, m, problem.k, form)
        tensors = x, slots.order, slots.spans, out.words.view(torch.uint8), out.scales
        programs = m // tile.rows * -(-k // max(tile.step, form.group))
        kernel[programs, 1, 1](*tensors, x.stride(0), k, *constants)
        return out

    return launch
