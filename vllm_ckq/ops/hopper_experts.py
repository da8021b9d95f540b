"""The kernels of an MoE block on Hopper, by the mean number of slots that an expert gets.

Counts vary around their mean, and a second span would read an expert's weights again. So each tile
serves means well below its size.
"""

import math
from dataclasses import replace
from typing import Any

from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.gathering import Gathering
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma, Wgmma
from vllm_ckq.backends.moe import MoeProblem
from vllm_ckq.layouts import CHUNK_K

# Decode: tokens, tiles, warps, depth, chunks, blocks
# Wgmma: tokens, warpgroups, own panels, chunks, blocks
# Chunks are for 4-bit weights. The second product has a short K, so it has a tile of its own.
_UNSORTED = Decode(2, 2, 8, 1, 2, 4), Decode(2, 1, 16, 2, 2, 2)
_BY_MEAN = {
    6: Gathering(Wgmma(16, 4, 1, 4, 1), (8,)),
    24: Gathering(Wgmma(32, 4, 1, 4, 1), (16, 24)),
    44: Gathering(Wgmma(64, 4, 1, 4, 1), (24, 32, 40)),
    80: Gathering(Wgmma(96, 2, 2, 2, 1), (32, 64, 80)),
    math.inf: Gathering(Wgmma(144, 2, 2, 1, 1), (32, 64, 96, 128)),
}
_MOST_UNQUANTIZED = 24  # Up to this mean, reading the weights is the whole cost.
_FP8_BY_MEAN = {
    48: Gathering(Fp8Wgmma(64, 2, 1, 4, 1), (16, 32, 48)),
    math.inf: Gathering(Fp8Wgmma(128, 2, 2, 2, 1, panels=4)),
}
# With a scale for each feature in each group, tiles of token rows lack the registers.
_MANY_SCALES = Gathering(Fp8Wgmma(128, 2, 1, 2, 1), (32, 64, 96))


def _for_weights(problem: MoeProblem, tile: Any) -> Any:
    """Keep the bytes of a step as they are for 4-bit weights."""
    return tile if problem.up.four_bits else replace(tile, chunks=max(1, tile.chunks // 2))


def _can_quantize(problem: MoeProblem) -> bool:
    products = problem.up, problem.down
    return all(one.fp8_tokens and not one.four_bits and not one.group % CHUNK_K for one in products)


def choose(problem: MoeProblem, m: int, sort: bool) -> Experts:
    """Return the kernels for `m` tokens."""
    if not sort:
        up, down = (_for_weights(problem, tile) for tile in _UNSORTED)
        return Experts(up, sort, down)
    mean = m * problem.top_k / problem.count
    quantizes = mean > _MOST_UNQUANTIZED and _can_quantize(problem)
    chosen = next(
        v for most, v in (_FP8_BY_MEAN if quantizes else _BY_MEAN).items() if mean <= most
    )
    if not quantizes:
        return Experts(replace(chosen, tile=_for_weights(problem, chosen.tile)), sort)
    many_scales = problem.up.many_scales or problem.down.many_scales
    return Experts(_MANY_SCALES if many_scales and chosen.tile.token_rows else chosen, sort)
