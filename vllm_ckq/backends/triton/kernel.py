"""y = x * W^T + bias in Triton, with no instruction of any one vendor.

A program computes FEATURES x TOKENS outputs, one chunk of 64 columns at a time. It computes the
transpose, W * x^T, so that the weights are the register operand:

    words [tile, pair 8, quad 4, fragment 4] --unpack--> W [tile, row of the pair, pair; 64 k]

That row order is the matrix unit's own, so on NVIDIA unpacking moves nothing between lanes. The
epilogue restores the natural order.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)
"""Token tiles that run together, so that they stay in the cache while the weights stream past."""


@triton.jit
def _register(words: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """Return two neighbouring codes as the fp16 values 1024 + code."""
    pair = ((words >> 4 * index) & 0x000F000F) | 0x64006400
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _unpack(words: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    low_k = tl.join(_register(words, 0), _register(words, 1))
    high_k = tl.join(_register(words, 2), _register(words, 3))
    # tile, pair, quad, fragment, column, row of the pair, half
    codes = tl.join(low_k, high_k).reshape(FEATURES // 16, 8, 4, 4, 2, 2, 2)
    return codes.permute(0, 5, 1, 3, 6, 2, 4).reshape(FEATURES, 64)


@triton.jit
def _per_column(per_group: tl.tensor) -> tl.tensor:
    rows: tl.constexpr = per_group.shape[0]
    groups: tl.constexpr = per_group.shape[1]
    return per_group[:, :, None].broadcast_to(rows, groups, 64 // groups).reshape(rows, 64)


@triton.jit
def _centered(
    words: tl.tensor,
    zeros: tl.tensor,
    group_at: tl.tensor,
    ZEROS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """Load a chunk, and return code - zero point in fp16."""
    codes = _unpack(tl.load(words), FEATURES)
    return codes - (_per_column(tl.load(zeros + group_at).to(tl.float16) + 1024) if ZEROS else 1032)


@triton.jit
def _features(first: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return the feature that stands in each row of the matrix unit's order."""
    return first + row // 16 * 16 + row % 8 * 2 + row % 16 // 8


@triton.jit
def _dequantize(centered: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round each product once. bf16 multiplies are avoided: RDNA3 truncates them."""
    if dtype == tl.float16 and scales.dtype == tl.float16:
        weights = centered * _per_column(scales)
    else:
        weights = (centered.to(tl.float32) * _per_column(scales.to(tl.float32))).to(dtype)
    return weights


@triton.jit
def gemm(
    x: tl.tensor,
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
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    MATRIX_UNIT: tl.constexpr,
    WAIT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Compute one tile of y."""
    band_size = BAND * tl.cdiv(n, FEATURES)
    band, inside = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    width = tl.minimum(BAND, tl.cdiv(m, TOKENS) - band * BAND)
    first_token = (band * BAND + inside % width) * TOKENS
    first_feature = inside // width * FEATURES

    chunks = tl.cdiv(k, 64)
    groups = (chunks * 64 - 1) // GROUP + 1
    # Tiles past the edge read the last panel or token again; their results are dropped.
    last_panel = (n - 1) // 64
    tile = tl.arange(0, FEATURES // 16)
    panel = tl.minimum(first_feature // 64 + tile // 4, last_panel).to(tl.int64)
    words += ((panel * chunks * 4 + tile % 4) * 128)[:, None] + tl.arange(0, 128)[None, :]
    row = tl.arange(0, FEATURES)
    feature = _features(first_feature, row)
    first_scale = tl.minimum(feature // 64, last_panel) * groups * 64 + feature % 64
    scale_at = first_scale[:, None] + 64 * tl.arange(0, (GROUP + 63) // GROUP)[None, :]
    token, column = first_token + tl.arange(0, TOKENS), tl.arange(0, 64)
    x += tl.minimum(token, m - 1).to(tl.int64)[None, :] * x_stride + column[:, None]

    sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    for chunk in range(chunks):
        group_at = scale_at + chunk * 64 // GROUP * 64
        centered = _centered(words + chunk * 512, zeros, group_at, ZEROS, FEATURES)
        weights = _dequantize(centered, tl.load(scales + group_at), y.dtype.element_ty)
        tokens = tl.load(x + chunk * 64, column[:, None] < k - chunk * 64, 0)
        if MATRIX_UNIT:
            sums = tl.dot(weights, tokens, sums)
        else:
            sums = tl.dot(weights.to(tl.float32), tokens.to(tl.float32), sums, "ieee")
        if WAIT:  # Any use of the sums makes Triton wait for an asynchronous product.
            sums = tl.where(k > 0, sums, 0)

    sums += tl.load(bias + feature, (feature < n) & (has_bias != 0), 0).to(tl.float32)[:, None]
    out = sums.to(y.dtype.element_ty).reshape(FEATURES // 16, 2, 8, TOKENS)
    out = out.permute(3, 0, 2, 1).reshape(TOKENS, FEATURES)
    feature = first_feature + row
    y += token.to(tl.int64)[:, None] * n + feature[None, :]
    tl.store(y, out, (token < m)[:, None] & (feature < n)[None, :])


@triton.jit
def expand(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    dense: tl.tensor,
    chunks: tl.tensor,
    stride: tl.tensor,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
) -> None:
    """Write one chunk of one panel into a dense matrix, which is padded as the layout is."""
    chunk, panel = tl.program_id(0), tl.program_id(1).to(tl.int64)
    words += (panel * chunks + chunk) * 512 + tl.arange(0, 512).reshape(4, 128)
    feature = _features(0, tl.arange(0, 64))[:, None]
    group = panel * ((chunks * 64 - 1) // GROUP + 1) + chunk * 64 // GROUP
    group_at = 64 * (group + tl.arange(0, (GROUP + 63) // GROUP)[None, :]) + feature
    centered = _centered(words, zeros, group_at, ZEROS, 64)
    weights = _dequantize(centered, tl.load(scales + group_at), dense.dtype.element_ty)
    tl.store(
        dense + (panel * 64 + feature) * stride + chunk * 64 + tl.arange(0, 64)[None, :], weights
    )
