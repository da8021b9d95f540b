"""Puts ckq's kernels in the place of an unquantized MoE gate and of vLLM's softmax top k.

vLLM builds a pluggable layer's replacement for every model of the process. So these differ from the
stock layers only in a model that ckq serves.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_ckq.ops import router
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.settings import serves_neighbours


def _is_ours() -> bool:
    from vllm_ckq.plugin.config.base import CkqConfigBase  # That package imports this module.

    config = getattr(vllm.get_current_vllm_config_or_none(), "quant_config", None)
    return isinstance(config, CkqConfigBase) and serves_neighbours()


class CkqGateMethod(vllm.UnquantizedLinearMethod):
    """The stock method, with another kernel for few tokens."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the router's logits."""
        if router.has_logits_kernel(x, layer.weight):
            return router.logits(x, layer.weight, bias)
        y: Tensor = super().apply(layer, x, bias)
        return y


class CkqGateLinear(vllm.GateLinear):
    """vLLM's own kernels for fp32 logits keep their precedence over the method."""

    quant_method: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if type(self.quant_method) is vllm.UnquantizedLinearMethod and _is_ours():
            self.quant_method = CkqGateMethod()


class CkqRouter(vllm.FusedTopKRouter):
    """The router without groups or a bias."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.has_kernel = self.scoring_func == "softmax" and _is_ours()

    def _compute_routing(
        self, x: Tensor, logits: Tensor, indices_type: torch.dtype | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """vLLM converts the ids, if the experts want another type."""
        routes: tuple[Tensor, Tensor]
        if self.has_kernel and self.top_k <= logits.shape[1] <= router.MOST_EXPERTS:
            padding = vllm.get_moe_padding_mask(len(logits))
            routes = router.top_k(logits, self.top_k, self.renormalize, padding)
        else:
            routes = super()._compute_routing(x, logits, indices_type, **options)
        return routes


def install() -> None:
    """Replace both layers, unless a plugin has done so already."""
    for stock, own in (vllm.GateLinear, CkqGateLinear), (vllm.FusedTopKRouter, CkqRouter):
        if vllm.maybe_get_oot_by_class(stock) is stock:
            stock.register_oot(own)
