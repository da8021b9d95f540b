"""The kernels of an MoE block on Hopper. After any change here, run `bench/tune.py --experts`.

The mean number of slots that an expert gets says how many tokens a tile has. Counts vary around
their mean, and a second span would read an expert's weights again, so each size serves means well
below it. Each product then takes the tile of that size with the least predicted time.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import Any

from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.gathering import Gathering
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma, Wgmma
from vllm_ckq.backends.moe import MoeProblem
from vllm_ckq.layouts import CHUNK_K
from vllm_ckq.ops import fitted

Tiles = tuple[Decode, ...] | tuple[Gathering, ...]


def _sized(tokens: int, narrower: tuple[int, ...], *shapes: tuple[int, ...]) -> Tiles:
    return tuple(Gathering(Wgmma(tokens, *shape), narrower) for shape in shapes)


# Decode: tokens, tiles, warps, depth, chunks, blocks
# Wgmma after its tokens: warpgroups, own panels, chunks, blocks
# Chunks are for 4-bit weights.
_UNSORTED = (
    Decode(2, 1, 16, 1, 4, 2),
    Decode(2, 1, 16, 2, 2, 2),
    Decode(2, 1, 32, 1, 2, 1),
    Decode(2, 2, 4, 1, 2, 8),
    Decode(2, 2, 8, 1, 2, 4),
    Decode(2, 2, 16, 1, 2, 2),
    Decode(2, 4, 8, 1, 2, 2),
)
_BY_MEAN = {
    6: _sized(16, (8,), (4, 1, 4, 1), (3, 1, 4, 1), (2, 1, 4, 2), (1, 1, 4, 3)),
    24: _sized(32, (16, 24), (4, 1, 4, 1), (3, 1, 4, 1), (2, 1, 2, 2), (1, 1, 2, 3)),
    44: _sized(64, (24, 32, 40), (4, 1, 4, 1), (3, 1, 4, 1), (2, 1, 4, 1), (1, 1, 2, 2)),
    80: _sized(96, (32, 64, 80), (2, 2, 2, 1), (3, 1, 2, 1), (2, 1, 2, 1)),
    math.inf: _sized(144, (32, 64, 96, 128), (2, 2, 1, 1), (2, 1, 2, 1), (3, 1, 2, 1)),
}
_MOST_UNQUANTIZED = 24  # Up to this mean, reading the weights is the whole cost.
_FP8_BY_MEAN = {
    48: (
        Gathering(Fp8Wgmma(64, 2, 1, 4, 1), (16, 32, 48)),
        Gathering(Fp8Wgmma(64, 3, 1, 2, 1), (16, 32, 48)),
    ),
    math.inf: (
        Gathering(Fp8Wgmma(128, 2, 2, 2, 1, panels=4)),
        Gathering(Fp8Wgmma(128, 2, 1, 2, 1, panels=3)),
        Gathering(Fp8Wgmma(128, 2, 1, 2, 1, sharers=2, panels=3), placed=True),
        Gathering(Fp8Wgmma(128, 2, 1, 2, 1, sharers=2, panels=2), placed=True),
    ),
}
# With a scale for each feature in each group, tiles of token rows lack the registers.
_MANY_SCALES = Gathering(Fp8Wgmma(128, 2, 1, 2, 1), (32, 64, 96))
_ALWAYS_UNSORTED, _MOST_UNSORTED_TOKENS, _MOST_UNSORTED_MEAN = 2, 32, 2


def _for_weights(problem: MoeProblem, tile: Any) -> Any:
    """Keep the bytes of a step as they are for 4-bit weights."""
    if isinstance(tile, Gathering):
        return replace(tile, tile=_for_weights(problem, tile.tile))
    return tile if problem.up.four_bits else replace(tile, chunks=max(1, tile.chunks // 2))


def _can_quantize(problem: MoeProblem) -> bool:
    products = problem.up, problem.down
    return all(one.fp8_tokens and not one.four_bits and not one.group % CHUNK_K for one in products)


def _mean(problem: MoeProblem, m: int) -> float:
    return m * problem.top_k / problem.count


def options(problem: MoeProblem, m: int) -> Iterator[Tiles]:
    """Yield the sets of tiles that are worth considering. Both products must be of one set."""
    mean, can_sum = _mean(problem, m), problem.top_k <= Experts.MOST_UNSORTED_SLOTS
    few = m <= _MOST_UNSORTED_TOKENS and mean <= _MOST_UNSORTED_MEAN
    if can_sum and (few or m <= _ALWAYS_UNSORTED):
        yield tuple(_for_weights(problem, tile) for tile in _UNSORTED)
    if can_sum and m <= _ALWAYS_UNSORTED:
        return
    if mean > _MOST_UNQUANTIZED and _can_quantize(problem):
        yield next(tiles for most, tiles in _FP8_BY_MEAN.items() if mean <= most)
    else:
        tiles = next(tiles for most, tiles in _BY_MEAN.items() if mean <= most)
        yield tuple(_for_weights(problem, tile) for tile in tiles)


def _used_experts(problem: MoeProblem, m: int) -> float:
    return problem.count * (1 - math.pow(max(0, 1 - problem.top_k / problem.count), m))


def _spans(problem: MoeProblem, m: int, tokens: int) -> float:
    """Return how many there are on average, if tokens pick their experts at random."""
    mean = _mean(problem, m)
    count, borders = NormalDist(mean, mean**0.5), range(tokens, int(2 * mean) + tokens, tokens)
    return _used_experts(problem, m) + problem.count * sum(1 - count.cdf(b) for b in borders)


def terms(tile: Decode | Gathering, problem: MoeProblem, up: bool, m: int) -> tuple[float, ...]:
    """Return what a product's time is linear in, with the sort before or the sum after it."""
    one, slots = problem.one(up), m * problem.top_k
    if isinstance(tile, Decode):
        shape: Decode | Wgmma = tile
        rows, ways = (slots, tile.warps) if up else (m, max(1, tile.warps // problem.top_k))
        feature_tiles = -(-one.n // tile.features)
    else:
        shape, rows, ways = tile.tile, round(_spans(problem, m, tile.tokens)), 1
        feature_tiles = tile.tile.clusters_across(one.n) * tile.tile.sharers
    step = one.step_chunks(shape.chunks)
    share = rows * feature_tiles / one.target.processors
    load = math.ceil(share)  # tiles on the busiest multiprocessor
    waves, steps = -(-load // shape.blocks), -(-one.chunks // (step * ways))
    chain, slot_tiles = steps * step, slots * feature_tiles / 1e3
    megabytes = _used_experts(problem, m) * one.n * one.k / 2e6
    by_tile = load, load * chain, waves * chain, waves * steps, share * chain
    by_slot = slot_tiles * one.chunks, slots * one.n / 1e6, slots / 1e3
    common = 1, *by_tile, megabytes, *by_slot
    if isinstance(tile, Gathering) and tile.takes_fp8:
        quantized_rows = slots if tile.placed or not up else m
        return *common, quantized_rows * one.k / 1e6
    return common


def weights_key(tile: Decode | Gathering, up: bool) -> tuple[str, str]:
    """Return where the tile's weights stand in the file."""
    label = f"{tile.tile}{' placed' * tile.placed}" if isinstance(tile, Gathering) else repr(tile)
    return "up" if up else "down", label


def model_name(problem: MoeProblem) -> str:
    """Return the name of the block's model. fp8 by 16-bit tokens runs on MXFP8's tiles."""
    kind = fitted.kind_of(problem.up)
    return f"experts-{'mxfp8' if kind == 'fp8' and not _can_quantize(problem) else kind}"


def choose(problem: MoeProblem, m: int) -> Experts:
    """Return the kernels for `m` tokens."""
    weights = fitted.weights(model_name(problem))

    def fastest(tiles: Tiles, up: bool) -> tuple[float, Any]:
        times = {}
        for tile in tiles:
            regime, label = weights_key(tile, up)
            times[tile] = fitted.microseconds(weights[regime][label], terms(tile, problem, up, m))
        return min(times.values()), min(times, key=times.__getitem__)

    pairs = [(fastest(tiles, True), fastest(tiles, False)) for tiles in options(problem, m)]
    (_, up), (_, down) = min(pairs, key=lambda pair: pair[0][0] + pair[1][0])
    if isinstance(up, Decode):
        return Experts(up, False, down)
    if up.tile.token_rows and (problem.up.many_scales or problem.down.many_scales):
        return Experts(_MANY_SCALES, True)
    return Experts(up, True, down)
