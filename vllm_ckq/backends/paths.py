"""Follows every path through machine code, for the checks on what a compiler made."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

State = TypeVar("State", bound=Hashable)


def reachable(
    length: int, start: State, successors: Callable[[int, State], Iterable[tuple[int, State]]]
) -> Iterator[tuple[int, State]]:
    """Yield each of `length` instructions' numbers, once for each state that it can be reached in.

    `successors` returns the instructions that may follow one, each with its state.
    """
    visited, paths = set(), [(0, start)]
    while paths:
        at, state = path = paths.pop()
        if path not in visited and at < length:
            visited.add(path)
            yield path
            paths.extend(successors(at, state))
