"""GPU timing through CUDA graphs, and the record of what was measured on."""

import importlib
import json
import random
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")

TOLERANCE = 5e-3
SETTLED_MILLISECONDS = 250
"""The turn after which the clock reflects one kernel's own power draw."""
UNCACHED_BYTES = 200 * 2**20
"""Weights that one timed pass reads at least, to outgrow any L2."""


def use_side_stream() -> None:
    """Leave the default stream, on which no graph can be captured."""
    torch.cuda.set_stream(torch.cuda.Stream())


def capture(
    work: Callable[[], object], sharing: torch.cuda.CUDAGraph | None = None
) -> torch.cuda.CUDAGraph:
    """Record `work`, which has run before. `torch.cuda.graph` would collect garbage every time.

    Its temporaries may come from the memory of another graph, which saves allocating.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(sharing.pool() if sharing else None)
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def _mark_after(graph: torch.cuda.CUDAGraph, replays: int) -> torch.cuda.Event:
    for _ in range(replays):
        graph.replay()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _turns(
    graphs: Mapping[Key, torch.cuda.CUDAGraph], replays: Mapping[Key, int]
) -> dict[Key, float]:
    marks = {key: [_mark_after(graphs[key], n) for _ in range(2)] for key, n in replays.items()}
    torch.cuda.synchronize()
    return {key: a.elapsed_time(b) * 1e3 / replays[key] for key, (a, b) in marks.items()}


def rough(graphs: Mapping[Key, torch.cuda.CUDAGraph]) -> dict[Key, float]:
    """Return the microseconds of one replay of each graph, after an untimed one."""
    return _turns(graphs, dict.fromkeys(graphs, 1))


def interleaved(
    graphs: Mapping[Key, torch.cuda.CUDAGraph],
    rounds: int,
    milliseconds: float,
    estimates: Mapping[Key, float] | None = None,
) -> dict[Key, float]:
    """Return each graph's median microseconds, over turns that come in a new order each round.

    A turn times `milliseconds` of replays, after as many untimed ones. The power limiter remembers
    the last few hundred milliseconds, so in shorter turns a heavy graph inherits the clock of the
    one before it: the same kernel then differs by 20%. `estimates` save the pass of `rough`.
    """
    keys, shuffler, estimates = list(graphs), random.Random(0), estimates or rough(graphs)
    replays = {key: max(2, round(1e3 * milliseconds / estimates[key])) for key in keys}
    orders = (shuffler.sample(keys, len(keys)) for _ in range(rounds))
    times = [_turns(graphs, {key: replays[key] for key in order}) for order in orders]
    return {key: statistics.median(turn[key] for turn in times) for key in keys}


def worst_row_error(y: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any row; NaN if y holds one."""
    return float(((y.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def check(y: Tensor, expected: Tensor, what: str, tolerance: float = TOLERANCE) -> None:
    """Stop the benchmark if a timed result is wrong."""
    if not (error := worst_row_error(y, expected)) < tolerance:
        raise SystemExit(f"{what} is wrong: a row is off by {error:.2e}")


def device_name() -> str:
    """Return what the results are measured on."""
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def save(
    path: Path, results: Mapping[str, Any], packages: tuple[str, ...] = ("torch", "triton")
) -> None:
    """Write the results with the device and the versions."""
    versions = {name: str(importlib.import_module(name).__version__) for name in packages}
    record = {"device": device_name(), "versions": versions, **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")  # A run that is killed leaves a whole file.
    draft.write_text(json.dumps(record, indent=1) + "\n")
    draft.replace(path)
