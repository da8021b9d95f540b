"""What every backend is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_ckq.glu import Glu
from vllm_ckq.layouts import CHUNK_K, WHOLE_ROW, PreshuffledWeight
from vllm_ckq.layouts.orders import ALTERNATING, has_small_scales
from vllm_ckq.target import Target
from vllm_ckq.weight import E2M1, E8M0, FP8_DTYPES, INT4

ALIGNMENT = 8
"""Kernels move pieces of 8 values. The address, row stride and width of x and y are multiples."""


@dataclass(frozen=True)
class Fp8Tokens:
    """The fp8 form that x may take.

    Attributes:
        element: e4m3 or e5m2. In `mx_matmul`, also e2m1.
        group: columns that share a token's scale: a multiple of 64, `WHOLE_ROW`, or MX's 32.
        source: `dynamic` or `static` when x comes in 16 bits, so that a kernel may also take it as
            it is; `given` when it comes quantized.
    """

    element: torch.dtype
    group: int
    source: str


@dataclass(frozen=True)
class Problem:
    """All that a kernel knows of a layer before a call: everything but the number of tokens.

    With `glu`, the rows are gates and ups in turn, and y has the activation of each pair.
    """

    target: Target
    dtype: torch.dtype
    scale_dtype: torch.dtype
    has_zeros: bool
    group: int
    n: int
    k: int
    dequant: str = "nearest"
    element: torch.dtype = INT4
    scale_rows: int = 1
    fp8_tokens: Fp8Tokens | None = None
    small_scales: bool = False
    alternating: bool = False
    glu: Glu | None = None

    @staticmethod
    def of(
        weight: PreshuffledWeight,
        dtype: torch.dtype,
        dequant: str = "auto",
        fp8_tokens: Fp8Tokens | None = None,
    ) -> "Problem":
        """Describe the product of `weight` with activations, for an output of `dtype`."""
        target = Target.of(weight.device)
        if dequant == "auto":
            dequant = target.default_dequant
        rounds = target.rdna and dtype == torch.bfloat16 and weight.scale_dtype != E8M0
        return Problem(
            target,
            dtype,
            weight.scale_dtype,
            weight.zeros is not None,
            weight.group,
            *weight.shape,
            dequant if rounds else "nearest",
            weight.element,
            weight.scale_rows,
            fp8_tokens,
            has_small_scales(weight.order, dtype),
            weight.order == ALTERNATING,
        )

    @property
    def many_scales(self) -> bool:
        """Whether each feature has its own scale in each of several groups."""
        return self.scale_rows == 1 and self.group != WHOLE_ROW and not self.alternating

    @property
    def is_mx(self) -> bool:
        """Whether the weight is MXFP4 or MXFP8."""
        return self.scale_dtype == E8M0

    @property
    def exceeds_dtype(self) -> bool:
        """Whether x's dtype lacks the range for the weights, so that they cannot be cut to it."""
        return self.is_mx and self.dtype == torch.float16

    @property
    def four_bits(self) -> bool:
        """Whether the weight's element is int4 or e2m1."""
        return self.element not in FP8_DTYPES

    @property
    def sum_columns(self) -> int:
        """Columns under one of the weight's factors on an fp8 unit. Two MXFP4 groups share one."""
        return CHUNK_K if self.element == E2M1 else self.group

    @property
    def chunks(self) -> int:
        """The number of 64-column chunks in a row."""
        return -(-self.k // CHUNK_K)

    def step_chunks(self, most: int) -> int:
        """Return the longest step, up to `most` chunks, that tiles both K and the groups."""
        groups = {self.group, self.fp8_tokens.group if self.fp8_tokens else WHOLE_ROW} - {WHOLE_ROW}
        for chunks in range(most, 1, -1):
            step = chunks * CHUNK_K
            nested = all(step % group == 0 or group % step == 0 for group in groups)
            if nested and self.chunks % chunks == 0:
                return chunks
        return 1


def glu_macros(glu: Glu) -> dict[str, int | str]:
    """Return what `kernels/glu.h` needs to know."""
    limit = 0 if math.isinf(glu.limit) else glu.limit
    numbers = {"ALPHA": glu.alpha, "BETA": glu.beta, "LIMIT": limit}
    floats = {name: f"float({number!r})" for name, number in numbers.items()}
    return {"FUNCTION": glu.function.upper(), **floats}


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` in the weight's dtype, even under the caller's autocast."""
    with torch.autocast(x.device.type, enabled=False):
        return linear(x.to(weight), weight, None if bias is None else bias.to(weight))


Launch = Callable[[Any, PreshuffledWeight, Tensor | None, Tensor], None]
"""Called with x [M, K], the weight, the bias and y [M, N], it fills y.

x is a 16-bit tensor, or `Preshuffled` for a kernel that `takes_fp8`.
"""


class Kernel(Protocol):
    """One kernel with its tile sizes. Instances are hashable values."""

    @property
    def name(self) -> str:
        """The kernel's family, as logs and docs call it."""

    @property
    def takes_fp8(self) -> bool:
        """Whether it reads x in the problem's `fp8_tokens` form."""

    def compile(self, problem: Problem) -> object:
        """Build the binary for `problem.target`. This needs no GPU and is safe in threads."""

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
