"""Lets the device choose: candidates are checked, then timed, and the fastest right one serves."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
from filelock import FileLock
from tqdm import tqdm

from vllm_ckq import backends
from vllm_ckq.backends.base import Kernel, Problem
from vllm_ckq.backends.hip.compiler import all_sources
from vllm_ckq.backends.triton.dense import Dense
from vllm_ckq.backends.triton.gemm import TritonTile
from vllm_ckq.cache import cached, entry_path
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.ops.bind import Call, bind
from vllm_ckq.ops.choice import candidates
from vllm_ckq.ops.trial import BaseTrial, Trial
from vllm_ckq.target import Target

logger = logging.getLogger(__name__)

TIMED_TOKENS = (1, 2, 4, 16, 32, 64, 256, 512, 2048)
"""The winner at each serves the token counts just below it; the last also serves all above."""


Options = dict[int, list[Any]]


@dataclass(frozen=True)
class Subject:
    """A layer or an MoE block, as the tuner needs it.

    Attributes:
        problem: what its kernels are compiled for.
        formats: the same without sizes. A crash with one shape counts for all.
        bind: puts a kernel on the device.
        trial: makes the inputs and the answer for a number of tokens.
        in_graph: as for `time_call`.
    """

    problem: object
    formats: object
    label: str
    device: torch.device
    bind: Callable[[Any], Any]
    trial: Callable[[int], BaseTrial]
    in_graph: bool = False

    @staticmethod
    def of(problem: Problem, weight: PreshuffledWeight) -> "Subject":
        """Describe a linear layer."""
        return Subject(
            problem,
            replace(problem, n=0, k=0),
            f"a {problem.n} x {problem.k} layer",
            weight.device,
            lambda kernel: bind(kernel, problem),
            lambda m: Trial(problem, weight, m),
        )


def timed_options(problem: Problem, backend: str) -> Options:
    """Return the candidates at each number of tokens that is timed."""
    return {m: candidates(problem, backend, m) for m in TIMED_TOKENS}


def distinct(options: Options) -> list[Any]:
    """Return each of the kernels once, in order."""
    return list(dict.fromkeys(kernel for kernels in options.values() for kernel in kernels))


@functools.cache
def _code() -> str:
    """Return the text of every kernel and of its host side."""
    paths = sorted(Path(backends.__file__).parent.rglob("*.py"))
    return all_sources() + "".join(path.read_text("utf-8") for path in paths)


def _identity(subject: Subject) -> str:
    """Return all that a result depends on, apart from the layer's shape."""
    device = torch.cuda.get_device_name(subject.device) if subject.device.type == "cuda" else ""
    versions = torch.__version__, triton.__version__
    return f"{device} {versions} {subject.formats} {_code()}"


def _temporary(kernel: Kernel) -> str | None:
    """Return which kind of temporary memory the kernel needs, if any."""
    if isinstance(kernel, Dense):
        return "weight"
    if getattr(kernel, "takes_fp8", False):
        return "fp8 x"
    return "x" if getattr(kernel, "repack", False) else None


class Examiner:
    """Tries kernels on one layer. A kernel that fails once is not tried on it again."""

    def __init__(self, subject: Subject, in_graph: bool = False) -> None:
        self.subject, self._identity, self._in_graph = subject, _identity(subject), in_graph
        self._calls: dict[Kernel, Call] = {}
        self.failures: dict[Kernel, str] = {}

    def compile_ahead(self, options: Options) -> None:
        """Build C++ kernels in parallel. Triton's compiler can abort, so it runs under a mark."""
        with ThreadPoolExecutor() as pool:
            for kernel in distinct(options):
                if not isinstance(getattr(kernel, "tile", kernel), (TritonTile, Dense)):
                    pool.submit(kernel.compile, self.subject.problem)  # `examine` reports failure.

    def trials(self, m: int) -> list[BaseTrial]:
        """Return the trial to time, and a shorter one that leaves the last tile ragged."""
        counts = (m, (m - m // 3) | 1) if m > 2 else (m,)
        return [self.subject.trial(count) for count in counts]

    def examine(self, kernel: Kernel, trials: list[BaseTrial]) -> tuple[float, float] | None:
        """Return the kernel's error and microseconds, or None after a warning that drops it."""
        if kernel in self.failures:
            return None
        # The mark outlives a crash, a hang, or an error that leaves the device unusable.
        mark = entry_path("running", f"{self._identity} {kernel}")
        if mark.exists():
            return self._drop(kernel, f"crashed or hung an earlier start; delete {mark} to retry")
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        result = self._attempt(kernel, trials)
        with contextlib.suppress(OSError):
            mark.unlink()
        return result

    def _attempt(self, kernel: Kernel, trials: list[BaseTrial]) -> tuple[float, float] | None:
        try:
            if kernel not in self._calls:
                self._calls[kernel] = self.subject.bind(kernel)
        except Exception as error:
            return self._drop(kernel, f"failed to compile or load: {error}")
        try:
            wrong, m = max((trial.error(self._calls[kernel]), trial.m) for trial in trials)
            if wrong > trials[0].tolerance(kernel):
                return self._drop(kernel, f"is wrong by {wrong:.1e} at {m} tokens")
            return wrong, trials[0].microseconds(self._calls[kernel], self._in_graph)
        except torch.OutOfMemoryError:
            return self._drop(kernel, "ran out of memory")
        except TypeError as error:  # Another version of Triton's launcher; the device is unharmed.
            return self._drop(kernel, f"failed to launch: {error}")

    def _drop(self, kernel: Kernel, reason: str) -> tuple[float, float] | None:
        self.failures[kernel] = reason
        logger.warning("ckq drops %s: it %s", kernel, reason)
        return None


@contextlib.contextmanager
def exclusive_use() -> Iterator[None]:
    """Let one process try kernels at a time. So ranks share a choice, and marks mean a crash."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without a writable cache, each process is on its own.
            stack.enter_context(FileLock(entry_path("locks", "tuning")))
        yield


def _winners(examiner: Examiner, options: Options) -> dict[int, Kernel]:
    """Return the fastest kernel that is right at each number of tokens."""
    winners = {}
    # vLLM measures memory only at its largest batch. So going down, a kernel may need a temporary
    # only if all winners above need the same kind.
    allowed = {None, "weight", "x", "fp8 x"}
    for m in tqdm(sorted(options, reverse=True), f"ckq times kernels for {examiner.subject.label}"):
        trials, times = examiner.trials(m), {}
        for kernel in options[m]:
            if _temporary(kernel) in allowed and (result := examiner.examine(kernel, trials)):
                times[kernel] = result[1]
        if not times:
            causes = "; ".join(f"{kernel} {why}" for kernel, why in examiner.failures.items())
            raise RuntimeError(
                f"no ckq kernel works for {examiner.subject.label} at {m} tokens on "
                f"{Target.of(examiner.subject.device).arch}: {causes}"
            )
        best = min(times, key=times.__getitem__)
        allowed &= {None, _temporary(best)}
        winners[m] = best
    return winners


def _tune(subject: Subject, options: Options) -> list[int]:
    """Return the position of the winner in each list of options."""
    examiner = Examiner(subject, subject.in_graph)
    examiner.compile_ahead(options)
    while True:  # A winner at one size may fail at a smaller one, and then serves at none.
        winners = _winners(examiner, options)
        if examiner.failures.keys().isdisjoint(winners.values()):
            return [kernels.index(winners[m]) for m, kernels in options.items()]


def fastest(subject: Subject, options: Options) -> list[tuple[int, Any]]:
    """Return (most tokens, kernel) for each range of token counts, from the cache or by trial."""
    key = f"{_identity(subject)} {subject.problem} {subject.label} {options}"
    with exclusive_use(), torch.autocast(subject.device.type, enabled=False):
        stored = cached("tuning", key, lambda: json.dumps(_tune(subject, options)).encode())
    return [(m, options[m][winner]) for m, winner in zip(options, json.loads(stored), strict=True)]


def tuned_table(
    problem: Problem, backend: str, weight: PreshuffledWeight
) -> list[tuple[int, Kernel]]:
    """Return that table for a linear layer."""
    return fastest(Subject.of(problem, weight), timed_options(problem, backend))
