"""Joins a linear layer with what comes before and after it.

    add, norm -> act-order gather -> linear -> gates and ups apart -> activation

As much of that as a graph has becomes one `ckq::fused_linear`. A norm after an all-reduce is left
to vLLM, which can fuse those two.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.nn.functional import gelu, silu

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.ops.product import ACTIVATION_DTYPES
from vllm_ckq.plugin.fusion.nodes import (
    LINEAR,
    call_of,
    is_vector,
    last_reshape,
    replace,
    unreshaped,
    value,
)
from vllm_ckq.plugin.method import logger

_FUNCTIONS: dict[str, Any] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
_WIDEST = 2**14  # features in a norm


def apart(pairs: Tensor) -> Tensor:
    """Turn columns that are gates and ups in turn into all gates, and then all ups."""
    return torch.cat([pairs[..., 0::2], pairs[..., 1::2]], -1)


def _activation(function: str, both: Tensor) -> Tensor:
    """Spell it as vLLM does."""
    width = both.shape[-1] // 2
    y: Tensor = _FUNCTIONS[function](both[..., :width]) * both[..., width:]
    return y


def _match(function: Any, source: Node) -> Node | None:
    """Return the node that holds `function(source)`, if nothing else reads the steps to it."""
    with value(source).fake_mode:
        pattern = fwd_only(function, [value(source)])
    matches = SubgraphMatcher(pattern.graph).match(source.graph)
    return next((m.returning_nodes[0] for m in matches if m.placeholder_nodes == [source]), None)


def _activation_after(linear: Node) -> tuple[str | None, Node]:
    """Return the function that is the product's only reader, and its last node."""
    in_steps_of_two = [reader.args[4:] for reader in linear.users] == [(2,), (2,)]
    fits = in_steps_of_two and value(linear).shape[-1] % (2 * ALIGNMENT) == 0
    if fits and (both := _match(apart, linear)) and len((both := last_reshape(both)).users) == 2:
        for function in _FUNCTIONS:
            if last := _match(functools.partial(_activation, function), both):
                return function, last
    return None, linear


class _Norm(NamedTuple):
    """The arguments of `ckq::add_norm`, and the nodes of its results where they are read."""

    inputs: tuple[Any, ...]
    normed: Node | None
    total: Node | None


def _norms(graph: Graph) -> Iterator[_Norm]:
    """vLLM's own models have one node for it, and those of Transformers two."""
    for node in graph.nodes:
        if node.kwargs:
            continue
        if node.target is torch.ops.vllm_ir.fused_add_rms_norm.default and not any(node.args[4:]):
            results = {reader.args[1]: reader for reader in node.users}
            yield _Norm(node.args[:4], results.get(0), results.get(1))
        elif node.target is torch.ops.vllm_ir.rms_norm.default and not any(node.args[3:]):
            total = node.args[0]
            if total.target is torch.ops.aten.add.Tensor and not total.kwargs:
                yield _Norm((*total.args, *node.args[1:3]), node, total)


def _fits(norm: _Norm) -> bool:
    *terms, gain, _ = norm.inputs
    if not all(isinstance(node, Node) for node in terms):
        return False
    if any("all_reduce" in str(unreshaped(node).target) for node in terms):
        return False
    x, residual = map(value, terms)
    alike = x.dtype == residual.dtype and str(x.shape) == str(residual.shape)
    k, sized = x.shape[-1], sum(not isinstance(size, int) for size in x.shape) < 2
    one_row = is_vector(gain, k, x.dtype) and not k % ALIGNMENT and k <= _WIDEST
    return alike and sized and one_row and x.dtype in ACTIVATION_DTYPES


def _join(linear: Node, norm: _Norm | None, columns: Any = None) -> None:
    function, last = _activation_after(linear)
    if function or norm:
        x, *operands = linear.args
        inputs = norm.inputs if norm else (x, None, None, 0.0)
        with linear.graph.inserting_before(linear):
            call = call_of(
                torch.ops.ckq.fused_linear.default, *inputs, columns, function, *operands
            )
            replace(last, call, 0)
            replace(norm.total if norm else None, call, 1)
        parts = filter(None, ["a norm" if norm else None, function])
        logger.info_once("ckq fuses %s into linear layers", " and ".join(parts))


def _only_reader(node: Node | None, target: Any) -> Node | None:
    readers = list(last_reshape(node).users) if node else []
    return readers[0] if len(readers) == 1 and readers[0].target is target else None


def _absorb(norm: _Norm) -> None:
    """Join the norm with its reader, or else let it at least start early after one of ours."""
    gather = _only_reader(norm.normed, torch.ops.ckq.gather.default)
    if gather and value(gather).shape[-1] != value(norm.normed).shape[-1]:
        gather = None
    linear = _only_reader(gather or norm.normed, LINEAR)
    waiting = [node for node in norm.total.users if node is not norm.normed] if norm.total else []
    if linear and all(node > linear for node in waiting):
        _join(linear, norm, gather.args[1] if gather else None)
    elif any(unreshaped(node).target is LINEAR for node in norm.inputs[:2]):
        results = [node for node in (norm.normed, norm.total) if node]
        with results[0].graph.inserting_before(min(results)):
            call = call_of(torch.ops.ckq.add_norm.default, *norm.inputs)
            replace(norm.normed, call, 0)
            replace(norm.total, call, 1)


def join_linears(graph: Graph) -> None:
    """Rewrite every linear layer that has such neighbours."""
    for norm in _norms(graph):  # Each is found after those before it have been replaced.
        if _fits(norm):
            _absorb(norm)
    graph.eliminate_dead_code()
    for linear in graph.find_nodes(op="call_function", target=LINEAR):
        _join(linear, None)
    graph.eliminate_dead_code()
