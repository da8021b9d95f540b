"""The pass that joins ckq's linear layers with their neighbours, in Inductor's graphs."""

import re
from pathlib import Path

from torch._inductor import config as inductor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.fusion.linears import apart, join_linears
from vllm_ckq.plugin.fusion.nodes import LINEAR
from vllm_ckq.plugin.fusion.rotations import join_rotations
from vllm_ckq.plugin.settings import serves_neighbours

__all__ = ["Fusion", "apart", "expects_activation", "install"]

# Shared experts and vision towers run outside the compiled graph, where pairs would cost a copy.
_DECODER_MLP = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\.(mlp|feed_forward)\.gate_up_proj")
_FILES = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))


class Fusion(CustomGraphPass):
    """It leaves alone any graph without one of ckq's linear layers."""

    def __call__(self, graph: Graph) -> None:
        """Rewrite one piece of the model."""
        if graph.find_nodes(op="call_function", target=LINEAR):
            join_rotations(graph)
            join_linears(graph)

    def uuid(self) -> bytes:
        """Return a key for the compile caches, which changes with this package."""
        return get_hash_for_files(_FILES)


def install() -> bool:
    """Turn the pass on, where it serves. Return whether it will see the model being built.

    vLLM's own list of passes comes too late for models that it runs through Transformers: they
    copy it before they build a layer.
    """
    config = vllm.get_current_vllm_config()
    compiling = config.compilation_config
    if (compiling.mode, compiling.backend) != (vllm.CompilationMode.VLLM_COMPILE, "inductor"):
        return False
    if not serves_neighbours():
        return False
    inductor.post_grad_custom_pre_pass = inductor.post_grad_custom_pre_pass or Fusion()
    installed = isinstance(inductor.post_grad_custom_pre_pass, Fusion)
    # vLLM's cache has its own key, and a graph for paired weights is wrong on others.
    config.additional_config["ckq_fusion"] = installed and Fusion().uuid().hex()
    return installed


def expects_activation(prefix: str) -> bool:
    """Return whether the pass is likely to find one right after this layer."""
    has_adapters = vllm.get_current_vllm_config().lora_config is not None
    return not has_adapters and bool(_DECODER_MLP.fullmatch(prefix))
