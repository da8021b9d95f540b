"""Finds a miscompilation of Hopper's `wgmma` in machine code.

The instruction reads its register operand some time after it is issued. ptxas is meant to keep
those registers untouched until the wait that follows, and version 12.9 fails to do so around a
loop's back edge. Results are then wrong now and then, under load, which no spot check finds.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator

import triton

from vllm_ckq.backends.paths import reachable

_MOST_BATCHES = 8
InFlight = tuple[frozenset[int], ...]
"""The operand registers of each unfinished batch, oldest first. The last batch is still open."""
_IDLE: InFlight = (frozenset(),)


def overwritten_operands(cubin: bytes) -> list[str]:
    """Return the instructions that can write to a register which a `wgmma` has yet to read."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return find_in_listing(listing)


def _written(instruction: str) -> range:
    found = re.match(r"(\S+) (?:P\w+, )?R(\d+)", instruction)
    if not found:
        return range(0)
    wide = (
        4
        if re.search(r"\.128|M88\.4", found[1])
        else 2
        if re.search(r"\.64|WIDE|CS2R|M88\.2", found[1])
        else 1
    )
    return range(int(found[2]), int(found[2]) + wide)


def _after(instruction: str, batches: InFlight) -> InFlight:
    if product := re.match(r"[HQ]GMMA\S+ R\d+, (?:R(\d+))?", instruction):
        operand = range(int(product[1]), int(product[1]) + 4) if product[1] else range(0)
        batches = (*batches[:-1], batches[-1].union(operand))
        return (*batches, frozenset())[-_MOST_BATCHES:] if "gsb0" in instruction else batches
    if wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
        return batches[-1 - int(wait[1], 16) :]
    return batches


def find_in_listing(listing: str) -> list[str]:
    """Follow every path through nvdisasm's listing of one kernel."""
    code: list[tuple[str, str]] = []
    labels = {}
    for label, predicate, instruction in re.findall(
        r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(@\S+ )?(.*?) ?;", listing, re.MULTILINE
    ):
        if label:
            labels[label] = len(code)
        else:
            code.append((predicate, instruction))

    def successors(at: int, batches: InFlight) -> Iterator[tuple[int, InFlight]]:
        predicate, instruction = code[at]
        if branch := re.match(r"BRA.*(\.L_\w+)", instruction):
            yield labels[branch[1]], batches
        ends_path = (branch and "," not in instruction) or instruction == "EXIT"
        if predicate or not ends_path:
            yield at + 1, _after(instruction, batches)

    found = set()
    for at, batches in reachable(len(code), _IDLE, successors):
        _, instruction = code[at]
        if any(batch.intersection(_written(instruction)) for batch in batches):
            found.add(instruction)
    return sorted(found)
