"""Reads one step of both operands where x has 16 bits, and dequantizes the weights.

A tile is read by rows, as [features, one chunk], and the compiler moves it to the matrix unit. Or,
where waves split K, it is read as one run of 16 bytes for each lane:

    run = [tile, split, quarter 4, row 16]        a wave's 64 lanes are the last two

Lane 16 * quarter + row of a 16 x 16 MFMA holds a quarter of that row's columns, and which quarter
does not matter as long as x agrees. So each lane multiplies just what it loaded.
"""

import triton
import triton.language as tl

from vllm_ckq.backends.triton.elements import (
    bytes_of,
    centered_int4,
    scaled,
    scaled_mx,
    unscaled,
    widen_fp4,
    widen_fp8,
    widen_int4,
)
from vllm_ckq.backends.triton.places import (
    load_fp8,
    load_int4,
    panel_scales,
    row_features,
    scale_index,
)


@triton.jit
def _load_groups(first: tl.tensor, GROUPS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Return [rows, GROUPS]. Triton would pass one load of that size through shared memory."""
    if GROUPS == 1:
        values = tl.load(first)
    else:
        even = _load_groups(first, GROUPS // 2, 2 * STRIDE)
        odd = _load_groups(first + STRIDE, GROUPS // 2, 2 * STRIDE)
        values = tl.join(even, odd).reshape(first.shape[0], GROUPS)
    return values


@triton.jit
def _widen_nibbles(words: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return widen_int4(words) if S.fp4 == "" else widen_fp4(words, S)


@triton.jit
def _stored_codes(
    words: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    chunk: tl.tensor,
    word: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return the widened codes of some words in each row, for an order whose words hold one row."""
    if S.element == "int4":
        packed = load_int4(words, row, n, chunk, word // 4 * 64 + row % 16 * 4 + word % 4, k)
        codes = _widen_nibbles(packed, S).permute(0, 1, 4, 3, 2)
    else:
        packed = load_fp8(words, row, n, chunk, word, k, tl.int32)
        codes = widen_fp8(bytes_of(packed), S.element, True, S)
    return codes.reshape(row.shape[0], codes.numel // row.shape[0])


@triton.jit
def _by_rows(
    words: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    chunk: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return the widened codes of [features, one chunk], with K in its natural order."""
    if S.order == "int4":
        tile = first + 16 * tl.arange(0, S.features // 16)[:, None]
        packed = load_int4(words, tile, n, chunk, tl.arange(0, 128)[None, :], k)
        # tile, pair, quad, fragment, side, member, half
        codes = _widen_nibbles(packed, S).reshape(S.features // 16, 8, 4, 4, 2, 2, 2)
        codes = codes.permute(0, 5, 1, 3, 6, 2, 4)
    else:
        row = first + tl.arange(0, S.features)[:, None]
        word = tl.arange(0, 8 if S.element == "int4" else 16)[None, :]
        codes = _stored_codes(words, row, n, chunk, word, k, S)
        if S.order == "fp8":
            codes = codes.reshape(S.features, 4, 8, 2).permute(0, 2, 1, 3)
    return codes.reshape(S.features, 64)


@triton.jit
def _locate(run: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a run's row in the tile, and which of the step's quarters it is."""
    return run // (64 * S.splits) * 16 + run % 16, run // 16 % (4 * S.splits)


@triton.jit
def _from_runs(runs: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Return [split, row, depth] as MFMA deals it out: 8 columns to each quarter in turn."""
    runs = runs.reshape(ROWS // 16, S.splits, 4, 16, S.depth // 32, 8)
    return runs.permute(1, 0, 3, 4, 2, 5).reshape(S.splits, ROWS, S.depth)


@triton.jit
def inside_k(column: tl.tensor, k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Move a split's columns back into the last chunk, if they lie past it. There x is zero."""
    if S.ragged and S.splits > 1:
        column = tl.minimum(column // 64, (k - 1) // 64) * 64 + column % 64
    return column


@triton.jit
def load_weights(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Return a step's weights in `dtype`, without their scales if those multiply the sums."""
    # The columns that a row of `codes` spreads over, evenly and in order.
    SPAN: tl.constexpr = 32 if S.splits > 1 and S.element == "int4" else 64
    if S.splits == 1:
        row, column = row_features(first, tl.arange(0, S.features), S)[:, None], step * 64
        codes = _by_rows(words, first, n, step, k, S)
    else:
        row, quarter = _locate(tl.arange(0, S.features * S.splits * 4)[:, None], S)
        row += first
        column = inside_k(step * S.splits * S.depth + quarter * S.depth // 4 // SPAN * SPAN, k, S)
        word = quarter % (256 // S.depth) * 4 + tl.arange(0, 4)[None, :]
        codes = _stored_codes(words, row, n, column // 64, word, k, S)

    GROUPS: tl.constexpr = (SPAN + S.group - 1) // S.group
    at = scale_index(row, n, column, k, S.group, S.scale_rows)
    if S.element == "int4" and not S.mx:
        codes = centered_int4(codes, _load_groups(zeros + at, GROUPS, 64), S)
    if S.scales_sums:
        weights = unscaled(codes, dtype)
    elif S.mx:
        weights = scaled_mx(codes, _load_groups(scales + at, GROUPS, 64), dtype, S)
    else:
        CELLS: tl.constexpr = panel_scales(S.scale_rows)
        weights = scaled(codes, _load_groups(scales + at, GROUPS, CELLS), dtype, S)
    if S.splits > 1:
        weights = _from_runs(weights, S.features, S)
    return weights


@triton.jit
def token_places(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the token in the tile, and the column in the step, of each element that is loaded."""
    if S.splits == 1:
        token, column = tl.arange(0, S.tokens)[None, :], tl.arange(0, 64)[:, None]
    else:  # A run's columns lie together in int4, and in pairs that are 8 apart in fp8.
        WIDTH: tl.constexpr = 8 if S.element == "int4" else 2
        RUNS: tl.constexpr = S.tokens * S.splits * 4
        index = tl.arange(0, S.depth // 4 // WIDTH * RUNS)[:, None]
        token, quarter = _locate(index % RUNS, S)
        column = quarter * 32 if S.element == "int4" else quarter // 4 * 64 + quarter % 4 * 2
        column += index // RUNS * 8 + tl.arange(0, WIDTH)[None, :]
    return token, column


@triton.jit
def load_tokens(
    rows: tl.tensor, column: tl.tensor, step: tl.tensor, k: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Return a step of a 16-bit x, transposed, from the rows and columns of `token_places`."""
    start = step * S.splits * S.depth
    at = rows + column + start
    tokens = tl.load(at, column < k - start, 0) if S.ragged else tl.load(at)
    if S.splits > 1:
        RUNS: tl.constexpr = S.tokens * S.splits * 4
        runs = tokens.reshape(tokens.shape[0] // RUNS, RUNS, tokens.shape[1]).permute(1, 0, 2)
        tokens = _from_runs(runs, S.tokens, S).permute(0, 2, 1)
    return tokens
