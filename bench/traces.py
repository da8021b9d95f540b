"""Summarizes a decode step and a prefill step from a trace of vLLM's torch profiler.

Kernels overlap under programmatic dependent launch, so their durations add up to more than the
step. A kernel's `added_us` runs from the latest earlier end to its own, and these add up to it.
"""

import bisect
import gzip
import itertools
import json
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_ON_GPU, _LAUNCHES = ("kernel", "gpu_memcpy", "gpu_memset"), ("cuda_runtime", "cuda_driver")
_STEP_NAME = re.compile(r"execute_context_\d+\((\d+)\)_generation_\d+\((\d+)\)")
_TIMELINE_KERNELS, _NAME_SHOWN = 30, 110


@dataclass
class _Step:
    """One engine step, with its GPU events in the order of their starts."""

    prompt_tokens: int
    decode_tokens: int
    kernels: list[Any] = field(default_factory=list)

    @property
    def start(self) -> float:
        return float(self.kernels[0]["ts"])

    @property
    def end(self) -> float:
        return float(max(kernel["ts"] + kernel["dur"] for kernel in self.kernels))


def _steps(path: Path) -> list[_Step]:
    """Return the steps that ran anything. A step lasts until the next, so it has its sampling.

    The host runs ahead of the GPU, so kernels are assigned by the serial numbers of their launches.
    """
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    events = sorted((event for event in events if event.get("ph") == "X"), key=lambda e: e["ts"])
    steps: list[_Step] = []
    launched_before, latest = [], -1
    for event in events:
        if event.get("cat") in _LAUNCHES:
            latest = max(latest, event["args"].get("correlation", -1))
        elif event.get("cat") == "user_annotation" and (name := _STEP_NAME.match(event["name"])):
            steps.append(_Step(int(name[1]), int(name[2])))
            launched_before.append(latest)
    kernels = [event for event in events if event.get("cat") in _ON_GPU]
    if not steps or not kernels:
        raise ValueError(f"{path} has {len(steps)} steps and {len(kernels)} GPU events")
    for kernel in kernels:
        if position := bisect.bisect_left(launched_before, kernel["args"]["correlation"]):
            steps[position - 1].kernels.append(kernel)
    return [step for step in steps if step.kernels]


def _rounded(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: round(value, 2) if key.endswith("_us") else value for key, value in row.items()}


def _describe(step: _Step) -> dict[str, Any]:
    totals: dict[str, dict[str, Any]] = {}
    timeline, reached, idle = [], 0.0, 0.0
    for kernel in step.kernels:
        name, start, duration = kernel["name"], kernel["ts"] - step.start, kernel["dur"]
        added = max(start + duration - reached, 0)
        idle += max(start - reached, 0)
        reached += added
        times = {"start_us": start, "duration_us": duration, "added_us": added}
        timeline.append(times | {"grid": kernel["args"].get("grid"), "name": name})
        total = totals.setdefault(name, {"count": 0, "total_us": 0, "added_us": 0, "name": name})
        total["count"] += 1
        total["total_us"] += duration
        total["added_us"] += added
    first = max((len(timeline) - _TIMELINE_KERNELS) // 2, 0)
    return {
        "tokens": step.prompt_tokens + step.decode_tokens,
        "span_us": reached,
        "idle_within_us": idle,
        "kernels": [_rounded(row) for row in sorted(totals.values(), key=lambda r: -r["added_us"])],
        "timeline": [_rounded(row) for row in timeline[first : first + _TIMELINE_KERNELS]],
    }


def summarize(path: Path) -> dict[str, Any]:
    """Describe the decode step of median span, and the step with the most prompt tokens."""
    steps = _steps(path)
    decodes = [step for step in steps if step.decode_tokens and not step.prompt_tokens]
    pairs = list(itertools.pairwise(decodes))
    between = {
        "steps": len(decodes),
        "period_us": statistics.median(b.start - a.start for a, b in pairs),
        "idle_between_us": statistics.median(max(b.start - a.end, 0) for a, b in pairs),
    }
    typical = sorted(decodes, key=lambda step: step.end - step.start)[len(decodes) // 2]
    return {
        "decode": _rounded(between | _describe(typical)),
        "prefill": _rounded(_describe(max(steps, key=lambda step: step.prompt_tokens))),
    }


def _print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
        print(*(f"{cell!s:>12}" for cell in cells[:-1]), "", cells[-1][:_NAME_SHOWN], flush=True)


def show(title: str, summary: Mapping[str, Any]) -> None:
    """Print what `summarize` has returned."""
    for phase, step in summary.items():
        figures = {key: value for key, value in step.items() if not isinstance(value, list)}
        print(f"\n{title}, {phase}: {figures}")
        _print_table(step["kernels"])
        _print_table(step["timeline"])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        show(argument, summarize(Path(argument)))
