"""Dequantizes into a temporary, and calls the vendor's GEMM. Only long prompts repay that."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import Launch, Problem, wide_linear
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.operands import load_weights
from vllm_ckq.backends.triton.places import row_features
from vllm_ckq.backends.triton.spec import Spec
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, PreshuffledWeight


@triton.jit
def expand(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    dense: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write one chunk of one panel into a dense matrix, which is padded as the layout is."""
    chunk, first = tl.program_id(0), tl.program_id(1) * 64
    weights = load_weights(words, scales, zeros, first, n, chunk, k, dense.dtype.element_ty, S)
    feature = row_features(first, tl.arange(0, 64), S).to(tl.int64)
    tl.store(dense + feature[:, None] * stride + chunk * 64 + tl.arange(0, 64)[None, :], weights)


def row_stride(columns: int) -> int:
    """Return an odd number of chunks, since rows a power of two apart alias in the cache."""
    return (-(-columns // CHUNK_K) | 1) * CHUNK_K


def _dense_dtype(problem: Problem) -> torch.dtype:
    return torch.float32 if problem.exceeds_dtype else problem.dtype


@dataclass(frozen=True)
class Dense:
    """The temporary is N x K in x's dtype, or fp32 for its range. It lives during the call."""

    name: ClassVar[str] = "dense"
    takes_fp8: ClassVar[bool] = False

    def compile(self, problem: Problem) -> Any:
        """Build the kernel that dequantizes."""
        types = (
            "*i32",
            POINTERS[problem.scale_dtype],
            "*u8",
            POINTERS[_dense_dtype(problem)],
            *["i32"] * 3,
        )
        multiples = (16,) * 4 + (1, 1, CHUNK_K)
        return build(expand, problem, types, multiples, (Spec.of(problem),), 4, 1)

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
        kernel = on_device(self.compile(problem))
        chunks, panels = problem.chunks, -(-problem.n // PANEL_ROWS)
        stride, spec = row_stride(problem.k), Spec.of(problem)

        def launch(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
            dense = x.new_empty(panels * PANEL_ROWS, stride, dtype=_dense_dtype(problem))
            zeros = weight.scales if weight.zeros is None else weight.zeros  # then never read
            sizes = (weight.n, weight.k, stride, spec)
            kernel[chunks, panels, 1](weight.words, weight.scales, zeros, dense, *sizes)
            left, right = x.detach()[:, : weight.k], dense[: weight.n, : weight.k].T
            if right.dtype != y.dtype:
                y.copy_(wide_linear(left, right.T, None if bias is None else bias.detach()))
            elif bias is None:
                torch.mm(left, right, out=y)
            else:
                torch.addmm(bias.detach(), left, right, out=y)

        return launch
