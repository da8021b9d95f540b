"""The order of x for act-order experts. That of `down` needs none: gate and up rows take it."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ckq.formats.order import Sorting
from vllm_ckq.plugin.sorter import Sorter


def input_order(sorter: Sorter, groups: Tensor) -> tuple[list[list[Sorting]], Tensor]:
    """Return the sorting of each matrix of each expert, and the columns of x that experts take.

    `groups` is [experts, matrices, hidden]. The columns have one row if all experts share it. Where
    gate and up disagree, they take x twice over, and each is zero on the other's copy.
    """
    count, matrices, _ = groups.shape
    if sorter.shortcut("gate and up share an order", bool((groups == groups[:, :1]).all())):
        by_matrix = [sorter.sort(groups[:, 0])] * matrices
    else:
        both = sorter.sort(groups.flatten(0, 1))
        pairs = [gate.beside(up) for gate, up in zip(both[::2], both[1::2], strict=True)]
        by_matrix = [list(side) for side in zip(*pairs, strict=True)]
    shared = sorter.shortcut("experts share an order", bool((groups == groups[:1]).all()))
    columns = [sorting.columns for sorting in by_matrix[0][: 1 if shared else count]]
    return by_matrix, torch.stack(columns).int()


def feature_places(inner: list[Sorting]) -> Tensor:
    """Return where each expert's `down` has each of this rank's intermediate features."""
    real = [torch.nonzero(sorting.real)[:, 0] for sorting in inner]
    places = [own[s.columns[own].argsort()] for own, s in zip(real, inner, strict=True)]
    return torch.stack(places).int()


def by_slot(rows: Tensor, ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Return the row of each slot's expert. A slot without an expert here takes any."""
    known = ids.clamp(0, len(rows if expert_map is None else expert_map) - 1)
    return rows[known if expert_map is None else expert_map[known]]


def in_order(
    block: Callable[[Tensor, Tensor, Tensor], Tensor],
    columns: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
) -> Tensor:
    """Return `block(x, ids, weights)` for experts that take these columns of x.

    Where experts differ, each turn of a token at an expert becomes a token of its own.
    """
    (m, hidden), top_k = x.shape, ids.shape[1]
    if len(columns) == 1:
        y = block(x.index_select(1, columns[0]), ids, weights)
    else:
        orders = by_slot(columns, ids, expert_map)
        slots = x[:, None].expand(m, top_k, hidden).gather(2, orders).flatten(0, 1)
        y = block(slots, ids.reshape(-1, 1), weights.reshape(-1, 1)).unflatten(0, (m, top_k)).sum(1)
    return y[:, -hidden:].contiguous()
