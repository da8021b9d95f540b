"""LoRA on routed experts. ckq computes the two products, and vLLM's kernels the adapter's deltas.

The adapter has the checkpoint's order, so its deltas never meet ckq's sorted or padded columns.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.backends.moe import Between, Routes, activate
from vllm_ckq.glu import Glu
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.expert_support import is_interleaved


class CkqLoraExperts(vllm.LoRAExpertsMixin):
    """One layer's adapters, which vLLM hands over once the model is loaded."""

    consumes_expert_mask = False
    quant_config = vllm.FUSED_MOE_UNQUANTIZED_CONFIG  # vLLM's table of backends reads it.

    def __init__(self, config: Any, glu: Glu, weight_on_input: bool) -> None:
        self.moe_config, self._glu, self._weight_on_input = config, glu, weight_on_input
        count, hidden = config.num_local_experts, config.hidden_dim
        self._width = width = config.intermediate_size_per_partition
        # vLLM chooses its tiles by the shapes that unquantized experts would have.
        shapes = {"w1": (count, 2 * width, hidden), "w2": (count, hidden, width)}
        self._matrices = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}

    def router_weight_application(self) -> None:
        """Only vLLM's own forward pass reads that."""

    @property
    def in_use(self) -> bool:
        """Whether a token of this batch has an adapter. vLLM keeps graphs for either case."""
        context = self._lora_context
        return bool(context and not context.punica_wrapper.token_mapping_meta.no_lora_flag_cpu)

    def run(
        self, block: Callable[[Between], Tensor], x: Tensor, routes: Routes, places: Tensor
    ) -> Tensor:
        """Return the block's output with each token's adapter applied.

        `places` [slots or 1, this rank's features] says where the block has each feature.
        """
        (m, top_k), (ids, weights, table) = routes.ids.shape, routes
        shared = {"num_tokens": m, "top_k_num": top_k, **self._matrices}
        context, width, features = self._lora_context, self._width, places.shape[1]
        places = places.expand(m * top_k, -1)
        up_delta, down_delta = x.new_zeros(m, top_k, 2 * width), x.new_zeros(m, top_k, x.shape[1])
        routing = {"topk_ids": ids, "topk_weights": weights, "expert_map": table}
        order, experts, counts, adapters = self.apply_w13_lora(
            context, y=up_delta, x=x, **routing, **shared
        )
        if self._weight_on_input:
            up_delta *= weights[..., None]
            weights = torch.ones_like(weights)
        interleaved = is_interleaved(self.moe_config)
        deltas = up_delta.view(-1, width, 2) if interleaved else up_delta.view(-1, 2, width).mT

        def between(pairs: Tensor) -> Tensor:
            own = pairs.gather(1, places[..., None].expand(-1, -1, 2)).float()
            h = activate(self._glu, own.add_(deltas[:, :features])).to(x.dtype)
            self.apply_w2_lora(
                context,
                y=down_delta,
                x=pad(h, (0, width - features)) if features < width else h.contiguous(),
                topk_weights=weights,
                sorted_token_ids_lora=order,
                expert_ids_lora=experts,
                num_tokens_post_padded_lora=counts,
                token_lora_mapping=adapters,
                **shared,
            )
            return h.new_zeros(pairs.shape[:2]).scatter_(1, places, h)

        return block(between).add_(down_delta.sum(1, dtype=torch.float32))


class LoraKernel(vllm.FusedMoEKernel):
    """What vLLM's LoRA layer demands of a method. That layer then calls this in its place."""

    def __init__(self, layer: Any, adapters: CkqLoraExperts, device: torch.device) -> None:
        self.impl = vllm.FusedMoEKernelModularImpl(
            vllm.MoEPrepareAndFinalizeNoDPEPModular(), adapters
        )
        self._layer, self._method = layer, layer.quant_method
        for name in ("w13_weight", "w2_weight"):  # It reads these, and puts adapters beside them.
            if not hasattr(layer, name):
                setattr(layer, name, torch.empty(0, device=device))

    def supports_deferred_moe_finalize(self) -> bool:
        """The output is always summed."""
        return False

    def apply(
        self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object
    ) -> Tensor:
        """Return what the layer's own method does."""
        y: Tensor = self._method.apply(
            self._layer, hidden_states, topk_weights, topk_ids, None, None
        )
        return y
