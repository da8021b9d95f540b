"""The compiled kernels of one layer shape on one device."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from vllm_ckq.backends.base import Kernel, Problem
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.ops.bind import Call, bind
from vllm_ckq.ops.choice import can_activate, choose, needs_timing
from vllm_ckq.ops.samples import with_moderate_scales
from vllm_ckq.ops.tuning import tuned_table

# The choice at each of these serves the token counts just below it; the last also serves all above.
_PLANNED_TOKENS = (
    1,
    2,
    4,
    8,
    16,
    24,
    *range(32, 512, 16),
    *range(512, 2048, 32),
    *range(2048, 16385, 128),
)


def table_of(rule: Callable[[int], Any]) -> list[tuple[int, Any]]:
    """Return (most tokens, kernel) for each range of token counts, in order."""
    table: list[tuple[int, Any]] = []
    for m in _PLANNED_TOKENS:
        kernel = rule(m)
        if table and table[-1][1] == kernel:
            table.pop()
        table.append((m, kernel))
    return table


def kernel_table(problem: Problem, backend: str) -> list[tuple[int, Kernel]]:
    """Return that table for a linear layer."""
    return table_of(lambda m: choose(problem, backend, m))


def compile_all(kernels: Iterable[Any], problem: object) -> None:
    """Build the kernels in parallel, each once."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.compile(problem), set(kernels)))


C = TypeVar("C")


class Plan(Generic[C]):
    """Loads every kernel of a table at once, so that no later call compiles."""

    def __init__(self, table: Sequence[tuple[int, Any]], load: Callable[[Any], C]) -> None:
        self.table = table
        loaded = {kernel: load(kernel) for kernel in {kernel for _, kernel in table}}
        self._bounds = [most for most, _ in table[:-1]]
        self._calls = [loaded[kernel] for _, kernel in table]

    def call_for(self, m: int) -> C:
        """Return the kernel for `m` tokens."""
        return self._calls[bisect.bisect_left(self._bounds, m)]

    def takes_fp8(self, m: int) -> bool:
        """Return whether the kernel for `m` tokens reads them quantized."""
        return bool(self.table[bisect.bisect_left(self._bounds, m)][1].takes_fp8)

    @property
    def summary(self) -> str:
        """Which family of kernels serves which numbers of tokens."""
        names = [kernel.name for _, kernel in self.table]
        spans = [
            f"{name} up to {most} tokens"
            for most, name, following in zip(self._bounds, names, names[1:], strict=False)
            if name != following
        ]
        return ", ".join(
            [*spans, f"{names[-1]} {'above' if spans else 'for any number of tokens'}"]
        )


def linear_plan(problem: Problem, backend: str, weight: PreshuffledWeight) -> Plan[Call]:
    """Return a linear layer's kernels, chosen by rule or by trial."""
    if problem.glu and not can_activate(problem, backend):
        raise ValueError(f"ckq has no {backend} kernel that activates on {problem.target.arch}")
    if needs_timing(problem, backend):
        table = tuned_table(problem, backend, with_moderate_scales(weight))
    else:
        table = kernel_table(problem, backend)
    compile_all((kernel for _, kernel in table), problem)
    return Plan(table, lambda kernel: bind(kernel, problem))
