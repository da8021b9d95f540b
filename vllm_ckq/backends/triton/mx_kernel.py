"""C = A * B^T + bias for MX operands as checkpoints store them: K runs along the rows of both.

A program computes one tile over one part of K. It computes the transpose, B * A^T, so that a lane
needs few of B's scales:

    A [M, K]    | group 0 | group 1 | group 2 | ...      a group is 32 codes under one scale
    B [N, K]    | group 0 | group 1 | group 2 | ...

A scaled matrix unit takes codes and scales as they are. Elsewhere, codes are widened exactly, and
each group's fp32 sums meet its scales, so no scale is out of an operand's range. With `ways`, each
wave takes its own group of a step. Triton loads the next steps meanwhile.

That costs about as much ALU time as the products do. So for many rows, `expand` first writes the
operands' values in bf16, and the main loop only multiplies.

Where K has several parts, each writes fp32 sums, and `sum_parts` adds them in order. Rows start on
16 bytes, and operands' strides count in those. `mx_gemm.py` describes the compile-time argument S.
"""

import triton
import triton.language as tl

from vllm_ckq.backends.triton.elements import (
    bytes_of,
    from_e8m0,
    unscaled,
    widen_fp8,
    widen_plain_fp4,
)
from vllm_ckq.backends.triton.kernel import dot, tile_origin


@triton.jit
def _load(
    values: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    ELEMENT: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Load GROUPS groups from each row, in UNITs. Past K, they are zeros."""
    PIECE: tl.constexpr = 128 // UNIT.primitive_bitwidth
    WIDTH: tl.constexpr = PIECE * (4 if ELEMENT == "" else 1 if ELEMENT == "e2m1" else 2)
    place = group * WIDTH + tl.arange(0, GROUPS * WIDTH)[None, :]
    return tl.load(
        values.to(tl.pointer_type(UNIT)) + rows * PIECE + place, place < groups * WIDTH, 0
    )


@triton.jit
def _widened(
    values: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    ELEMENT: tl.constexpr,
    dtype: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Return one group of each row in `dtype`, without its scale."""
    if ELEMENT == "":
        wide = _load(values, rows, group, groups, 1, ELEMENT, dtype)
    else:
        words = _load(values, rows, group, groups, 1, ELEMENT, tl.int32)
        if ELEMENT == "e2m1":
            wide = widen_plain_fp4(words, S)
        else:
            wide = widen_fp8(bytes_of(words), ELEMENT, False, S)
        if S.ways == 1:
            wide = unscaled(wide.reshape(words.shape[0], 32), dtype)
        else:
            wide = unscaled(wide.reshape(S.ways, words.shape[1], 32), dtype)
    return wide


@triton.jit
def expand(
    values: tl.tensor,
    scales: tl.tensor,
    dense: tl.tensor,
    stride: tl.tensor,
    dense_stride: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    ELEMENT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Write GROUPS groups of ROWS rows in bf16. A power of two leaves nothing to round.

    With `two_terms`, K doubles: an fp16 A becomes [high | low], whose sum is A, and B [B | B].
    """
    spans, cell = tl.cdiv(groups, GROUPS), tl.arange(0, ROWS * GROUPS)[:, None]
    row = tl.program_id(0) // spans * ROWS + cell // GROUPS
    group = tl.program_id(0) % spans * GROUPS + cell % GROUPS
    inside = (row < rows) & (group < groups)
    row = tl.minimum(row, rows - 1).to(tl.int64)
    wide = _widened(values, row * stride, group, groups, ELEMENT, tl.float16, S).to(tl.float32)
    if ELEMENT != "":
        scale = tl.load(scales + row * groups + group, inside, 0)
        if S.two_terms:  # Above this, whatever an fp16 A adds is zero or infinite in C.
            scale = tl.where(scale == 255, scale, tl.minimum(scale, 127 + 64))
        wide *= from_e8m0(scale, False)
    term = unscaled(wide, tl.bfloat16)
    dense += row * dense_stride * 8 + group * 32 + tl.arange(0, 32)[None, :]
    tl.store(dense, term, inside)
    if S.two_terms:
        if ELEMENT == "":
            high = term.to(tl.float32)
            term = unscaled(tl.where(wide == high, 0, wide - high), tl.bfloat16)  # also if infinite
        tl.store(dense + groups * 32, term, inside)


@triton.jit
def mx_gemm(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    parts: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    c_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    has_bias: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Compute one part of one tile. Rows of C, of its parts and the bias are padded to 8 values."""
    first_token, first_feature = tile_origin(tl.program_id(0), m, n, S)
    token = first_token + tl.arange(0, S.tokens)
    feature = first_feature + tl.arange(0, S.features)
    # Rows past the edge repeat the last; their results are dropped.
    a_row, b_row = tl.minimum(token, m - 1).to(tl.int64), tl.minimum(feature, n - 1).to(tl.int64)
    a_rows, b_rows = a_row[:, None] * a_stride, b_row[:, None] * b_stride
    a_scales, b_scales = a_scales + a_row * groups, b_scales + b_row * groups
    steps, part = tl.cdiv(groups, S.groups), tl.program_id(1)
    OPERAND: tl.constexpr = c.dtype.element_ty if S.a_element == "" else tl.float16
    if S.ways == 1:
        sums, own = tl.zeros((S.features, S.tokens), tl.float32), 0
    else:
        sums = tl.zeros((S.ways, S.features, S.tokens), tl.float32)
        own = tl.arange(0, S.ways)[:, None, None]

    share = tl.cdiv(steps, splits)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        group = step * S.groups + own
        if S.scaled_unit:
            scale_at = tl.minimum(group + tl.arange(0, S.groups), groups - 1)[None, :]
            sums = tl.dot_scaled(
                _load(b, b_rows, group, groups, S.groups, S.b_element, tl.uint8),
                tl.load(b_scales[:, None] + scale_at),
                S.b_element,
                _load(a, a_rows, group, groups, S.groups, S.a_element, tl.uint8).T,
                tl.load(a_scales[:, None] + scale_at),
                S.a_element,
                sums,
            )
        elif S.b_element == "":
            right = _load(a, a_rows, group, groups, S.groups, "", tl.bfloat16)
            left = _load(b, b_rows, group, groups, S.groups, "", tl.bfloat16)
            sums = dot(left, right.T, sums, S)
        else:
            right = _widened(a, a_rows, group, groups, S.a_element, OPERAND, S)
            left = _widened(b, b_rows, group, groups, S.b_element, OPERAND, S)
            scale_at = tl.minimum(group, groups - 1)
            scale = from_e8m0(tl.load(b_scales[:, None] + scale_at), False)
            if S.a_element != "":
                scale *= from_e8m0(tl.load(a_scales[None, :] + scale_at), False)
            sums += dot(left, tl.trans(right), tl.zeros_like(sums), S) * scale
    if S.ways > 1:
        sums = tl.sum(sums, 0)

    width = tl.cdiv(n, 8) * 8
    row, column = token.to(tl.int64)[None, :], feature[:, None]
    inside = (row < m) & (column < width)
    if splits > 1:
        tl.store(parts + (part.to(tl.int64) * m + row) * width + column, sums, inside)
    else:
        biases = tl.load(bias + feature, (feature < width) & (has_bias != 0), 0)
        sums += biases.to(tl.float32)[:, None]
        tl.store(c + row * c_stride + column, sums.to(c.dtype.element_ty), inside)


@triton.jit
def sum_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    c_stride: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    has_bias: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Write STEP values of one row of C, whose parts lie `size` apart."""
    feature = tl.program_id(1) * STEP + tl.arange(0, STEP)
    row, inside = tl.program_id(0).to(tl.int64), feature < width
    sums = tl.zeros((STEP,), tl.float32)
    for part in range(splits):
        sums += tl.load(parts + part * size + row * width + feature, inside, 0)
    sums += tl.load(bias + feature, inside & (has_bias != 0), 0).to(tl.float32)
    tl.store(c + row * c_stride + feature, sums.to(c.dtype.element_ty), inside)
