"""The linear method. It extends no stock method, since model code reads those methods' weights."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from vllm_ckq.activations import ActivationFormat
from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.layouts import PreshuffledWeight, preshuffle
from vllm_ckq.layouts.experts import can_pair, preshuffle_pairs
from vllm_ckq.ops.fused import warm_up_gated
from vllm_ckq.ops.gather import gatherer
from vllm_ckq.ops.linear import linear, warm_up
from vllm_ckq.plugin import fusion
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.linear_order import sorted_runs, stacked
from vllm_ckq.plugin.method import CkqMethod, layout_of
from vllm_ckq.plugin.parameters import Shard, head_loader
from vllm_ckq.plugin.settings import current_settings
from vllm_ckq.weight import QuantizedWeight


@vllm.register_weight_loader_v2_supported_method
class CkqLinearMethod(CkqMethod, vllm.LinearMethodBase):
    """Loads one layer, preshuffles it under the checkpoint's tensor names, and multiplies by it."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Register the parameters that vLLM loads the checkpoint into."""
        is_head = isinstance(layer, vllm.ParallelLMHead)
        if current_settings().activations == "fp8" and self.scheme.is_4_bit and not is_head:
            permitted = self.scheme.activations or ActivationFormat()
            self.scheme = replace(self.scheme, activations=permitted)
        self.shard = Shard(
            self.scheme,
            tuple(output_partition_sizes),
            input_size_per_partition,
            getattr(layer, "org_vocab_size", output_size),  # No checkpoint has a head's padding.
            input_size,
            params_dtype,
        )
        loader = head_loader(layer) if is_head else attributes["weight_loader"]
        self.shard.register(layer, self.prefix, loader)
        self.sorter = self._sorter(input_size, self.shard.columns(layer))
        fuses = fusion.install()
        self.paired = fuses and fusion.expects_activation(self.prefix) and self._can_pair(layer)
        # MLA reads it, and replicated layers lack it.
        layer.input_size_per_partition = input_size_per_partition

    def _can_pair(self, layer: Any) -> bool:
        """Return whether gates and ups may alternate, so that a kernel can activate them."""
        scheme, (inner, *others) = self.scheme, self.shard.outputs
        by_rule = not (scheme.is_mx and self.shard.dtype == torch.float16)
        return others == [inner] and inner % ALIGNMENT == 0 and by_rule and not layer.has_bias

    def _sorted_runs(self, layer: Module) -> list[tuple[QuantizedWeight, Tensor]]:
        """Return weights and the columns of x that each takes, or nothing if x needs no order."""
        if (sorter := self.sorter) is None:
            return []
        if (groups := sorter.groups(self.shard.read_groups(layer, sorter.name)[None])) is None:
            return []
        heights = [height for height in self.shard.outputs if height]
        return sorted_runs(sorter, groups[0], heights, functools.partial(self.shard.read, layer))

    def dequantize_weight(self, layer: Module) -> Tensor:
        """Return the loaded weight, for a layer that vLLM runs in 16 bits instead of with ckq."""
        k = self.shard.k
        with self._naming_the_layer():
            if not (runs := self._sorted_runs(layer)):
                return self.shard.read(layer).dequantize()[:, -k:]
        dense = [(weight.dequantize(), columns) for weight, columns in runs]
        return torch.cat([w.new_zeros(len(w), k).index_add_(1, columns, w) for w, columns in dense])

    def process_weights_after_loading(self, layer: Module) -> None:
        """Preshuffle the weight and compile its kernels."""
        scheme = self.scheme
        with self._naming_the_layer():
            runs = self._sorted_runs(layer)
            whole, self.runs = (
                stacked([w for w, _ in runs]) if runs else (self.shard.read(layer), [])
            )
            self.paired = self.paired and len(runs) < 2 and can_pair(whole)
            weight = preshuffle_pairs(whole) if self.paired else preshuffle(whole)
            self._hold_layout(self.shard.dtype, weight)
            input_scale = self._joint_input_scale(layer)
        if self.sorter is not None and runs:
            orders = torch.stack([columns for _, columns in runs]).int()
            vllm.replace_parameter(layer, self.sorter.name, orders)
            self.gather = gatherer(self.shard.k, orders[0])
        self.element, self.layout = weight.words.dtype, layout_of(weight)
        self.lead = weight.k - self.shard.k
        # MLA recovers this weight by multiplying the identity, which a static scale would round or
        # clip and a dynamic one keeps. It also casts x to the weight's dtype, unless that is int32.
        absorbed = getattr(layer, "is_mla_kv_b_proj", False)
        self.static = None if absorbed else scheme.input_scale
        words = weight.words.view(torch.int32) if absorbed else weight.words
        parts = (scheme.values, scheme.scales, scheme.zeros, scheme.input_scale)
        tensors = (words, weight.scales, weight.zeros, input_scale)
        for part, tensor in zip(parts, tensors, strict=True):
            if part is not None:
                vllm.replace_parameter(layer, part.name, tensor)
        activations, warm = self._activations(layer), warm_up_gated if self.paired else warm_up
        for product in [weight.rows(*run) for run in self.runs] or [weight]:
            kernels = warm(product, self.shard.dtype, activations=activations, **self.settings)
            self._announce(f"{product.n} x {weight.k if runs else self.shard.k}", scheme, kernels)

    def _joint_input_scale(self, layer: Module) -> Tensor | None:
        """Fused matrices share one x. The largest of their scales clips nothing that any kept."""
        if (part := self.scheme.input_scale) is None:
            return None
        scales: Tensor = getattr(layer, part.name).data
        if not (scales.isfinite() & (scales > 0)).all():
            raise ValueError(f"{part.name} must be positive and finite")
        return scales.max().reshape(1)

    def _activations(self, layer: Module) -> ActivationFormat | None:
        if self.static is None:
            return self.scheme.activations
        return ActivationFormat(scale=getattr(layer, self.static.name))

    def apply(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ W.T + bias`."""
        scheme = self.scheme
        words, scales = getattr(layer, scheme.values.name), getattr(layer, scheme.scales.name)
        zeros = None if scheme.zeros is None else getattr(layer, scheme.zeros.name)
        words = words if words.dtype == self.element else words.view(self.element)
        weight = PreshuffledWeight(words, scales, zeros, *self.layout)
        options: dict[str, Any] = {"activations": self._activations(layer), **self.settings}
        if self.sorter is not None and self.runs:
            y = self._apply_sorted(x, getattr(layer, self.sorter.name), weight, bias, options)
        else:
            y = linear(pad(x, (self.lead, 0)) if self.lead else x, weight, bias, **options)
        return fusion.apart(y) if self.paired else y

    def _apply_sorted(
        self,
        x: Tensor,
        orders: Tensor,
        weight: PreshuffledWeight,
        bias: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        if len(self.runs) == 1:
            return linear(self.gather(x, orders[0]), weight, bias, **options)
        products = [
            linear(self.gather(x, orders[index]), weight.rows(*run), **options)
            for index, run in enumerate(self.runs)
        ]
        y = torch.cat(products, -1)
        return y if bias is None else y + bias
