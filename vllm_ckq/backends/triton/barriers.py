"""Finds a miscompilation of LDS barriers in AMD assembly.

A wave must wait for its LDS writes before a barrier, or another wave may read the old values. The
LLVM in Triton 3.8 can drop that wait when the write reaches the barrier around a loop's back edge.
"""

import re
from collections.abc import Iterator

from vllm_ckq.backends.paths import reachable

_LONGEST_QUEUE = 64


def _after(instruction: str, behind: int | None) -> int | None:
    """`behind` counts the LDS requests since the last unfinished write. They finish in order."""
    if instruction.startswith(("ds_write", "ds_store")):
        return 0
    if behind is None:
        return None
    if wait := re.search(r"lgkmcnt\((\d+)\)|_dscnt (\w+)", instruction):
        return None if int(wait[1] or wait[2], 0) % _LONGEST_QUEUE <= behind else behind
    return min(behind + instruction.startswith("ds_"), _LONGEST_QUEUE)


def misses_a_wait(assembly: str) -> bool:
    """Return whether some path reaches a barrier with an LDS write unfinished."""
    code = re.findall(r"^\.LBB\w+|(?<=^\t)(?:s|ds)_[^;\n]*", assembly, re.MULTILINE)
    labels = {line: at for at, line in enumerate(code) if line.startswith(".")}

    def successors(at: int, behind: int | None) -> Iterator[tuple[int, int | None]]:
        name, *operands = code[at].split()
        if name.startswith(("s_branch", "s_cbranch")):
            yield labels[operands[0]], behind
        if name not in ("s_branch", "s_endpgm"):
            yield at + 1, _after(code[at], behind)

    return any(
        behind is not None and code[at].split()[0] in ("s_barrier", "s_barrier_signal")
        for at, behind in reachable(len(code), None, successors)
    )
