"""The product in plain torch. It defines the right answer, and serves where there is no GPU."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.backends.base import Fp8Tokens, Launch, Problem, wide_linear
from vllm_ckq.backends.moe import activate
from vllm_ckq.glu import Glu
from vllm_ckq.layouts import Preshuffled, PreshuffledWeight, unshuffle
from vllm_ckq.layouts.preshuffled import shuffle
from vllm_ckq.weight import E2M1, MX_GROUP, MX_LARGEST, QuantizedWeight, from_codes

SMALLEST_SCALE = 2.0**-126
"""The scale of a block of zeros. Its reciprocal is finite."""


@dataclass(frozen=True)
class Reference:
    """Undoes the preshuffle on every call and multiplies in fp32. It keeps no dense copy."""

    name: ClassVar[str] = "reference"

    takes_fp8: bool = False

    def compile(self, problem: Problem) -> None:
        """There is nothing to build."""

    def load(self, problem: Problem) -> Launch:
        """Return the product function."""
        return _multiply if problem.glu is None else functools.partial(_gated, problem.glu)


def _gated(
    glu: Glu, x: Tensor | Preshuffled, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor
) -> None:
    both = y.new_empty(len(y), weight.n, dtype=torch.float32)
    _multiply(x, weight, bias, both)
    y.copy_(activate(glu, both.unflatten(1, (-1, 2))))


def _multiply(
    x: Tensor | Preshuffled, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor
) -> None:
    plain = unshuffle(x) if isinstance(x, Preshuffled) else x[:, : weight.k]
    multiply_plain(plain, unshuffle(weight), bias, y)


@torch.no_grad()
def multiply_plain(
    x: Tensor | QuantizedWeight, weight: QuantizedWeight, bias: Tensor | None, y: Tensor
) -> None:
    """Fill y from operands in plain order. MX values can pass fp32's range, so a CPU uses fp64."""
    dtype = torch.float64 if weight.is_mx and y.is_cpu else torch.float32
    rows = x if isinstance(x, Tensor) else x.dequantize(dtype)
    y.copy_(wide_linear(rows, weight.dequantize(dtype), bias))


def quantize(form: Fp8Tokens, k: int, x: Tensor, static_scale: Tensor | None) -> Preshuffled:
    """Quantize the first `k` columns of x. A NaN or an infinity becomes a NaN in its own row."""
    columns, largest = min(form.group, k), torch.finfo(form.element).max
    blocks = pad(x.detach()[:, :k].float(), (0, -k % columns)).unflatten(1, (-1, columns))
    if static_scale is None:
        scales = (blocks.abs().amax(2) * (1 / largest)).clamp_min(SMALLEST_SCALE)
    else:
        scales = static_scale.detach().reshape(1, 1).expand(len(x), 1)
    values = (blocks * scales.reciprocal()[..., None]).clamp(-largest, largest).to(form.element)
    return shuffle(QuantizedWeight(values.flatten(1)[:, :k], scales, (1, columns), scan=False))


def _e2m1_codes(values: Tensor) -> Tensor:
    """The step is a half below 2, one below 4, and then two. `round` takes ties to even."""
    sizes = values.abs()
    codes = (2 * sizes).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4)
    return (codes + 8 * values.signbit()).to(torch.uint8)


def quantize_mx(element: torch.dtype, x: Tensor) -> QuantizedWeight:
    """Quantize a matrix of whole groups. One with a NaN or an infinity gets the NaN scale."""
    largest, groups = MX_LARGEST[element], x.detach().float().unflatten(1, (-1, MX_GROUP))
    finite = groups.isfinite().all(2, keepdim=True)
    groups = groups.where(finite, 0)
    peaks = groups.abs().amax(2, keepdim=True).view(torch.int32) >> 23  # as fp32 biases them
    exponents = (peaks - int(math.log2(largest))).clamp_min(0)
    inverses = ((254 - exponents) << 23).view(torch.float32)
    scaled = (groups * inverses).clamp(-largest, largest).flatten(1)
    values = from_codes(_e2m1_codes(scaled), E2M1) if element == E2M1 else scaled.to(element)
    return QuantizedWeight.mx(values, exponents.where(finite, 255)[..., 0].byte(), scan=False)
