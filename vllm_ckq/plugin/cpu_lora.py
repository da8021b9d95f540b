"""The CPU platform's LoRA for routed experts, in plain torch. vLLM has only GPU kernels for it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def _deltas(
    rows: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], adapters: Tensor, experts: Tensor
) -> Tensor:
    """Return each slot's deltas side by side. Factors are [adapter, expert, outputs, inputs]."""
    if a[0].shape[2] != b[0].shape[3]:
        raise NotImplementedError("CKQ_CPU=1 has no fully sharded LoRA for experts")
    deltas = rows.new_zeros(len(rows), len(b), b[0].shape[2])
    for adapter, expert in torch.stack([adapters, experts], 1).unique(dim=0).tolist():
        if adapter >= 0 and expert >= 0:
            slots = (adapters == adapter) & (experts == expert)
            for side, (first, second) in enumerate(zip(a, b, strict=True)):
                low = rows[slots] @ first[adapter, expert].T
                deltas[slots, side] = low @ second[adapter, expert].T
    return deltas.flatten(1)


class TorchPunicaWrapper(PunicaWrapperCPU):
    """vLLM's CPU wrapper, with what `expert_lora.py` uses of the GPU's."""

    @property
    def token_mapping_meta(self) -> SimpleNamespace:
        """Says whether no token has an adapter."""
        return SimpleNamespace(no_lora_flag_cpu=(self.token_lora_indices < 0).all())

    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None,
        *_: Any,
        **__: Any,
    ) -> tuple[None, Tensor, None, Tensor]:
        """Add the deltas of gate and up to y, and return each slot's expert and adapter."""
        experts, (m, top_k) = ids.flatten().long(), ids.shape
        if expert_map is not None:
            experts = expert_map[experts].long().where(experts >= 0, -1)
        adapters = self.token_lora_indices[:m].repeat_interleave(top_k)
        y += _deltas(x.repeat_interleave(top_k, 0), a, b, adapters, experts).view_as(y)
        return None, experts, None, adapters

    def add_lora_w2(
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        weights: Tensor,
        order: None,
        experts: Tensor,
        counts: None,
        adapters: Tensor,
        *_: Any,
        **__: Any,
    ) -> None:
        """Add the weighted deltas of down to y."""
        y += _deltas(x, a, b, adapters, experts).view_as(y) * weights[..., None]
