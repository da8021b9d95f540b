"""y = x * W^T + bias in Triton, with no instruction of any one vendor.

A program computes one tile of features x tokens, in steps along K. It computes the transpose,
W * x^T, so that the weights are the register operand:

    words --load_weights--> [features, depth] --dot--> sums [features, tokens] --> y
    x     --load_tokens---> [depth, tokens]   --/

An fp8 x lies in the same order as an fp8 weight, so those two are multiplied as they are stored.
A 4-bit weight is first turned into fp8. Each product's sums, over at most 128 k, are then scaled
and added in fp32.
`spec.py` describes the compile-time argument S.
"""

import triton
import triton.language as tl

from vllm_ckq.backends.triton.elements import unscaled
from vllm_ckq.backends.triton.fp8_operands import load_as_fp8, load_stored, sum_scales
from vllm_ckq.backends.triton.operands import inside_k, load_tokens, load_weights, token_places
from vllm_ckq.backends.triton.places import row_features

BAND = tl.constexpr(8)
"""Token tiles that run together, so that they stay in the cache while the weights stream past."""


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return left * right + sums, for 16-bit or fp8 operands."""
    if not S.matrix_unit:
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, "ieee")
    elif S.two_terms:  # Their sum is x exactly.
        high = unscaled(right, tl.bfloat16)
        low = unscaled(right.to(tl.float32) - high.to(tl.float32), tl.bfloat16)
        sums = tl.dot(left, high, tl.dot(left, low, sums))
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def tile_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_token: tl.tensor,
    first_feature: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    S: tl.constexpr,
    slots: tl.tensor = None,
    GATHER: tl.constexpr = 0,
) -> tl.tensor:
    """The main loop. It returns fp32 [features, tokens], with rows as `row_features` has them.

    With GATHER, the tokens are the rows of x that `slots` belong to, GATHER slots to a row. Tokens
    past M repeat the last.
    """
    OPERAND: tl.constexpr = tl.bfloat16 if S.mx else x.dtype.element_ty
    token, x_column = token_places(S)
    token = tl.minimum(first_token + token, m - 1)
    if GATHER:
        token = tl.load(slots + token) // GATHER
    x_rows = x + token.to(tl.int64) * x_stride
    if S.splits == 1:
        sums, own_column = tl.zeros((S.features, S.tokens), tl.float32), 0
    else:
        sums = tl.zeros((S.splits, S.features, S.tokens), tl.float32)
        own_column = S.depth * tl.arange(0, S.splits)[:, None, None]

    for step in range(tl.cdiv(k, S.splits * S.depth)):
        if S.x_element == "":
            weights = load_weights(words, scales, zeros, first_feature, n, step, k, OPERAND, S)
            tokens = load_tokens(x_rows, x_column, step, k, S)
        else:
            if S.element == "int4":
                weights = load_as_fp8(words, scales, zeros, first_feature, n, step, k, S)
            else:
                weights = load_stored(
                    words, first_feature, n, step, k, S.features, S.element, True, S
                )
            tokens = load_stored(x, first_token, m, step, k, S.tokens, S.x_element, False, S)
        if S.scales_sums:
            column = inside_k(step * S.splits * S.depth + own_column, k, S)
            scale = sum_scales(scales, x_scales, first_feature, first_token, n, m, column, k, S)
            if S.x_element == "":
                sums += dot(weights, tokens, tl.zeros_like(sums), S) * scale
            elif S.element == "int4":  # Each row has a scale, and a lane's sums share a row.
                sums += dot(weights, tokens.T, tl.zeros_like(sums), S) * scale
            else:  # This way round, a lane's sums share a token, and so often a scale.
                sums += dot(tokens, weights.T, tl.zeros_like(sums.T), S).T * scale
        else:
            sums = dot(weights, tokens, sums, S)
            if S.waits:  # Any use of the sums makes Triton wait for an asynchronous product.
                sums = tl.where(k > 0, sums, 0)

    if S.splits > 1:
        sums = tl.sum(sums, 0)
    if S.fnuz and S.x_element != "":  # Doubling the scales instead could overflow them.
        sums *= 4
    if S.element == "int4" and not S.mx and S.x_element != "":  # See `int4_as_fp8`.
        sums *= 512
    return sums


@triton.jit
def by_token(sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Turn what `tile_sums` returns into [tokens, features], in the natural order."""
    if S.order == "int4":
        out = sums.reshape(S.features // 16, 2, 8, S.tokens).permute(3, 0, 2, 1)
        out = out.reshape(S.tokens, S.features)
    else:
        out = sums.permute(1, 0)
    return out


@triton.jit
def tile_origin(
    block: tl.tensor, m: tl.tensor, n: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's first token and first feature."""
    band_size = BAND * tl.cdiv(n, S.features)
    band, inside = block // band_size, block % band_size
    width = tl.minimum(BAND, tl.cdiv(m, S.tokens) - band * BAND)
    return (band * BAND + inside % width) * S.tokens, inside // width * S.features


@triton.jit
def _multiply_block(
    block: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    has_bias: tl.tensor,
    S: tl.constexpr,
) -> None:
    first_token, first_feature = tile_origin(block, m, n, S)
    sums = tile_sums(
        x, x_scales, x_stride, words, scales, zeros, first_token, first_feature, m, n, k, S
    )

    row = tl.arange(0, S.features)
    feature = row_features(first_feature, row, S)
    sums += tl.load(bias + feature, (feature < n) & (has_bias != 0), 0).to(tl.float32)[:, None]
    out = by_token(sums.to(y.dtype.element_ty), S)
    token, feature = first_token + tl.arange(0, S.tokens), first_feature + row
    y += token.to(tl.int64)[:, None] * n + feature[None, :]
    tl.store(y, out, (token < m)[:, None] & (feature < n)[None, :])


@triton.jit
def gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    has_bias: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Compute one tile of y."""
    _multiply_block(
        tl.program_id(0), x, x_scales, words, scales, zeros, bias, y, x_stride, m, n, k, has_bias, S
    )


@triton.jit
def _tensor(table: tl.tensor, entry: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    offset = tl.multiple_of(tl.load(entry), 16)
    return (table.to(tl.pointer_type(tl.int8)) + offset).to(tl.pointer_type(dtype))


@triton.jit
def grouped(
    table: tl.tensor, count: tl.tensor, ACT: tl.constexpr, SCALE: tl.constexpr, S: tl.constexpr
) -> None:
    """Compute one tile of one of a list of products. backends/grouped.py describes the table."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        above = tl.load(table + 12 * middle + 11) <= tl.program_id(0)
        low, high = tl.where(above, middle, low), tl.where(above, high, middle)
    entry = table + 12 * low
    k = tl.load(entry + 10).to(tl.int32)
    _multiply_block(
        tl.program_id(0) - tl.load(entry + 11).to(tl.int32),
        _tensor(table, entry, ACT if S.x_element == "" else tl.int32),
        _tensor(table, entry + 1, tl.float32),
        _tensor(table, entry + 2, tl.int32),
        _tensor(table, entry + 3, SCALE),
        _tensor(table, entry + 4, tl.uint8),
        _tensor(table, entry + 5, ACT),
        _tensor(table, entry + 6, ACT),
        tl.load(entry + 7) // 8 * 8,  # Such arithmetic shows the compiler that rows are aligned.
        tl.load(entry + 8).to(tl.int32),
        tl.load(entry + 9).to(tl.int32) // 8 * 8,
        tl.cdiv(k, 8) * 8,
        tl.load(entry + 5) != 0,
        S,
    )
