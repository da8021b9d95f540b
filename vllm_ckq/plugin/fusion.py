"""The pass that joins ckq's linear layers with their neighbours, in vLLM's compiled graphs.

    add, norm -> linear -> gates and ups apart -> activation     becomes one `ckq::fused_linear`

vLLM's other passes run first, so a norm that one of them has taken stays as it is.
"""

import functools
import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from torch.nn.functional import gelu, silu

import vllm_ckq.ops.fused  # noqa: F401  It defines the operators.
from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.method import logger
from vllm_ckq.target import Target

_LINEAR, _FUSED = torch.ops.ckq.linear.default, torch.ops.ckq.fused_linear.default
_FUNCTIONS: dict[str, Any] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
_WIDEST_NORM = 2**14
# Shared experts and vision towers run outside the compiled graph, where pairs would cost a copy.
_DECODER_MLP = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\.(mlp|feed_forward)\.gate_up_proj")


def apart(pairs: Tensor) -> Tensor:
    """Turn columns that are gates and ups in turn into all gates, and then all ups."""
    return torch.cat([pairs[..., 0::2], pairs[..., 1::2]], -1)


def _activation(function: str, pairs: Tensor) -> Tensor:
    """Spell it as vLLM does."""
    both, width = apart(pairs), pairs.shape[-1] // 2
    y: Tensor = _FUNCTIONS[function](both[..., :width]) * both[..., width:]
    return y


def _call(graph: Graph, target: Any, *arguments: Any) -> Node:
    """Insert a call, with the shapes that Inductor expects each node to have."""
    node = graph.call_function(target, arguments)
    values: Any = torch.fx.map_arg(arguments, lambda one: one.meta["val"])
    with graph.find_nodes(op="call_function", target=_LINEAR)[0].meta["val"].fake_mode:
        node.meta["val"] = target(*values)
    return node


def _outputs(graph: Graph, target: Any, *arguments: Any) -> list[Node]:
    both = _call(graph, target, *arguments)
    return [_call(graph, operator.getitem, both, index) for index in range(2)]


def _activation_after(linear: Node) -> tuple[str | None, Node]:
    """Return the function that is the product's only reader, and its last node."""
    pairs = linear.meta["val"]
    in_steps_of_two = [user.args[4:] for user in linear.users] == [(2,), (2,)]
    if in_steps_of_two and pairs.shape[-1] % (2 * ALIGNMENT) == 0:
        for function in _FUNCTIONS:
            with pairs.fake_mode:
                pattern = fwd_only(functools.partial(_activation, function), [pairs])
            for match in SubgraphMatcher(pattern.graph).match(linear.graph):
                if match.placeholder_nodes == [linear]:
                    return function, match.returning_nodes[0]
    return None, linear


def _results(norm: Node) -> list[Node | None]:
    """Return the nodes of the norm and of the sum, where they are read."""
    found = {user.args[1]: user for user in norm.users}
    return [found.get(0), found.get(1)]


def _fits(norm: Node) -> bool:
    """The kernel reads the gain ahead of its turn, so no other may have just computed it."""
    x, residual, gain, _, *partial = norm.args
    if not isinstance(gain, Node) or gain.op != "placeholder" or any(partial) or norm.kwargs:
        return False
    tensors = [node.meta["val"] for node in (x, residual, gain) if isinstance(node, Node)]
    k = tensors[2].shape[0]
    alike = len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].element_size() == 2
    same_shape = str(tensors[0].shape) == str(tensors[1].shape)
    return alike and same_shape and k % ALIGNMENT == 0 and k <= _WIDEST_NORM


def _fuse_linear(linear: Node, norms: list[Node]) -> None:
    graph, (x, *operands) = linear.graph, linear.args
    function, last = _activation_after(linear)
    assert isinstance(x, Node)
    norm = next((one for one in norms if _results(one)[0] is x and len(x.users) == 1), None)
    total = _results(norm)[1] if norm else None
    if total and any(reader < linear for reader in total.users):
        norm = total = None
    if not (function or norm):
        return
    inputs = norm.args[:4] if norm else (x, None, None, 0.0)
    with graph.inserting_before(linear):
        y, new_total = _outputs(graph, _FUSED, *inputs, function, *operands)
    last.replace_all_uses_with(y)
    if norm:
        norms.remove(norm)
    if total:
        total.replace_all_uses_with(new_total)


def _replace_norm(norm: Node) -> None:
    with norm.graph.inserting_before(norm):
        both = _call(norm.graph, torch.ops.ckq.add_norm.default, *norm.args[:4])
    norm.replace_all_uses_with(both)


class Fusion(vllm.InductorPass):
    """vLLM removes the nodes that this leaves unread."""

    def __call__(self, graph: Graph) -> None:
        """Rewrite one piece of the model."""
        find = functools.partial(graph.find_nodes, op="call_function")
        norms = list(filter(_fits, find(target=torch.ops.vllm_ir.fused_add_rms_norm.default)))
        after_ours = {norm for norm in norms if getattr(norm.args[0], "target", None) is _LINEAR}
        for linear in find(target=_LINEAR):
            _fuse_linear(linear, norms)
        for norm in after_ours.intersection(norms):
            _replace_norm(norm)
        for node in find(target=_FUSED):
            parts = "a norm" * (node.args[1] is not None), node.args[4]
            logger.info_once("ckq fuses %s into linear layers", " and ".join(filter(None, parts)))

    def uuid(self) -> str:
        """Return a key for the compile cache, which changes with this file."""
        return str(self.hash_source(Path(__file__).read_text()))


def install() -> bool:
    """Add the pass to the model being built, where it was measured. Return whether it is there."""
    config = vllm.get_current_vllm_config()
    compiling = config.compilation_config
    if (compiling.mode, compiling.backend) != (vllm.CompilationMode.VLLM_COMPILE, "inductor"):
        return False
    if Target.of(config.device_config.device).sm != 90:
        return False
    passes = compiling.inductor_compile_config  # It has room for one, and the user's comes first.
    return isinstance(passes.setdefault(vllm.current_platform.pass_key, Fusion()), Fusion)


def expects_activation(prefix: str) -> bool:
    """Return whether the pass is likely to find one right after this layer."""
    has_adapters = vllm.get_current_vllm_config().lora_config is not None
    return not has_adapters and bool(_DECODER_MLP.fullmatch(prefix))
