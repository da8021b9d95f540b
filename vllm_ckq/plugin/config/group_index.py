"""Lets `g_idx` tensors reach the layers. Stock configs drop them all by name."""

from torch.nn import Module

from vllm_ckq.formats.gptq import INDEX_NAME
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.config.base import CkqConfigBase
from vllm_ckq.plugin.expert_parameters import STEMS, expert_sink
from vllm_ckq.plugin.parameters import register_all, sink


class KeepsGroupIndex(CkqConfigBase):
    """A config whose checkpoints may hold `g_idx`."""

    @staticmethod
    def get_checkpoint_weight_mapper() -> vllm.WeightsMapper:
        """Rename and drop nothing."""
        return vllm.WeightsMapper()

    def leave(self, layer: Module, prefix: str, reason: str) -> vllm.QuantizeMethodBase | None:
        """A stock method has no parameter for the tensor, so the layer gets one that drops it."""
        if isinstance(layer, vllm.RoutedExperts):
            for stem in STEMS:
                layer.register_parameter(stem + INDEX_NAME, expert_sink(layer))
        else:
            register_all(layer, prefix, {INDEX_NAME: sink()})
        return super().leave(layer, prefix, reason)
