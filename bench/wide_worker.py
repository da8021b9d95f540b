"""What a worker of `wide.py` does with one setting: build its sides, and run or time them."""

import bisect
import contextlib
import functools
import gc
import math
import pkgutil
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.model_executor.models import registry

from bench import experts, layers, sides, timing
from bench.wide_pool import Result
from bench.wide_settings import FEW_TOKENS, Setting
from vllm_ckq.ops.moe import _plans as _moe_plans
from vllm_ckq.ops.product import _plans as _linear_plans
from vllm_ckq.plugin.standalone import renew_workspace
from vllm_ckq.synthetic import DEVICE, MODELS, stored_bytes

_DENSE_PEERS = {
    **sides.FORMAT_PEERS,
    "w4a16": ("machete", "marlin", "humming"),
    "fp8": ("deep_gemm", "cutlass", "humming"),
}
_ANY_MODEL = MODELS["Qwen3-8B"]  # Linear layers read no size from the config, so they share one.
_DISTINCT_EXPERTS = 5  # A prime, so that an index that is off by a power of two shows.
_CHECKED_ROWS = 256
_SHORT_ROUNDS, _SHORT_MILLISECONDS, _SETTLED_MILLISECONDS = 3, 8, 150
_HOPELESS, _DOUBTFUL = 1.4, 0.95


@dataclass(frozen=True)
class Job:
    """Some sides of a setting. If they are not `timed`, they run once, to fill the disk caches."""

    setting: Setting
    sides: tuple[str, ...]
    timed: bool


def sides_of(setting: Setting) -> tuple[str, ...]:
    """Return ckq, and the peers that can be the best."""
    if setting.kind == "moe":
        return "ckq", *experts.peers_of(setting.format_name, setting.model)
    return "ckq", *_DENSE_PEERS[setting.format_name]


class _QuickTimer:
    """A `layers.Timer`. Peers far behind the best keep their rough times, and are `dropped`.

    One turn at the power limit may be 6% off, so a case that ckq loses gets the full method.
    """

    def __init__(self) -> None:
        self.dropped: list[str] = []

    def __call__(self, graphs: layers.Graphs, m: int) -> dict[str, float]:
        if m <= FEW_TOKENS:
            return timing.interleaved(graphs, _SHORT_ROUNDS, _SHORT_MILLISECONDS)
        rough = timing.rough(graphs)
        if max(rough.values(), default=0) < 1e3 * _SHORT_MILLISECONDS:  # One replay is too noisy.
            rough = timing.interleaved(graphs, 1, _SHORT_MILLISECONDS, rough)
        peers = {side: time for side, time in rough.items() if sides.is_peer(side)}
        self.dropped = [side for side in peers if peers[side] > _HOPELESS * min(peers.values())]
        kept = {side: graph for side, graph in graphs.items() if side not in self.dropped}
        times = rough | timing.interleaved(kept, 1, _SETTLED_MILLISECONDS, rough)
        if layers.speedups(times).get("best peer", 1) < _DOUBTFUL:
            times |= timing.interleaved(kept, _SHORT_ROUNDS, timing.SETTLED_MILLISECONDS, times)
        return times


def _copies(bytes_each: int) -> int:
    return math.ceil(timing.UNCACHED_BYTES / bytes_each)


def _checked_rows(m: int) -> Tensor:
    """Return the last row, which ends a ragged tile, and a sample of the others."""
    rows = torch.randperm(m - 1)[: _CHECKED_ROWS - 1]
    return torch.cat((rows, torch.tensor([m - 1]))).to(DEVICE)


class _Dense:
    """The linear layers of one decoder layer."""

    def __init__(self, job: Job) -> None:
        self.form = form = job.setting.form
        self.weights = [form.random_weight(*shape) for shape in job.setting.shapes]
        self.bytes = stored_bytes(self.weights)
        weights = self.weights * (_copies(self.bytes) if job.timed else 1)
        self.built, self.skipped = layers.build_sides(
            job.sides, lambda side: sides.build(side, _ANY_MODEL, form, weights)
        )

    def run(self, side: str, m: int) -> None:
        for layer, weight in zip(self.built[side], self.weights, strict=True):
            layer(torch.randn(m, weight.shape[1], device=DEVICE, dtype=self.form.dtype))

    def times(self, m: int, timer: layers.Timer) -> dict[str, float]:
        moved = self.bytes + 2 * m * sum(sum(weight.shape) for weight in self.weights)
        count = len(self.weights) * _copies(self.bytes if m <= FEW_TOKENS else moved)
        built = {side: copies[:count] for side, copies in self.built.items()}
        dense = [weight.dequantize() for weight in self.weights]
        return layers.time_sides(built, dense, m, self.form, self.skipped, timer, _checked_rows(m))


class _Moe:
    """One MoE block, with uniform routing."""

    def __init__(self, job: Job) -> None:
        self.model, self.form = model, form = job.setting.model, job.setting.form
        self.experts = experts.Experts.random(model, form, _DISTINCT_EXPERTS)
        self.copies = _copies(model.experts * self.experts.bytes_each) if job.timed else 1
        self.built, self.skipped = layers.build_sides(
            job.sides, lambda side: experts.build(side, model, form, self.experts, self.copies)
        )

    def _inputs(self, m: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(m, self.model.hidden, device=DEVICE, dtype=self.form.dtype)
        return x, experts.random_logits(self.model, m, False, self.form.dtype)

    def _routings(self, logits: Tensor) -> list[Tensor]:
        """Return the routing under other numberings, such that no expert of a copy serves twice."""
        count = self.model.experts
        uses = logits.topk(self.model.top_k).indices.flatten().bincount(minlength=count)
        used, logits = int(uses.count_nonzero()), logits[:, (uses == 0).int().argsort()]
        turns = min(count // used, 2 * _copies(self.copies * used * self.experts.bytes_each))
        shuffle = torch.randperm(count, device=DEVICE)
        rolled = [logits.roll(turn * used, 1)[:, shuffle].contiguous() for turn in range(turns)]
        return [routing for routing in rolled for _ in range(self.copies)]

    def run(self, side: str, m: int) -> None:
        self.built[side][0](*self._inputs(m))

    def times(self, m: int, timer: layers.Timer) -> dict[str, float]:
        (x, logits), rows, where = self._inputs(m), _checked_rows(m), f" at {m} tokens"
        routings = self._routings(logits)
        expected = experts.answer(self.model, self.experts, x[rows], routings[-1][rows])
        return experts.time_sides(
            self.built, x, routings, expected, self.form, self.skipped, where, timer, rows
        )


@contextlib.contextmanager
def _humming_only_for(rows: Sequence[int]) -> Iterator[None]:
    """Cut Humming's tables to the entries that its launcher picks for these numbers of rows."""
    kernel = pkgutil.resolve_name("humming.kernel.humming:HummingKernel")  # AMD has no Humming.
    resolve = kernel._resolve_configs

    def narrowed(*arguments: Any, **options: Any) -> tuple[Any, Any, Any]:
        layer, compute, table = resolve(*arguments, **options)
        if not isinstance(table, dict):  # An upper bound of 0 is none.
            table = [e for e in table if any(e[0] < m and (m <= e[1] or e[1] <= 0) for m in rows)]
            table[0] = [0, *table[0][1:]]  # The launcher also looks up one row.
        return layer, compute, table

    with (
        mock.patch.object(kernel, "_resolve_configs", staticmethod(narrowed)),
        mock.patch.dict(kernel._str2kernel_cache),
    ):
        yield


def _serving(bounds: Sequence[int], m: int) -> int:
    """Return the index of the first bound that `m` does not pass, or else of the last."""
    return bisect.bisect_left(bounds[:-1], m)


@contextlib.contextmanager
def _ckq_only_for(tokens: Sequence[int]) -> Iterator[None]:
    """Cut ckq's plans to the kernels that the whole plans have for these numbers of tokens."""
    from vllm_ckq.ops import plan  # It imports Triton: see `plan_for`.

    planned = sorted({plan._PLANNED_TOKENS[_serving(plan._PLANNED_TOKENS, m)] for m in tokens})
    with (
        mock.patch.object(plan, "_PLANNED_TOKENS", planned),
        mock.patch.dict(_linear_plans),
        mock.patch.dict(_moe_plans),
    ):
        yield


def _ckq_kernels(m: int) -> list[str]:
    """Return the block's kernels, or the kernel for each distinct shape in order."""
    tables = [plan.table for plan in _linear_plans.values()]
    tables += [plan.table for plan in _moe_plans.values()]
    return [repr(table[_serving([most for most, _ in table], m)][1]) for table in tables]


@contextlib.contextmanager
def _recording(result: Result) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        traceback.print_exc(limit=-6)
        result["failures"].append(layers.reason(error))


def _time_case(setting: Setting, subject: _Dense | _Moe, m: int) -> dict[str, Any]:
    timer = _QuickTimer()
    times = subject.times(m, timer)
    ratio = layers.speedups(times).get("best peer")
    cells = [f"{side} {'~' * (side in timer.dropped)}{time:.1f}" for side, time in times.items()]
    print(f"{setting!s:55}{m:6} {f'{ratio:.2f}x' if ratio else '-':>6} ", *cells, flush=True)
    return {
        "tokens": m,
        "microseconds": {side: round(time, 2) for side, time in times.items()},
        "rough": timer.dropped,
        "best_peer_over_ckq": ratio,
        "ckq_kernels": _ckq_kernels(m),
    }


def _fill(job: Job, result: Result) -> None:
    setting, start = job.setting, time.monotonic()
    subject = (_Moe if setting.kind == "moe" else _Dense)(job)
    result["skipped"] = subject.skipped
    torch.cuda.synchronize()
    built = time.monotonic()
    for m in setting.tokens:
        with _recording(result):
            if job.timed:
                result["cases"].append(_time_case(setting, subject, m))
            for side in () if job.timed else subject.built:
                with subject.skipped.guard(side, f" at {m} tokens"):
                    subject.run(side, m)
        torch.cuda.empty_cache()  # No later graph can use the memory of these.
    result["seconds"] = {
        "build": round(built - start, 2),
        "run": round(time.monotonic() - built, 2),
    }


@functools.cache
def _prepare() -> None:
    """Take the GPU. Until its first job, a spare worker leaves it alone."""
    timing.use_side_stream()
    # vLLM would import itself again, in a new process, to inspect each architecture.
    mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()).start()
    gc.freeze()  # Or each collection would walk through all of vLLM.


@torch.no_grad()
def work(job: Job) -> Result:
    """Do a job and free its memory. What goes wrong is part of the result."""
    setting, result = job.setting, Result(cases=[], skipped={}, failures=[])
    _prepare()
    torch.manual_seed(0)
    top_k = setting.model.top_k if setting.kind == "moe" else 1
    with _recording(result), contextlib.ExitStack() as stack:
        stack.enter_context(_ckq_only_for(setting.tokens))
        if "humming" in job.sides:
            stack.enter_context(_humming_only_for([m * top_k for m in setting.tokens]))
        _fill(job, result)
    result["skipped"] = dict(result["skipped"])
    try:
        torch.randn(1, device=DEVICE).item()  # It fails after a fault, or a broken capture.
        renew_workspace()
        gc.collect()
        torch.cuda.empty_cache()
        result["bytes_left"] = torch.cuda.memory_allocated()
    except Exception as error:
        result |= {"lost": layers.reason(error), "crashed": "out of memory" not in str(error)}
    return result
