"""Which kernels may serve a layer at a number of tokens. All of this is pure functions."""

import functools

from vllm_ckq.backends.base import Kernel, Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.tile import Tile
from vllm_ckq.backends.hip.wmma import Wmma
from vllm_ckq.backends.reference import Reference
from vllm_ckq.backends.triton.dense import Dense
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.backends.triton.mx_gemm import ExpandedMxGemm, MxGemm, bf16_terms
from vllm_ckq.layouts import CHUNK_K
from vllm_ckq.layouts.orders import has_mfma
from vllm_ckq.ops import hopper

_MOST_DECODE_TOKENS = 32
_LONG_PROMPT = 512


def uses_reference(problem: Problem, backend: str) -> bool:
    """Return whether plain torch serves: when asked for, or by default where there is no GPU."""
    return backend == "reference" or (backend in ("auto", "timed") and not problem.target.is_gpu)


def fits_hopper(problem: Problem) -> bool:
    """Return whether all of Hopper's C++ kernels can serve. Some cut weights to x's dtype."""
    return problem.target.sm == 90 and (problem.small_scales or not problem.exceeds_dtype)


def _by_hoppers_rule(problem: Problem, backend: str) -> bool:
    return backend in ("auto", "hip") and fits_hopper(problem)


def can_activate(problem: Problem, backend: str) -> bool:
    """Return whether all the kernels that may be chosen heed the problem's `glu`."""
    return _by_hoppers_rule(problem, backend) or uses_reference(problem, backend)


def needs_timing(problem: Problem, backend: str) -> bool:
    """Return whether the device must check and time `candidates`.

    No rule is measured for AMD. For MX, and for 4-bit weights on an fp8 unit, only Hopper's is.
    """
    if _by_hoppers_rule(problem, backend):
        return False
    narrow_by_fp8 = problem.four_bits and bool(_fp8_tiles(problem, _LONG_PROMPT))
    unmeasured = not problem.target.sm or problem.is_mx or narrow_by_fp8
    return problem.target.is_gpu and (backend == "timed" or (unmeasured and backend != "reference"))


def choose(problem: Problem, backend: str, m: int) -> Kernel:
    """Return the kernel for `m` tokens, by rule."""
    if _by_hoppers_rule(problem, backend):
        return hopper.choose(problem, m)
    return candidates(problem, backend, m)[0]


def candidates(problem: Problem, backend: str, m: int) -> list[Kernel]:
    """Return the kernels that may serve up to `m` tokens, the likeliest first."""
    form = problem.fp8_tokens
    if uses_reference(problem, backend):
        return [Reference(takes_fp8=form is not None)]
    kernels: list[Kernel]
    if backend == "dense":
        kernels = [Dense()]
    elif backend == "hip":
        kernels = _cpp(problem, m)
    elif backend == "triton":
        kernels = [*_fp8_tiles(problem, m), *_tiles(problem, m)]
    else:
        own, fp8 = _cpp(problem, m), _fp8_tiles(problem, m)
        # Only on Hopper does a C++ kernel use the fp8 unit.
        kernels = [*own, *fp8] if problem.target.sm == 90 else [*fp8, *own]
        kernels += [*_tiles(problem, m), *([Dense()] if m > _LONG_PROMPT else [])]
    given = form is not None and form.source == "given"
    kernels = [kernel for kernel in kernels if kernel.takes_fp8 or not given]
    if not kernels:
        tokens = "fp8 tokens" if given else "tokens"
        raise ValueError(f"ckq has no {backend} kernel for {m} {tokens} on {problem.target.arch}")
    return kernels


def shared_tiles(problem: Problem, backend: str, m: int) -> list[Tile | TritonGemm]:
    """Return the tiles for about `m` tokens that grouped products and experts can run on."""
    if problem.fp8_tokens:
        kernels: list[Kernel] = [] if backend == "hip" else [*_fp8_tiles(problem, m)]
    else:
        # On NVIDIA, the one such tile is the decode kernel's, so many tokens take several.
        most = _MOST_DECODE_TOKENS if backend == "hip" and problem.target.sm else m
        own = [] if backend == "triton" else _cpp_tiles(problem, min(m, most))
        kernels = [*own, *([] if backend == "hip" else _tiles(problem, m))]
    if backend == "dense" or not kernels:
        raise ValueError(
            f"ckq has no {backend} kernel for groups and experts on {problem.target.arch}"
        )
    return [
        k for k in kernels if isinstance(k, (Tile, TritonGemm)) and not getattr(k, "repack", False)
    ]


def mx_tiles(problem: Problem, backend: str, m: int) -> list[MxGemm]:
    """Return the tiles for up to `m` rows of A, where MX operands are not preshuffled."""
    if backend in ("hip", "dense"):
        raise ValueError(f"ckq has no {backend} kernel for MX matrices that are not preshuffled")
    tile = functools.partial(MxGemm, stages=4 if problem.target.sm >= 80 else 2)
    if _lacks_matrix_unit(problem):
        return [tile(16, 64, 8)]
    if m <= 16:
        tiles, scaled = [tile(16, 32, 4, split=True), tile(16, 64, 4)], (16, 64, 4, 8)
    elif m <= 64:
        tiles, scaled = [tile(64, 64, 4)], (64, 64, 4, 8)
    else:
        tiles, scaled = [tile(64 if problem.target.rdna else 128, 128, 8)], (128, 128, 8, 4)
        if not 0 < problem.target.sm < 80:  # Those have no bf16 unit.
            # Few rows may not repay the pass over B, nor an fp16 A its second product.
            in_doubt = m <= 256 or bf16_terms(problem) > 1
            tiles = [_expanded_tile(problem, m), *(tiles if in_doubt else [])]
    if problem.target.arch == "gfx950" and problem.fp8_tokens:
        return [tile(*scaled[:3], scaled_groups=scaled[3]), *tiles]
    return tiles


def _expanded_tile(problem: Problem, m: int) -> MxGemm:
    if problem.target.sm == 90 and m > 256:
        return ExpandedMxGemm(256, 128, 8, 4, groups=2)
    groups = 2 if problem.target.sm or has_mfma(problem.target) else 1  # Two would spill on RDNA3.
    return ExpandedMxGemm(128, 128, 8, _stages(problem), groups=groups)


def _cpp(problem: Problem, m: int) -> list[Kernel]:
    return list(hopper.options(problem, m)) if fits_hopper(problem) else _cpp_tiles(problem, m)


def _cpp_tiles(problem: Problem, m: int) -> list[Kernel]:
    chunks = 2 if problem.four_bits else 1  # the same bytes in flight
    if problem.target.rdna:
        return _rdna(m, chunks)
    if problem.target.sm >= 80 and m <= _MOST_DECODE_TOKENS:
        tokens = max(2, 1 << (m - 1).bit_length())
        return [Decode(tokens, tiles=2, warps=8, depth=1, chunks=chunks, blocks=2)]
    return []


def _rdna(m: int, chunks: int) -> list[Kernel]:
    if m <= 4:
        return [Decode(1 << (m - 1).bit_length(), 4, warps, 1, chunks, 1) for warps in (8, 16)]
    if m <= 16:
        return [Decode(16, 2, warps, 1, chunks, 1) for warps in (8, 4)]
    if m <= 64:
        return [Decode(32 if m <= 32 else 64, 2, 4, 1, 1, 1), Wmma(64)]
    if m <= 256:
        return [Wmma(128), Wmma(64)]
    return [Wmma(256), Wmma(128), Wmma(256, repack=True), Wmma(128, repack=True)]


def _stages(problem: Problem) -> int:
    return 3 if problem.target.sm >= 80 else 2  # Others have 64 KiB of shared memory.


def _lacks_matrix_unit(problem: Problem) -> bool:
    """Whether Triton multiplies on the vector ALUs, where a lane has room for only a few sums."""
    return problem.target.arch.startswith(("gfx10", "gfx117"))


def _tiles(problem: Problem, m: int) -> list[TritonGemm]:
    """Return the Triton kernels for a 16-bit x."""
    if has_mfma(problem.target):
        return _mfma_tiles(m)
    if _lacks_matrix_unit(problem):
        stages = 1 if problem.exceeds_dtype else 2  # Operands of two dtypes take more registers.
        return [TritonGemm(16, 64, 8, stages) if m <= 16 else TritonGemm(32, 64, 16, 1)]
    stages, rdna = _stages(problem), problem.target.rdna
    # RDNA3's operands take twice the registers, and so does an x in two terms.
    copies = (2 if rdna == 3 else 1) * (2 if rdna and problem.exceeds_dtype else 1)
    if m <= 16:
        return [TritonGemm(16, 64, 4, stages)]
    if copies > 2:
        return [TritonGemm(64, 64, 8, stages)]
    if m <= 64:
        return [TritonGemm(64, 64, 4, stages)]
    if copies > 1:  # Larger tiles would spill.
        return [TritonGemm(64, 128, 8, stages)]
    if m <= 256:
        return [TritonGemm(128, 64, 4, stages)]
    return [TritonGemm(128, 128, 8, stages)]


def _mfma_tiles(m: int) -> list[TritonGemm]:
    """Narrow tiles give a small layer a workgroup for most compute units; wide ones share x."""
    split = functools.partial(TritonGemm, stages=2, split=True)
    if m <= 16:
        return [split(16, 32, 8), split(16, 16, 8), split(16, 32, 4)]
    if m <= 32:
        return [split(32, 32, 4), split(32, 16, 8)]
    if m <= 64:
        return [split(32, 32, 4), split(64, 32, 4), TritonGemm(64, 64, 4, 2)]
    if m <= _LONG_PROMPT:
        return [TritonGemm(64, 64, 4, 2), TritonGemm(128, 128, 8, 2)]
    return [TritonGemm(256, 128, 8, 2), TritonGemm(128, 128, 8, 2)]


def _fp8_tiles(problem: Problem, m: int) -> list[TritonGemm]:
    """Return the Triton kernels for an fp8 x. Few tokens would not repay the quantizer's launch."""
    form, target = problem.fp8_tokens, problem.target
    repays = target.has_fp8_unit and m > _MOST_DECODE_TOKENS
    if form is None or problem.sum_columns % CHUNK_K or not (repays or form.source == "given"):
        return []
    tile = functools.partial(TritonGemm, stages=_stages(problem), takes_fp8=True)
    if _lacks_matrix_unit(problem):
        return [tile(16, 64, 8)]
    if m <= 16:
        return [tile(16, 64, 4)]
    if target.rdna == 3:
        return [tile(64, 64, 8)]
    if m <= 64 or not target.has_fp8_unit:
        return [tile(64, 64, 4)]
    # On RDNA4, the widest tile has no room for a scale for each row.
    wide = tile(64, 128, 8) if target.rdna and problem.scale_rows == 1 else tile(128, 128, 8)
    return [tile(64, 64, 4), wide] if m <= 256 else [wide, tile(64, 64, 4)]
