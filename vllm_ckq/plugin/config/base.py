"""What the configs share: each says which layer has which scheme, and this picks the method.

Each config also extends a stock one and keeps its `get_name()`, because model files test both.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn import Module

from vllm_ckq.formats import NoKernel, Scheme
from vllm_ckq.ops.product import ACTIVATION_DTYPES
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.expert_support import check_blocks, check_stacks, obstacle
from vllm_ckq.plugin.linear import CkqLinearMethod
from vllm_ckq.plugin.method import log_once
from vllm_ckq.plugin.moe import CkqMoEMethod

_T = TypeVar("_T")


def agreed(settings: Sequence[_T]) -> _T:
    """Return the setting that all matrices of a layer share."""
    if others := [other for other in settings if other != settings[0]]:
        raise ValueError(f"its matrices must share a format, not {settings[0]} and {others[0]}")
    return settings[0]


def why_none(describe: Callable[[_T], Scheme], entries: Iterable[_T]) -> str | None:
    """Return why ckq has a kernel for none of a config's entries, or None if it has for one."""
    reason = "no weight is quantized"
    for entry in entries:
        try:
            describe(entry)
        except NoKernel as error:
            reason = str(error)
        else:
            return None
    return reason


class CkqConfigBase(vllm.QuantizationConfig):
    """Comes before the stock config among a config's bases."""

    _checkpoint: tuple[str, str | None] | None = None
    _tensor_shapes: dict[str, list[int]] | None = None

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        """Return the dtypes that the model may run in."""
        return list(ACTIVATION_DTYPES)

    def why_no_layer(self) -> str | None:
        """Return why ckq can serve no layer of this checkpoint, or None if it may serve some."""
        raise NotImplementedError

    def scheme_of(self, layer: Module, prefix: str) -> Scheme | None:
        """Describe a layer. Return None if it is not quantized, or raise `NoKernel`."""
        raise NotImplementedError

    def beyond_stock(self, layer: Module, prefix: str) -> str | None:
        """Return what stock code would misread in a quantized layer, if anything."""
        return None

    def stock_method(self, layer: Module, prefix: str) -> vllm.QuantizeMethodBase | None:
        """Return the method of a layer that ckq does not serve."""
        return super().get_quant_method(layer, prefix)

    def get_quant_method(self, layer: Module, prefix: str) -> vllm.QuantizeMethodBase | None:
        """Return the layer's method."""
        if not isinstance(layer, (vllm.LinearBase, vllm.ParallelLMHead, vllm.RoutedExperts)):
            return super().get_quant_method(layer, prefix)
        try:
            scheme = self.scheme_of(layer, prefix)
        except NoKernel as error:
            return self.leave(layer, prefix, str(error))
        except ValueError as error:
            raise ValueError(f"ckq cannot serve {prefix}: {error}") from error
        if scheme is None:
            return self.stock_method(layer, prefix)
        if not isinstance(layer, vllm.RoutedExperts):
            return CkqLinearMethod(prefix, scheme)
        if reason := obstacle(layer, scheme):
            return self.leave(layer, prefix, reason)
        check_blocks(layer, prefix, scheme, self.tensor_shapes)
        if scheme.stacked:
            check_stacks(layer, prefix, self.tensor_shapes())
        return CkqMoEMethod(prefix, scheme, layer.moe_config)

    def leave(self, layer: Module, prefix: str, reason: str) -> vllm.QuantizeMethodBase | None:
        """Return the stock method of a quantized layer, and log why it has that."""
        dtype = torch.get_default_dtype()  # vLLM has checked it against ckq's list alone.
        if dtype in ACTIVATION_DTYPES and dtype not in super().get_supported_act_dtypes():
            raise ValueError(
                f"ckq cannot serve {prefix}: {reason}, and stock code lacks this format in {dtype}"
            )
        if feature := self.beyond_stock(layer, prefix):
            kind = "experts" if isinstance(layer, vllm.RoutedExperts) else "layers"
            raise ValueError(
                f"ckq cannot serve {prefix}: {reason}, and no stock kernel reads {feature} {kind}"
            )
        log_once("ckq leaves %s to vLLM: %s", prefix, reason)
        return self.stock_method(layer, prefix)

    def matrix_names(self, layer: Any, prefix: str) -> list[str]:
        """Return the checkpoint's names for a layer's matrices. The first expert stands for all."""
        if isinstance(layer, vllm.RoutedExperts):
            names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            return [f"{prefix}.0.{name}" for name in names if name]
        last = prefix.rpartition(".")[2]
        parts = self.packed_modules_mapping.get(last, [last])
        return [prefix.removesuffix(last) + part for part in parts]

    def maybe_update_config(
        self, model_name: str, hf_config: object = None, revision: str | None = None
    ) -> None:
        """Learn where the checkpoint is."""
        self._checkpoint = model_name, revision
        super().maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def tensor_shapes(self) -> dict[str, list[int]]:
        """Return the shapes in the checkpoint's safetensors files, by name. It may download."""
        if self._tensor_shapes is None and self._checkpoint is not None:
            model, revision = self._checkpoint
            found = vllm.get_safetensors_params_metadata(model, revision=revision)
            self._tensor_shapes = {
                name: list(entry["shape"])
                for name, entry in found.items()
                if name != "__metadata__"
            }
        return self._tensor_shapes or {}
