"""Joins the steps between a linear layer and attention.

    linear -> queries and keys -> any norm of each head -> rotary embedding

The last two become one `ckq::rotate`, if they turn the two halves of a whole head.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.ops.product import ACTIVATION_DTYPES
from vllm_ckq.plugin.fusion.nodes import (
    LINEAR,
    RESHAPES,
    call_of,
    is_vector,
    replace,
    unreshaped,
    value,
)
from vllm_ckq.plugin.method import logger


class _Heads(NamedTuple):
    """Some columns of a linear layer's result, and the norm that they pass through."""

    source: Node
    gain: Any = None
    epsilon: Any = 0.0


def _before_reshapes(node: Any) -> Any:
    return _before_reshapes(node.args[0]) if node.target in RESHAPES else node


def _heads(node: Any, size: int) -> _Heads | None:
    found = _Heads(_before_reshapes(node))
    if (norm := found.source).target is torch.ops.vllm_ir.rms_norm.default:
        if norm.kwargs or any(norm.args[3:]):
            return None
        x, gain, epsilon = norm.args[:3]
        if value(x).shape[-1] != size or not is_vector(gain, size, value(x).dtype):
            return None
        found = _Heads(_before_reshapes(x), gain, epsilon)
    if found.source.target is not operator.getitem:
        return None
    split: Any = found.source.args[0]
    is_part = split.target is torch.ops.aten.split_with_sizes.default
    whole_rows = value(node).ndim == 2 and str(value(found.source).shape) == str(value(node).shape)
    return found if is_part and whole_rows and unreshaped(split.args[0]).target is LINEAR else None


def _join(rotation: Any) -> None:
    positions, queries, keys, size, table, by_halves = rotation.args
    first, second, dtype = _heads(queries, size), _heads(keys, size), value(queries).dtype
    if not (first and second and by_halves and dtype in ACTIVATION_DTYPES):
        return
    alike = (first.gain is None, first.epsilon) == (second.gain is None, second.epsilon)
    # The kernel reads these two ahead of its turn.
    given = positions.op == table.op == "placeholder"
    places, rows = value(positions), value(table)
    plain = (places.ndim, places.dtype, rows.dtype) == (1, torch.int64, dtype)
    if alike and given and plain and rows.shape[1] == size and not size % (2 * ALIGNMENT):
        operands = first.source, second.source, first.gain, second.gain, first.epsilon
        with rotation.graph.inserting_before(rotation):
            call = call_of(torch.ops.ckq.rotate.default, *operands, positions, table)
            for reader in list(rotation.users):
                replace(reader, call, reader.args[1])
        logger.info_once("ckq fuses the rotary embedding%s", " and its norms" * bool(first.gain))


def join_rotations(graph: Graph) -> None:
    """Rewrite every rotary embedding that follows one of ckq's linear layers."""
    target = torch.ops.vllm_ir.rotary_embedding.default
    for rotation in graph.find_nodes(op="call_function", target=target):
        if not rotation.kwargs:
            _join(rotation)
    graph.eliminate_dead_code()
