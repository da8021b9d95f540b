"""The pass that joins ckq's linear layers with their neighbours, in Inductor's graphs.

    add, norm -> act-order gather -> linear -> gates and ups apart -> activation

As much of that as a graph has becomes one `ckq::fused_linear`. A norm after an all-reduce is left
to vLLM, which can fuse those two.
"""

import functools
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.nn.functional import gelu, silu

import vllm_ckq.ops.fused  # noqa: F401  It defines the operators.
from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.ops.product import ACTIVATION_DTYPES
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.method import logger
from vllm_ckq.target import Target

_LINEAR, _FUSED = torch.ops.ckq.linear.default, torch.ops.ckq.fused_linear.default
_FUNCTIONS: dict[str, Any] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
_aten = torch.ops.aten
_RESHAPES = _aten.view.default, _aten.reshape.default
_WIDEST = 2**14  # features in a norm
# Shared experts and vision towers run outside the compiled graph, where pairs would cost a copy.
_DECODER_MLP = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\.(mlp|feed_forward)\.gate_up_proj")


def apart(pairs: Tensor) -> Tensor:
    """Turn columns that are gates and ups in turn into all gates, and then all ups."""
    return torch.cat([pairs[..., 0::2], pairs[..., 1::2]], -1)


def _activation(function: str, both: Tensor) -> Tensor:
    """Spell it as vLLM does."""
    width = both.shape[-1] // 2
    y: Tensor = _FUNCTIONS[function](both[..., :width]) * both[..., width:]
    return y


def _value(node: Any) -> Any:
    return node.meta["val"]


def _keeps_rows(node: Node) -> bool:
    """Return whether it is a reshape that only regroups the leading dimensions."""
    return node.target in _RESHAPES and _value(node).shape[-1] == _value(node.args[0]).shape[-1]


def _unreshaped(node: Any) -> Node:
    return _unreshaped(node.args[0]) if _keeps_rows(node) else node


def _last_reshape(node: Node) -> Node:
    """Follow a value for as long as such a reshape is its only reader."""
    readers = list(node.users)
    return _last_reshape(readers[0]) if len(readers) == 1 and _keeps_rows(readers[0]) else node


def _call(target: Any, first: Node, *others: Any) -> Node:
    """Insert a call, with the shapes that Inductor expects each node to have."""
    node = first.graph.call_function(target, (first, *others))
    values: Any = torch.fx.map_arg(node.args, _value)
    with (values[0][0] if target is operator.getitem else values[0]).fake_mode:
        node.meta["val"] = target(*values)
    return node


def _replace(old: Node | None, call: Node, index: int) -> None:
    """Put one of a call's results in a node's place. Only the number of tokens is not known yet."""
    if old is not None:
        shape = [size if isinstance(size, int) else -1 for size in _value(old).shape]
        result = _call(operator.getitem, call, index)
        new = _call(_aten.reshape.default, result, shape)
        old.replace_all_uses_with(new, lambda reader: reader > new)  # The call replaces the rest.


def _match(function: Any, source: Node) -> Node | None:
    """Return the node that holds `function(source)`, if nothing else reads the steps to it."""
    with _value(source).fake_mode:
        pattern = fwd_only(function, [_value(source)])
    matches = SubgraphMatcher(pattern.graph).match(source.graph)
    return next((m.returning_nodes[0] for m in matches if m.placeholder_nodes == [source]), None)


def _activation_after(linear: Node) -> tuple[str | None, Node]:
    """Return the function that is the product's only reader, and its last node."""
    in_steps_of_two = [reader.args[4:] for reader in linear.users] == [(2,), (2,)]
    fits = in_steps_of_two and _value(linear).shape[-1] % (2 * ALIGNMENT) == 0
    if fits and (both := _match(apart, linear)) and len((both := _last_reshape(both)).users) == 2:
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
            if total.target is _aten.add.Tensor and not total.kwargs:
                yield _Norm((*total.args, *node.args[1:3]), node, total)


def _fits(norm: _Norm) -> bool:
    """The kernel reads the gain ahead of its turn, so no other may have just computed it."""
    nodes = norm.inputs[:3]
    if not all(isinstance(node, Node) for node in nodes) or nodes[2].op != "placeholder":
        return False
    if any("all_reduce" in str(_unreshaped(node).target) for node in nodes):
        return False
    x, residual, gain = map(_value, nodes)
    alike = x.dtype == residual.dtype == gain.dtype and str(x.shape) == str(residual.shape)
    k, sized = x.shape[-1], sum(not isinstance(size, int) for size in x.shape) < 2
    one_row = gain.shape == (k,) and gain.is_contiguous() and not k % ALIGNMENT and k <= _WIDEST
    return alike and sized and one_row and x.dtype in ACTIVATION_DTYPES


def _join(linear: Node, norm: _Norm | None, columns: Any = None) -> None:
    function, last = _activation_after(linear)
    if function or norm:
        x, *operands = linear.args
        inputs = norm.inputs if norm else (x, None, None, 0.0)
        with linear.graph.inserting_before(linear):
            call = _call(_FUSED, *inputs, columns, function, *operands)
            _replace(last, call, 0)
            _replace(norm.total if norm else None, call, 1)
        parts = filter(None, ["a norm" if norm else None, function])
        logger.info_once("ckq fuses %s into linear layers", " and ".join(parts))


def _only_reader(node: Node | None, target: Any) -> Node | None:
    readers = list(_last_reshape(node).users) if node else []
    return readers[0] if len(readers) == 1 and readers[0].target is target else None


def _absorb(norm: _Norm) -> None:
    """Join the norm with its reader, or else let it at least start early after one of ours."""
    gather = _only_reader(norm.normed, torch.ops.ckq.gather.default)
    if gather and _value(gather).shape[-1] != _value(norm.normed).shape[-1]:
        gather = None
    linear = _only_reader(gather or norm.normed, _LINEAR)
    waiting = [node for node in norm.total.users if node is not norm.normed] if norm.total else []
    if linear and all(node > linear for node in waiting):
        _join(linear, norm, gather.args[1] if gather else None)
    elif any(_unreshaped(node).target is _LINEAR for node in norm.inputs[:2]):
        results = [node for node in (norm.normed, norm.total) if node]
        with results[0].graph.inserting_before(min(results)):
            call = _call(torch.ops.ckq.add_norm.default, *norm.inputs)
            _replace(norm.normed, call, 0)
            _replace(norm.total, call, 1)


class Fusion(CustomGraphPass):
    """It leaves alone any graph without one of ckq's linear layers."""

    def __call__(self, graph: Graph) -> None:
        """Rewrite one piece of the model."""
        linears = functools.partial(graph.find_nodes, op="call_function", target=_LINEAR)
        if not linears():
            return
        for norm in _norms(graph):  # Each is found after those before it have been replaced.
            if _fits(norm):
                _absorb(norm)
        graph.eliminate_dead_code()
        for linear in linears():
            _join(linear, None)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        """Return a key for the compile caches, which changes with this file."""
        return get_hash_for_files((__file__,))


def install() -> bool:
    """Turn the pass on, where it was measured. Return whether it will see the model being built.

    vLLM's own list of passes comes too late for models that it runs through Transformers: they
    copy it before they build a layer.
    """
    config = vllm.get_current_vllm_config()
    compiling = config.compilation_config
    if (compiling.mode, compiling.backend) != (vllm.CompilationMode.VLLM_COMPILE, "inductor"):
        return False
    if Target.of(config.device_config.device).sm != 90:
        return False
    inductor.post_grad_custom_pre_pass = inductor.post_grad_custom_pre_pass or Fusion()
    config.additional_config["ckq_fusion"] = Fusion().uuid().hex()  # vLLM's cache has its own key.
    return isinstance(inductor.post_grad_custom_pre_pass, Fusion)


def expects_activation(prefix: str) -> bool:
    """Return whether the pass is likely to find one right after this layer."""
    has_adapters = vllm.get_current_vllm_config().lora_config is not None
    return not has_adapters and bool(_DECODER_MLP.fullmatch(prefix))
