"""A residual add and an RMS norm, which can quantize or reorder their result for a product.

A program takes one token. On Hopper, the product fetches its weights meanwhile.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Fp8Tokens, Problem
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.overlap import start_next_then_wait
from vllm_ckq.backends.triton.quantize import empty_tokens, write_span
from vllm_ckq.layouts import CHUNK_K, WHOLE_ROW, Preshuffled
from vllm_ckq.target import Target

Norm = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor | Preshuffled, Tensor]]
"""Called with x and the residual [M, K], the gain, and the static scale or the order of columns.

It gives the norm and the sum. The gain and the order must be complete, as a preshuffled weight is.
"""

_MOST_WARPS = 8


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    detail: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
    GATHERS: tl.constexpr,
    GROUP: tl.constexpr,
    STATIC: tl.constexpr,
    E5M2: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Write one token's sum and its norm, which stays in 16 bits if GROUP is 0."""
    token, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    row, inside = token.to(tl.int64), column < K
    gains = tl.load(gain + column, inside, 0)
    if GATHERS:
        sources = tl.load(detail + column, inside, 0).reshape(BLOCK)
    start_next_then_wait(SM >= 90)
    sums = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
    sums += tl.load(residual + row * residual_stride + column, inside, 0).to(tl.float32)
    tl.store(total + row * K + column, sums.to(gains.dtype), inside)
    values = sums * tl.rsqrt(tl.sum(sums * sums) / K + EPSILON) * gains.to(tl.float32)
    if GROUP:
        write_span(values, x, token, 0, K, detail, y, scales, GROUP, STATIC, E5M2, False, SM)
    else:
        values = values.to(gains.dtype)
        if GATHERS:  # Along a row of a matrix, Triton would emit K * K shuffles.
            values = tl.gather(values.reshape(BLOCK), sources, 0)[None, :]
        tl.store(y + row * K + column, values, inside)


def can_quantize(form: Fp8Tokens) -> bool:
    """Return whether the form's groups tile a program's block."""
    return form.group == WHOLE_ROW or form.group.bit_count() == 1


def load_norm(
    target: Target,
    dtype: torch.dtype,
    k: int,
    epsilon: float,
    form: Fp8Tokens | None,
    gathers: bool = False,
) -> Norm:
    """Build the kernel for a `k` that is aligned, and put it on the current device."""
    block, act = max(CHUNK_K, triton.next_power_of_2(k)), POINTERS[dtype]
    quantized = 0, False, False
    if form:
        e5m2 = form.element == torch.float8_e5m2
        quantized = min(form.group, block), form.source == "static", e5m2
    constants = k, block, epsilon, gathers, *quantized, target.sm
    types = (
        *[act] * 4,
        "*u8" if form else act,
        "*i32" if gathers else "*fp32",
        "*fp32",
        "i64",
        "i64",
    )
    multiples = *[16] * 5, 16 if gathers else 4, 16, ALIGNMENT, ALIGNMENT
    warps = min(_MOST_WARPS, max(1, block // 256))
    problem = Problem(target, dtype, dtype, False, k, k, k)
    built = build(add_norm, problem, types, multiples, constants, warps, 1, False, target.sm >= 90)
    kernel = on_device(built)

    def launch(
        x: Tensor, residual: Tensor, gain: Tensor, detail: Tensor | None
    ) -> tuple[Tensor | Preshuffled, Tensor]:
        total = x.new_empty(x.shape)
        y = empty_tokens(x, len(x), k, form) if form else x.new_empty(x.shape)
        values, scales = (y, y) if isinstance(y, Tensor) else (y.words.view(torch.uint8), y.scales)
        outputs = total, values, scales if detail is None else detail, scales
        strides = x.stride(0), residual.stride(0)
        if len(x):
            kernel[len(x), 1, 1](x, residual, gain, *outputs, *strides, *constants)
        return y, total

    return launch
