"""Compiles Triton kernels ahead of time, with a fixed signature.

Triton's JIT would specialize on argument values and sizes, and so compile again while serving.
"""

import copy
import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from vllm_ckq.backends.base import Problem
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0

POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", E8M0: "*u8"}

# Triton parses a kernel to hash it and to compile it. Python 3.11's `ast.parse` can fail when two
# threads are inside it (CPython issue 106905). The later stages still run in parallel.
_parsing = threading.Lock()


class _Source(ASTSource):
    def make_ir(self, *arguments: Any) -> Any:
        with _parsing:
            return super().make_ir(*arguments)


def build(kernel: Any, problem: Problem, *signature: Any, **options: int) -> Any:
    """Return `kernel`, compiled as `_compile` describes. On a CPU, Triton's interpreter runs it."""
    if problem.target.is_gpu:
        with _parsing:
            hash(kernel)  # The kernel keeps the result.
        return _compile(kernel, problem.target, *signature, **options)
    if not triton.knobs.runtime.interpret or problem.dtype != torch.float16:
        # The interpreter's bf16 products are wrong.
        raise ValueError("on a CPU, Triton's kernels need TRITON_INTERPRET=1 and fp16")
    return kernel


def on_device(built: Any) -> Any:
    """Put what `build` returned on the current device now, and not at its first launch."""
    if not isinstance(built, CompiledKernel):
        return built
    return _loaded(built, torch.cuda.current_device())


@functools.cache
def _loaded(built: Any, device: int) -> Any:
    own = copy.copy(built)  # A kernel object belongs to the first device that loads it.
    own._init_handles()
    return own


@functools.cache
def _compile(
    kernel: Any,
    target: Target,
    types: tuple[str, ...],
    multiples: tuple[int, ...],
    constants: tuple[Hashable, ...],
    warps: int,
    stages: int,
    small_tensors: bool = False,
    starts_early: bool = False,
    **options: int,
) -> Any:
    """Each run-time argument has a type, and a number that its value is always a multiple of.

    `small_tensors` promises that none exceeds 2 GiB, as the JIT does on AMD when it sees such ones.
    With `starts_early`, the kernel itself waits for the one ahead of it in the stream.
    `options` go to Triton's backend.
    """
    hints = {(i,): [["tt.divisibility", multiple]] for i, multiple in enumerate(multiples)}
    for i, kind in enumerate(types):
        if small_tensors and kind.startswith("*"):
            hints[(i,)].append(["tt.pointer_range", 32])
    source = _Source(
        kernel,
        dict(zip(kernel.arg_names, types + ("constexpr",) * len(constants), strict=True)),
        dict(zip(kernel.arg_names[len(types) :], constants, strict=True)),
        hints,
    )
    if target.sm:
        gpu = GPUTarget("cuda", target.sm, 32)
    else:
        gpu = GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)
    options |= {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, gpu, options | ({"launch_pdl": True} if starts_early else {}))
