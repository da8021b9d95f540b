"""One of an MoE block's two products, around the main loop of `kernel.py`.

It has the arguments and the four forms of `kernels/experts.hip`, except that an unsorted down
product takes a token's slots one after another.
"""

import triton
import triton.language as tl

from vllm_ckq.backends.triton.kernel import by_token, tile_sums
from vllm_ckq.backends.triton.places import panel_scales
from vllm_ckq.backends.triton.routing import expert_of


@triton.jit
def _glu(gate: tl.tensor, up: tl.tensor, GLU: tl.constexpr) -> tl.tensor:
    if GLU.limit < float("inf"):  # Comparisons, unlike minimum and maximum, let a NaN through.
        gate = tl.where(gate > GLU.limit, GLU.limit, gate)
        up = tl.where(up > GLU.limit, GLU.limit, tl.where(up < -GLU.limit, -GLU.limit, up))
    if GLU.function == "silu":
        share = tl.sigmoid(GLU.alpha * gate)
    elif GLU.function == "gelu":
        share = 0.5 + 0.5 * tl.erf(0.70710678 * gate)
    else:
        share = tl.sigmoid(1.59576912 * (gate + 0.044715 * gate * gate * gate))
    return gate * share * (up + GLU.beta)


@triton.jit
def _expert_sums(
    x: tl.tensor,
    x_stride: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    expert: tl.tensor,
    first_feature: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    slots: tl.tensor,
    GATHER: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Return fp32 [tokens, features] of one expert."""
    panel, chunks = expert.to(tl.int64) * tl.cdiv(n, 64), tl.cdiv(k, 64)
    cells = panel * ((chunks * 64 - 1) // S.group + 1) * panel_scales(S.scale_rows)
    words += panel * chunks * (512 if S.element == "int4" else 1024)
    sums = tile_sums(
        x,
        x,
        x_stride,
        words,
        scales + cells,
        zeros + cells,
        0,
        first_feature,
        m,
        n,
        k,
        S,
        slots,
        GATHER,
    )
    return by_token(sums, S)


@triton.jit
def _bias(
    bias: tl.tensor, has_bias: tl.tensor, expert: tl.tensor, feature: tl.tensor, n: tl.tensor
) -> tl.tensor:
    at = bias + expert.to(tl.int64) * tl.cdiv(n, 64) * 64 + feature
    return tl.load(at, (feature < n) & (has_bias != 0), 0).to(tl.float32)


@triton.jit
def experts(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    x_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    map_size: tl.tensor,
    count: tl.tensor,
    has_bias: tl.tensor,
    UP: tl.constexpr,
    SORTED: tl.constexpr,
    TOP_K: tl.constexpr,
    WEIGHT_ON_INPUT: tl.constexpr,
    GLU: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Compute one tile."""
    tile = (tl.program_id(0) // tl.cdiv(n, S.features)).to(tl.int64)
    first_feature = tl.program_id(0) % tl.cdiv(n, S.features) * S.features
    token, feature = (
        tl.arange(0, S.tokens)[:, None],
        first_feature + tl.arange(0, S.features)[None, :],
    )
    if not UP and not SORTED:
        total = tl.zeros((S.tokens, S.features), tl.float32)
        for i in range(TOP_K):
            slot = tile * TOP_K + i
            expert = expert_of(ids, slot, expert_map, map_size, count)
            if expert >= 0:
                h = x + slot * x_stride
                sums = _expert_sums(
                    h, x_stride, words, scales, zeros, expert, first_feature, 1, n, k, order, 0, S
                )
                sums += _bias(bias, has_bias, expert, feature, n)
                total += sums if WEIGHT_ON_INPUT else sums * tl.load(weights + slot)
        tl.store(
            y + (tile + token) * n + feature,
            total.to(y.dtype.element_ty),
            (token == 0) & (feature < n),
        )
    else:
        if SORTED:
            span = spans + 3 * tile
            expert, first, m = tl.load(span), tl.load(span + 1).to(tl.int64), tl.load(span + 2)
        else:
            expert, first, m = expert_of(ids, tile, expert_map, map_size, count), tile, 1
        if expert >= 0:
            GATHER: tl.constexpr = TOP_K if UP and SORTED else 0
            rows = x if GATHER else x + (tile // TOP_K if UP else first) * x_stride
            sums = _expert_sums(
                rows,
                x_stride,
                words,
                scales,
                zeros,
                expert,
                first_feature,
                m,
                n,
                k,
                order + first,
                GATHER,
                S,
            )
            place = first + tl.minimum(token, m - 1)
            if UP and WEIGHT_ON_INPUT:
                sums *= tl.load(weights + (tl.load(order + place) if SORTED else place))
            sums += _bias(bias, has_bias, expert, feature, n)
            if UP:
                gate, up = tl.split(sums.reshape(S.tokens, S.features // 2, 2))
                inner = first_feature // 2 + tl.arange(0, S.features // 2)[None, :]
                out = _glu(gate, up, GLU).to(y.dtype.element_ty)
                tl.store(y + place * (n // 2) + inner, out, (token < m) & (inner < n // 2))
            else:
                out = sums.to(y.dtype.element_ty)
                tl.store(y + place * n + feature, out, (token < m) & (feature < n))
