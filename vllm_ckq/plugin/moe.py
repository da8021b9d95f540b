"""The MoE method. vLLM's runner calls the router, runs shared experts and sums over the ranks."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_ckq.backends.moe import Between, Routes
from vllm_ckq.formats import Scheme
from vllm_ckq.formats.order import Sorting
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.layouts.experts import PreshuffledExperts
from vllm_ckq.ops.moe import moe, unfused_moe, warm_up_moe, warm_up_unfused_moe
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.expert_lora import CkqLoraExperts, LoraKernel
from vllm_ckq.plugin.expert_order import by_slot, feature_places, in_order, input_order
from vllm_ckq.plugin.expert_parameters import BIAS, STEMS, ExpertShard
from vllm_ckq.plugin.expert_support import glu_of, is_interleaved, share_of
from vllm_ckq.plugin.expert_weights import preshuffled
from vllm_ckq.plugin.loading import naming_non_finite
from vllm_ckq.plugin.method import CkqMethod, layout_of


class CkqMoEMethod(CkqMethod, vllm.FusedMoEMethodBase):
    """Loads one layer's routed experts, preshuffles them in place, and computes them."""

    def __init__(self, prefix: str, scheme: Scheme, config: Any) -> None:
        if scheme.is_4_bit or scheme.is_mx:  # Their expert kernels take x in 16 bits alone.
            scheme = replace(scheme, activations=None)
        CkqMethod.__init__(self, prefix, scheme)
        vllm.FusedMoEMethodBase.__init__(self, config)
        self.adapters: CkqLoraExperts | None = None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any
    ) -> tuple[int, int]:
        """Return the sizes that vLLM gives to adapters, which must hold the widest share."""
        inner = intermediate_size_per_partition
        if self.moe.is_lora_enabled:
            inner = len(share_of(self.moe, self.scheme, 0))
        sizes: tuple[int, int] = super().maybe_roundup_sizes(hidden_size, inner, *others)
        return sizes

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Register the parameters that vLLM loads the checkpoint into."""
        config = self.moe
        self.dtype = params_dtype
        self.options: dict[str, Any] = self.settings | {
            "glu": glu_of(config),
            "weight_on_input": layer.apply_router_weight_on_input,
            "activations": self.scheme.activations,
        }
        if is_interleaved(config):
            ways, ups, downs = 2, {"gpt_oss_w13": "gate_up_proj"}, {"gpt_oss_w2": "down_proj"}
        else:
            ups = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name}
            ways, downs = 1, {"w2": layer.ckpt_down_proj_name}
        inner, whole = config.intermediate_size, range(hidden_size)
        columns = share_of(config, self.scheme, config.tp_rank)
        rows = range(ways * columns.start, ways * columns.stop)
        shard_of = functools.partial(ExpertShard, self.scheme, num_experts, config.has_bias)
        self.shards = (
            shard_of(STEMS[0], ups, ways * inner, hidden_size, rows, whole),
            shard_of(STEMS[1], downs, hidden_size, inner, whole, columns),
        )
        for shard in self.shards:
            shard.register(layer, self.prefix, params_dtype)
        self.sorters = [self._sorter(shard.full_k, shard.columns) for shard in self.shards]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read that config."""

    def _sortings(
        self, layer: Any
    ) -> tuple[list[list[Sorting]] | None, Tensor | None, list[Sorting] | None]:
        """Return those of gate and up, the columns of x, and those of down. None is in order."""
        (first, second), (up, down) = self.shards, self.sorters
        if up is None or down is None:
            return None, None, None
        up_groups = up.groups(first.read_groups(layer, up.name))
        down_groups = down.groups(second.read_groups(layer, down.name))
        outer, columns = (None, None) if up_groups is None else input_order(up, up_groups)
        return outer, columns, None if down_groups is None else down.sort(down_groups[:, 0])

    def _names(self, shard: ExpertShard) -> list[str | None]:
        """Return the parameters that hold a preshuffled matrix's words, scales, zeros and bias."""
        scheme = self.scheme
        parts = scheme.values, scheme.scales, scheme.zeros, BIAS if shard.has_bias else None
        return [None if part is None else shard.stem + part.name for part in parts]

    def process_weights_after_loading(self, layer: Any) -> None:
        """Preshuffle the experts and compile their kernels."""
        loaded = itertools.chain.from_iterable(shard.tensors(layer) for shard in self.shards)
        with self._naming_the_layer():
            outer, columns, inner = self._sortings(layer)
            with naming_non_finite(loaded):
                experts = preshuffled(layer, self.shards, outer, inner, self.dtype)
            self._hold_layout(self.dtype, experts.gate_up, experts.down)
        self.order_name = None
        if columns is not None and self.scheme.order:
            self.order_name = STEMS[0] + self.scheme.order.name
            vllm.replace_parameter(layer, self.order_name, columns)
        halves = (experts.gate_up, experts.gate_up_bias), (experts.down, experts.down_bias)
        self.layouts = [
            (self._names(s), layout_of(w)) for s, (w, _) in zip(self.shards, halves, strict=True)
        ]
        for (names, _), (weight, bias) in zip(self.layouts, halves, strict=True):
            tensors = weight.words, weight.scales, weight.zeros, bias
            for name, tensor in zip(names, tensors, strict=True):
                if name is not None:
                    vllm.replace_parameter(layer, name, tensor)
        width = experts.intermediate if inner else len(self.shards[1].columns)
        own_orders = columns is not None and len(columns) > 1
        top_k = 1 if own_orders else self.moe.experts_per_token
        self._announce(
            f"{experts.count} experts of {width} x {experts.hidden}",
            self.scheme,
            warm_up_moe(experts, self.dtype, top_k, **self.options),
        )
        if self.moe.is_lora_enabled:
            warm_up_unfused_moe(experts, self.dtype, top_k, **self.options)
            self._accept_adapters(layer, inner, experts.device)

    def _accept_adapters(
        self, layer: Any, inner: list[Sorting] | None, device: torch.device
    ) -> None:
        self.places_name = None
        if inner and self.scheme.order:
            self.places_name = STEMS[1] + self.scheme.order.name
            vllm.replace_parameter(layer, self.places_name, feature_places(inner))
        if self.adapters is None:  # They outlast a reload.
            self.adapters = CkqLoraExperts(
                self.moe, self.options["glu"], self.options["weight_on_input"]
            )
            self.moe_kernel = LoraKernel(layer, self.adapters, device)

    def _places(self, layer: Any, experts: PreshuffledExperts, routes: Routes) -> Tensor:
        """Return where each slot's expert has this rank's features. In order, they come last."""
        if self.places_name is None:
            end, count = experts.intermediate, len(self.shards[1].columns)
            return torch.arange(end - count, end, device=experts.device)[None]
        places = getattr(layer, self.places_name).long()
        return by_slot(places, routes.ids.flatten(), routes.expert_map)

    def _experts(self, layer: Any) -> PreshuffledExperts:
        """Gather the tensors anew for each call, since offloading moves them."""
        weights, biases = [], []
        for names, layout in self.layouts:
            held: list[Any] = [None if name is None else getattr(layer, name) for name in names]
            weights.append(PreshuffledWeight(held[0], held[1], held[2], *layout))
            biases.append(held[3])
        return PreshuffledExperts(
            weights[0], weights[1], biases[0], biases[1], self.shards[0].count
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """Return this rank's share of the routed experts' weighted sum."""
        experts = self._experts(layer)
        routes = Routes(topk_ids.contiguous(), topk_weights.float().contiguous(), layer.expert_map)
        if self.adapters is None or not self.adapters.in_use or not len(x):
            return self._output(layer, experts, x, routes, None)
        block = functools.partial(self._output, layer, experts, x, routes)
        return self.adapters.run(block, x, routes, self._places(layer, experts, routes))

    def _output(
        self,
        layer: Any,
        experts: PreshuffledExperts,
        x: Tensor,
        routes: Routes,
        between: Between | None,
    ) -> Tensor:
        table = routes.expert_map

        def block(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            if between is None:
                return moe(tokens, experts, ids, weights, expert_map=table, **self.options)
            own = Routes(ids, weights, table)
            return unfused_moe(tokens, experts, own, between, **self.options)

        if self.order_name is None:
            return block(x, routes.ids, routes.weights)
        return in_order(block, getattr(layer, self.order_name), x, *routes)
