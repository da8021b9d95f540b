"""Host side of the Triton kernel.

It is compiled ahead of time with a fixed signature. Triton's JIT would specialize on argument
values and sizes, and so compile again in the middle of serving.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vllm_ckq.backends.base import ALIGNMENT, Launch, Problem, Target
from vllm_ckq.backends.triton.kernel import gemm
from vllm_ckq.layouts import PreshuffledWeight

_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}


@dataclass(frozen=True)
class TritonGemm:
    """The portable kernel, with tiles of `tokens` x `features`."""

    name: ClassVar[str] = "triton"

    tokens: int
    features: int
    warps: int
    stages: int

    def _constants(self, problem: Problem) -> tuple[int, ...]:
        # For gfx117x, Triton 3.8 emits a WMMA instruction that is not there, and LLVM aborts.
        matrix_unit = not problem.target.arch.startswith("gfx117")
        # Triton's ptxas miscompiles a wgmma that is left running: see hazards.py.
        wait = problem.target.sm == 90
        return problem.group, problem.has_zeros, matrix_unit, wait, self.tokens, self.features

    def compile(self, problem: Problem) -> Any:
        """Build the binary. On a CPU, the kernel runs in Triton's interpreter."""
        if not problem.target.is_gpu:
            if not triton.knobs.runtime.interpret or problem.dtype != torch.float16:
                # The interpreter's bf16 products are wrong.
                raise ValueError("on a CPU, the triton backend needs TRITON_INTERPRET=1 and fp16")
            return gemm
        element, scale = _POINTERS[problem.dtype], _POINTERS[problem.scale_dtype]
        types = (element, "*i32", scale, "*u8", element, element, "i64", *["i32"] * 4)
        multiples = (16,) * 6 + (ALIGNMENT, 1, ALIGNMENT, ALIGNMENT, 1)
        return _build(self, problem.target, types, multiples, self._constants(problem))

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
        kernel, constants = self.compile(problem), self._constants(problem)
        feature_tiles = -(-problem.n // self.features)

        def launch(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
            m, k = x.shape
            zeros = weight.scales if weight.zeros is None else weight.zeros  # then never read
            tensors = (x, weight.words, weight.scales, zeros, y if bias is None else bias, y)
            sizes = (x.stride(0), m, weight.n, k, int(bias is not None))
            kernel[-(-m // self.tokens) * feature_tiles, 1, 1](*tensors, *sizes, *constants)

        return launch


@functools.cache
def _build(
    tile: TritonGemm,
    target: Target,
    types: tuple[str, ...],
    multiples: tuple[int, ...],
    constants: tuple[int, ...],
) -> Any:
    source = ASTSource(
        gemm,
        dict(zip(gemm.arg_names, types + ("constexpr",) * len(constants), strict=True)),
        dict(zip(gemm.arg_names[len(types) :], constants, strict=True)),
        {(i,): [["tt.divisibility", multiple]] for i, multiple in enumerate(multiples)},
    )
    if target.sm:
        gpu = GPUTarget("cuda", target.sm, 32)
    else:
        gpu = GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)
    return triton.compile(source, gpu, {"num_warps": tile.warps, "num_stages": tile.stages})
