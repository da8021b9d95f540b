"""GPU timing through CUDA graphs, and the record of what was measured on."""

import importlib.metadata
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")

TOLERANCE = 5e-3
UNCACHED_BYTES = 200 * 2**20
"""Weights that one timed pass reads at least, to outgrow any L2."""


def use_side_stream() -> None:
    """Leave the default stream, on which no graph can be captured."""
    torch.cuda.set_stream(torch.cuda.Stream())


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Record `work`, which has run before. `torch.cuda.graph` would collect garbage every time."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    return graph


def interleaved(
    graphs: Mapping[Key, torch.cuda.CUDAGraph], rounds: int, replays: int
) -> dict[Key, float]:
    """Return each graph's median microseconds. The graphs take turns of `replays` timed replays.

    A turn starts with as many untimed replays, so that the clock settles to that graph's power.
    """
    turns: dict[Key, list[list[torch.cuda.Event]]] = {key: [] for key in graphs}
    for _ in range(rounds):
        for key, graph in graphs.items():
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            for event in events:
                for _ in range(replays):
                    graph.replay()
                event.record()
            turns[key].append(events)
    torch.cuda.synchronize()
    return {
        key: statistics.median(start.elapsed_time(end) for start, end in events) * 1e3 / replays
        for key, events in turns.items()
    }


def worst_row_error(y: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any row; NaN if y holds one."""
    return float(((y.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def check(y: Tensor, expected: Tensor, what: str, tolerance: float = TOLERANCE) -> None:
    """Stop the benchmark if a timed result is wrong."""
    if not (error := worst_row_error(y, expected)) < tolerance:
        raise SystemExit(f"{what} is wrong: a row is off by {error:.2e}")


def save(
    path: Path, results: Mapping[str, Any], packages: tuple[str, ...] = ("torch", "triton")
) -> None:
    """Write the results with the device and the versions."""
    versions = {name: importlib.metadata.version(name) for name in packages}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    record = {"device": device, "versions": versions, **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
