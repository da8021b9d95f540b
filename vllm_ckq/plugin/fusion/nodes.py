"""Reading and rewriting the nodes of Inductor's graphs."""

import operator
from typing import Any

import torch
from torch.fx import Node

import vllm_ckq.ops.fused  # noqa: F401  It defines the operators.

LINEAR = torch.ops.ckq.linear.default
RESHAPES = torch.ops.aten.view.default, torch.ops.aten.reshape.default


def value(node: Any) -> Any:
    """Return the node's fake tensor."""
    return node.meta["val"]


def _keeps_rows(node: Node) -> bool:
    return node.target in RESHAPES and value(node).shape[-1] == value(node.args[0]).shape[-1]


def unreshaped(node: Any) -> Node:
    """Return the node before any reshapes that only regroup the leading dimensions."""
    return unreshaped(node.args[0]) if _keeps_rows(node) else node


def last_reshape(node: Node) -> Node:
    """Follow a value for as long as such a reshape is its only reader."""
    readers = list(node.users)
    return last_reshape(readers[0]) if len(readers) == 1 and _keeps_rows(readers[0]) else node


def call_of(target: Any, first: Node, *others: Any) -> Node:
    """Insert a call, with the shapes that Inductor expects each node to have."""
    node = first.graph.call_function(target, (first, *others))
    values: Any = torch.fx.map_arg(node.args, value)
    with (values[0][0] if target is operator.getitem else values[0]).fake_mode:
        node.meta["val"] = target(*values)
    return node


def replace(old: Node | None, call: Node, index: int) -> None:
    """Put one of a call's results in a node's place. Only the number of tokens is not known yet."""
    if old is not None:
        shape = [size if isinstance(size, int) else -1 for size in value(old).shape]
        result = call_of(operator.getitem, call, index)
        new = call_of(torch.ops.aten.reshape.default, result, shape)
        old.replace_all_uses_with(new, lambda reader: reader > new)  # The call replaces the rest.


def is_vector(node: Any, size: int, dtype: torch.dtype) -> bool:
    """Return whether it is such an input of the graph, which kernels may read ahead of time."""
    if not isinstance(node, Node) or node.op != "placeholder":
        return False
    tensor = value(node)
    return bool((tensor.shape, tensor.dtype) == ((size,), dtype) and tensor.is_contiguous())
