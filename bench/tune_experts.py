"""Times each of Hopper's tiles in each product of MoE blocks of random sizes. See `tune.py`."""

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bench import fitting, timing
from vllm_ckq import Glu, preshuffle_experts
from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.hip.gathering import Gathering
from vllm_ckq.backends.moe import MoeProblem, Routes
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.layouts.experts import PreshuffledExperts
from vllm_ckq.ops import hopper_experts
from vllm_ckq.ops.plan import compile_all
from vllm_ckq.ops.product import token_form
from vllm_ckq.synthetic import DEVICE, AnyFormat

_BLOCKS, _MOST_WEIGHTS, _MOST_FLOP, _MOST_CALLS = 36, 1.5e9, 8e11, 12
_TOKEN_RANGES = (1, 2), (3, 5), (6, 12), (13, 32)
_MEAN_RANGES = (2, 6), (7, 24), (25, 44), (49, 80), (81, 200), (201, 1500)
_UNCACHED_BYTES = timing.UNCACHED_BYTES // 2


class Block(NamedTuple):
    """A block's sizes, and the token counts that it is timed at."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: list[int]


def blocks(grain: int) -> Iterator[Block]:
    """Draw blocks whose sizes are multiples of `grain`."""
    draw, drawn = random.Random(0), 0
    between = functools.partial(fitting.between, draw)
    while drawn < _BLOCKS:
        count, hidden = 8 * between(1, 40), 256 * between(6, 28)
        inner, top_k = grain * between(128 / grain, 8192 / grain), 2 if count < 32 else 8
        if 3 * count * hidden * inner <= _MOST_WEIGHTS:
            tokens = {between(*limits) for limits in _TOKEN_RANGES}
            tokens |= {between(*limits) * count // top_k for limits in _MEAN_RANGES}
            quick = [m for m in tokens if 6 * m * top_k * hidden * inner <= _MOST_FLOP]
            yield Block(count, top_k, hidden, inner, sorted(quick))
            drawn += 1


def _repeated(weight: PreshuffledWeight, count: int) -> PreshuffledWeight:
    parts = {name: getattr(weight, name) for name in ("words", "scales", "zeros")}
    copies = {name: part.repeat(count, 1, 1) for name, part in parts.items() if part is not None}
    return replace(weight, n=count * weight.n, **copies)


def _copies(form: AnyFormat, block: Block) -> list[PreshuffledExperts]:
    """Return enough blocks to outgrow L2. All their experts are alike."""
    shapes = [(block.inner, block.hidden)] * 2 + [(block.hidden, block.inner)]
    gates, ups, downs = ([form.random_weight(*shape)] for shape in shapes)
    one, count = preshuffle_experts(gates, ups, downs), block.experts
    return [
        replace(
            one, gate_up=_repeated(one.gate_up, count), down=_repeated(one.down, count), count=count
        )
        for _ in range(math.ceil(2 * _UNCACHED_BYTES / (count * one.nbytes)))
    ]


def time_block(form: AnyFormat, block: Block) -> Iterator[fitting.Sample]:
    """Yield the times of every tile, after checking that all give the same product."""
    copies = _copies(form, block)
    first = copies[0]
    forms = token_form(form.activations, first.gate_up), token_form(form.activations, first.down)
    problem = MoeProblem.of(first, form.dtype, "auto", block.top_k, Glu(), False, forms)
    sets = {m: list(hopper_experts.options(problem, m)) for m in block.tokens}
    tiles = {tile for options in sets.values() for tiles in options for tile in tiles}
    kernels = {tile: Experts(tile, isinstance(tile, Gathering)) for tile in tiles}
    compile_all(kernels.values(), problem)
    routers = {tile: kernel.router(problem) for tile, kernel in kernels.items()}
    keeper = timing.capture(torch.zeros(8, device=DEVICE).add_(1).clone)

    def measure(m: int, up: bool, tiles: hopper_experts.Tiles) -> Iterator[fitting.Sample]:
        one, slots, router = problem.one(up), m * block.top_k, routers[tiles[0]]
        read = min(slots, block.experts) * one.n * one.k // 2
        calls = min(_MOST_CALLS, math.ceil(_UNCACHED_BYTES / read))
        shares, ids = torch.rand(calls, m, block.experts, device=DEVICE).topk(block.top_k)
        routings = [Routes(ids[i].int(), shares[i].clone(), None) for i in range(calls)]
        sortings = [router.sort(routes) if router else None for routes in routings]
        x = torch.randn(m if up else slots, one.k, device=DEVICE, dtype=form.dtype)
        y = x.new_empty(slots if up or router else m, one.n // 2 if up else one.n)
        total = x.new_empty(m, one.n)

        def run(product: Any) -> None:
            for index, (routes, sorting) in enumerate(zip(routings, sortings, strict=True)):
                experts = copies[index % len(copies)]
                sorting = router.sort(routes) if router and up else sorting
                product(x, routes, sorting, experts.gate_up if up else experts.down, None, y)
                if router and sorting and not up:
                    router.sum(routes, sorting.places, y, total)

        products = {tile: kernels[tile].product(problem, up) for tile in tiles}
        graphs = {t: timing.capture(functools.partial(run, p), keeper) for t, p in products.items()}
        expected = None
        for tile, graph in graphs.items():
            y.fill_(math.nan)
            graph.replay()
            expected = y.float() if expected is None else expected
            timing.check(y, expected, f"{tile} at {m} tokens of {block}", 2 * timing.TOLERANCE)
        times = fitting.burst_times(graphs)
        for tile, time in times.items():
            key, terms = (
                hopper_experts.weights_key(tile, up),
                hopper_experts.terms(tile, problem, up, m),
            )
            yield fitting.Sample(key, terms, time / calls, min(times.values()) / calls)

    for m, options in sets.items():
        for tiles_of_set in options:
            yield from measure(m, True, tiles_of_set)
            yield from measure(m, False, tiles_of_set)
