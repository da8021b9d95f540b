"""Reads one step of both operands where x is fp8. K stays in the "fp8" order on both sides.

Scales are left out, and `sum_scales` returns them for the product's sums.
"""

import triton
import triton.language as tl

from vllm_ckq.backends.triton.elements import (
    bytes_of,
    fp4_as_fp8,
    fp8_type,
    from_e8m0,
    int4_as_fp8,
    widen_fp8,
)
from vllm_ckq.backends.triton.places import load_fp8, load_int4, row_features, scale_index


@triton.jit
def load_stored(
    words: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    ELEMENT: tl.constexpr,
    FINITE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Return a step of an fp8 matrix with K in its stored order, in fp16 without an fp8 unit."""
    row, chunk = first + tl.arange(0, ROWS)[:, None], step * (S.depth // 64)
    if S.fp8_unit:
        place = tl.arange(0, S.depth)[None, :]
        values = load_fp8(words, row, rows, chunk, place, k, fp8_type(ELEMENT, S.fnuz))
    else:  # Loaded as bytes, they would be widened again by every wave that needs them.
        place = tl.arange(0, S.depth // 4)[None, :]
        codes = bytes_of(load_fp8(words, row, rows, chunk, place, k, tl.int32))
        values = widen_fp8(codes, ELEMENT, FINITE, S).reshape(ROWS, S.depth)
    return values


@triton.jit
def _top_exponent(scales: tl.tensor) -> tl.tensor:
    """Return the larger of a chunk's two MX scales."""
    return tl.maximum(tl.load(scales), tl.load(scales + 64)).to(tl.int32)


@triton.jit
def _as_fp8(
    packed: tl.tensor,
    index: tl.constexpr,
    scales: tl.tensor,
    zeros: tl.tensor,
    group: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return four codes of each word in fp8. It lies in MX group `group` of its chunk."""
    packed = packed.to(tl.uint32, bitcast=True)
    if S.mx:
        below = _top_exponent(scales) - tl.load(scales + 64 * group)
        four = fp4_as_fp8(packed, index, below, S)
    else:
        four = int4_as_fp8(packed, index, tl.load(zeros).to(tl.uint32) if S.zeros else 8)
    return four


@triton.jit
def load_as_fp8(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return a step of 4-bit weights in fp8, with K in the "fp8" order. See `sum_scales`."""
    CHUNKS: tl.constexpr = S.depth // 64
    # [row, chunk, piece, word]. In the "int4" order, a word also holds the next row.
    ROWS: tl.constexpr = 2 if S.order == "int4" else 1
    row = first + ROWS * tl.arange(0, S.features // ROWS)[:, None, None, None]
    chunk = tl.arange(0, CHUNKS)[None, :, None, None]
    piece, word = tl.arange(0, 2 * ROWS)[None, None, :, None], tl.arange(0, 4)[None, None, None, :]
    if S.order == "int4":
        inside, group = row % 16 * 8 + piece * 4 + word, word // 2
    else:
        inside, group = piece * 64 + row % 16 * 4 + word, piece
    packed = load_int4(words, row, n, step * CHUNKS + chunk, inside, k)
    at = scale_index(row, n, step * S.depth, k, S.group, 1)
    even = _as_fp8(packed, 0, scales + at, zeros + at, group, S)
    odd = _as_fp8(packed, 1, scales + at + ROWS - 1, zeros + at + ROWS - 1, group, S)
    codes = bytes_of(tl.join(even, odd))
    if S.order == "int4":  # tile, pair, chunk with quad and fragment, member, side, half
        codes = codes.reshape(S.features // 16, 8, CHUNKS * 16, 2, 2, 2).permute(0, 3, 1, 2, 5, 4)
    else:  # row, chunk, 8 columns, the quad by 1, side, the quad by 2
        codes = codes.reshape(S.features, CHUNKS, 8, 2, 2, 2).permute(0, 1, 5, 3, 2, 4)
    element: tl.constexpr = fp8_type("e5m2" if S.mx else "e4m3", S.fnuz)
    return codes.reshape(S.features, S.depth).to(element, bitcast=True)


@triton.jit
def sum_scales(
    scales: tl.tensor,
    x_scales: tl.tensor,
    first_feature: tl.tensor,
    first_token: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return the factor of each sum in the product that begins at `column`."""
    # Rows that share a scale also share its product with each token's.
    SHARED: tl.constexpr = 1 if S.x_element == "" else min(S.scale_rows, S.features)
    row = row_features(first_feature, SHARED * tl.arange(0, S.features // SHARED)[:, None], S)
    scales += scale_index(row, n, column, k, S.group, S.scale_rows)
    if S.mx:  # `fp4_as_fp8` has folded the rest into the values.
        scale = from_e8m0(_top_exponent(scales)) * 2.0**-13
    else:
        scale = tl.load(scales).to(tl.float32)
    if S.x_element != "":
        token = first_token + tl.arange(0, S.tokens)[None, :]
        scale *= tl.load(x_scales + scale_index(token, m, column, k, S.x_group, 1))
        scale = scale[:, None, :].broadcast_to(S.features // SHARED, SHARED, S.tokens)
        scale = scale.reshape(S.features, S.tokens)
    return scale
