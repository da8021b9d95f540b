"""Kernel choice on Hopper, by a model of each kernel's time.

The time is linear in a few terms that follow from the shape: see `terms`. `bench/tune.py` fits each
kernel's weights, so no shape has an entry of its own.
"""

import functools
from collections.abc import Iterator
from dataclasses import astuple, replace

from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.expanding import Expanding, expanded
from vllm_ckq.backends.hip.wgmma import Wgmma
from vllm_ckq.layouts import CHUNK_K, WHOLE_ROW
from vllm_ckq.ops import fitted
from vllm_ckq.ops.hopper_kernels import INT4_BY_FP8_KERNELS, HopperKernel, kernels_for

SUSTAINED_TOKENS = 2048
"""Above this, layers run long enough to hit the power limit, which changes the ranking."""

_LONGEST_FOR_FEW_WARPS = 2048  # Beyond this K, four warps keep too few bytes in flight.
_LONGEST_CROWDED = 2048  # Up to this K, a split would cost more than idle processors do.
_NARROWEST_IN_ONE_WAVE = 48  # Narrow tiles are slow, but may use processors that would idle.
_MOST_UNSHARED = 192  # Above this, sharing fp8 tokens saves power, which no burst shows.
_MOST_UNEXPANDED_TOKENS = 512  # Above this, the fp8 unit repays a copy of a 4-bit weight.

# A cluster must lie inside one group of 16 or 18 multiprocessors, so larger ones leave some idle.
_USABLE_SHARE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}


def _tiles(kernel: Wgmma, problem: Problem, m: int) -> int:
    feature_tiles = kernel.clusters_across(problem.n) * kernel.sharers
    return feature_tiles * -(-m // kernel.tokens)


def _usable_processors(kernel: Wgmma, problem: Problem) -> int:
    share = _USABLE_SHARE[kernel.splits]
    return max(
        1, int(problem.target.processors * (share if kernel.blocks == 1 else max(share, 0.89)))
    )


@functools.cache
def _split_versions(kernel: Wgmma) -> tuple[Wgmma, ...]:
    return tuple(replace(kernel, splits=s) for s in _USABLE_SHARE if s > 1 and kernel.can_split)


def _expanding(problem: Problem, m: int) -> Expanding | None:
    """Return the kernel for a 4-bit weight by fp8 x, where that is permitted and pays."""
    form, parts_fit = problem.fp8_tokens, problem.sum_columns % CHUNK_K == 0
    if not (problem.four_bits and form and parts_fit and m > _MOST_UNEXPANDED_TOKENS):
        return None
    if problem.is_mx:
        return Expanding(*astuple(choose(expanded(problem), m)))

    def cost(kernel: Expanding) -> float:
        """Each tile also costs about as much as 24 more tokens would."""
        return -(-_tiles(kernel, problem, m) // problem.target.processors) * (kernel.tokens + 24)

    return min(INT4_BY_FP8_KERNELS[: None if form.group == WHOLE_ROW else 1], key=cost)


def _useful_splits(kernel: Wgmma, problem: Problem, m: int) -> Iterator[Wgmma]:
    steps = problem.chunks // problem.step_chunks(kernel.chunks)
    for split in _split_versions(kernel) if m <= SUSTAINED_TOKENS else ():
        room = _usable_processors(split, problem) * split.blocks * (2 if split.splits == 2 else 1)
        if 2 * split.splits <= steps and _tiles(split, problem, m) * split.splits <= room:
            yield split


def _may_crowd(kernel: Wgmma, problem: Problem, m: int) -> bool:
    """Blocks that start early take any room that is free, and so may leave processors idle.

    Tuning misses that, since there a kernel follows itself. Clusters were not seen to suffer.
    """
    is_long = problem.k > _LONGEST_CROWDED
    leaves_room = _tiles(kernel, problem, m) <= problem.target.processors * (kernel.blocks - 1)
    return is_long and leaves_room and not kernel.takes_fp8


def options(problem: Problem, m: int) -> Iterator[HopperKernel]:
    """Yield the kernels that are worth considering for `m` tokens."""
    if expanding := _expanding(problem, m):
        yield expanding
    kernels = kernels_for(problem)
    decoders = [kernel for kernel in kernels if isinstance(kernel, Decode) and kernel.tokens >= m]
    fewest_warps = 8 if problem.k > _LONGEST_FOR_FEW_WARPS else 0
    yield from (k for k in decoders if k.tokens == decoders[0].tokens and k.warps >= fewest_warps)
    narrowest = 128 if m > SUSTAINED_TOKENS else max(17, min(m / 4, 96)) if m > 16 else 16
    widest = max(16, 1.5 * m if problem.four_bits else 2 * m - 1, 32 * (m > 16))
    for kernel in () if m <= 4 and decoders else kernels:
        if isinstance(kernel, Decode) or kernel.tokens > widest:
            continue
        one_wave = _tiles(kernel, problem, m) <= problem.target.processors * kernel.blocks
        if kernel.tokens < (min(narrowest, _NARROWEST_IN_ONE_WAVE) if one_wave else narrowest):
            continue
        unshared = kernel.token_rows and kernel.sharers == 1
        if (m > SUSTAINED_TOKENS and kernel.tokens % 64) or (m > _MOST_UNSHARED and unshared):
            continue
        splits = list(_useful_splits(kernel, problem, m))
        yield from splits if splits and _may_crowd(kernel, problem, m) else (kernel, *splits)


def terms(kernel: HopperKernel, problem: Problem, m: int) -> tuple[float, ...]:
    """Return what the kernel's time is linear in."""
    step = problem.step_chunks(kernel.chunks)
    if isinstance(kernel, Decode):
        blocks, processors = -(-problem.n // kernel.features), problem.target.processors
        splits, ways = 1, kernel.warps
    else:
        blocks = _tiles(kernel, problem, m) * kernel.splits
        processors, splits, ways = _usable_processors(kernel, problem), kernel.splits, kernel.splits
    load = -(-blocks // processors)  # blocks on the busiest multiprocessor
    waves = -(-load // kernel.blocks)
    chain = -(-problem.chunks // (step * ways)) * step  # chunks that follow one another in a warp
    mean_work = blocks / problem.target.processors * problem.chunks / ways
    megabytes = problem.n * problem.k / 2e6
    common = 1, load, load * chain, waves * chain, mean_work, megabytes, splits > 1, splits - 1
    if kernel.takes_fp8 and m <= SUSTAINED_TOKENS:  # Above, all have the same quantizer.
        return *common, m * problem.k / 1e6, m * problem.n / 1e6
    return common


def weights_key(kernel: HopperKernel, m: int) -> tuple[str, str]:
    """Return where the kernel's weights for `m` tokens stand in the file."""
    return _regime(m), _label(kernel)


def _regime(m: int) -> str:
    return "sustained" if m > SUSTAINED_TOKENS else "burst"


@functools.cache
def _label(kernel: HopperKernel) -> str:
    return repr(replace(kernel, splits=1) if isinstance(kernel, Wgmma) else kernel)


def choose(problem: Problem, m: int) -> HopperKernel:
    """Return the kernel with the least predicted time, of those that the model was fitted for."""
    if expanding := _expanding(problem, m):
        return expanding
    weights = fitted.weights(fitted.kind_of(problem))[_regime(m)]
    return min(
        (kernel for kernel in options(problem, m) if _label(kernel) in weights),
        key=lambda one: fitted.microseconds(weights[_label(one)], terms(one, problem, m)),
    )
