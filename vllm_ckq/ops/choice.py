"""Which kernel serves a layer at a number of tokens. The choice is a pure function."""

from vllm_ckq.backends.base import Kernel, Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.reference import Reference
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.ops import hopper

BACKENDS = ("auto", "triton", "reference")
_MOST_DECODE_TOKENS = 32


def check_backend(backend: object) -> None:
    """Raise ValueError for an unknown backend."""
    if backend not in BACKENDS:
        raise ValueError(f"the ckq backend must be one of {BACKENDS}, not {backend!r}")


def choose(problem: Problem, backend: str, m: int) -> Kernel:
    """Return the kernel for `m` tokens."""
    check_backend(backend)
    target = problem.target
    if backend == "reference" or (backend == "auto" and not target.is_gpu):
        return Reference()
    if backend == "auto":
        if target.sm == 90:
            return hopper.choose(problem, m)
        if target.sm >= 80 and m <= _MOST_DECODE_TOKENS:
            tokens = max(2, 1 << (m - 1).bit_length())
            return Decode(tokens, tiles=2, warps=8, depth=1, chunks=2, blocks=2)
    return _portable(problem, m)


def _portable(problem: Problem, m: int) -> TritonGemm:
    stages = 3 if problem.target.sm >= 80 else 2  # Others have 64 KiB of shared memory.
    if m <= 16:
        return TritonGemm(16, 64, 4, stages)
    if m <= 64:
        return TritonGemm(64, 64, 4, stages)
    if m <= 256:
        return TritonGemm(128, 64, 4, stages)
    return TritonGemm(128, 128, 8, stages)
