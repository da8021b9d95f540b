"""What the linear method and the MoE method share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vllm_ckq.formats import Scheme
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.layouts.orders import has_small_scales
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.settings import current_settings, layouts_in_cache_key
from vllm_ckq.plugin.sorter import Sorter

logger = vllm.init_logger("vllm.ckq")


def log_once(message: str, prefix: str, *more: object) -> None:
    """Log one line for all the layers whose names differ only in their numbers."""
    kind = ".".join("*" if word.isdigit() else word for word in prefix.split("."))
    logger.info_once(message, kind, *more)


def layout_of(weight: PreshuffledWeight) -> tuple[int, int, int, int, str]:
    """Return the fields after the tensors, which live in the layer's parameters."""
    return weight.n, weight.k, weight.group, weight.scale_rows, weight.order


class CkqMethod:
    """One layer's name, scheme and settings."""

    def __init__(self, prefix: str, scheme: Scheme) -> None:
        self.prefix, self.scheme = prefix, scheme
        self.settings: dict[str, Any] = current_settings().for_kernels()
        self._dtypes: tuple[torch.dtype, ...] | None = None
        self._small: list[bool] = []
        self._cache_key = layouts_in_cache_key() if scheme.order or scheme.is_mx else {}
        self._sorters: list[Sorter] = []

    def _sorter(self, full_k: int, columns: range) -> Sorter | None:
        """Return what sorts a rank's columns, if the scheme has an activation order."""
        order, group = self.scheme.order, self.scheme.group
        if order is None or group is None:
            return None
        self._sorters.append(Sorter(order.name, group, full_k, columns))
        return self._sorters[-1]

    @contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"ckq cannot load {self.prefix}: {error}") from error

    def _hold_layout(self, dtype: torch.dtype, *weights: PreshuffledWeight) -> None:
        """Graphs are built on the first load's layout, and vLLM caches them on disk."""
        dtypes = tuple(t.dtype for weight in weights for t in (weight.words, weight.scales))
        if self._dtypes not in (None, dtypes):
            raise ValueError(f"reloaded tensors must be {self._dtypes}, as graphs hold them")
        small = [has_small_scales(weight.order, dtype) for weight in weights]
        if any(before > now for before, now in zip(self._small, small, strict=False)):
            limit = "leave fp16's range" if dtype == torch.float16 else "pass 2^7"
            raise ValueError(f"reloaded MX scales may not {limit}, as the earlier ones did not")
        self._dtypes, self._small = dtypes, small
        self._cache_key[self.prefix] = f"{small} {[sorter.decisions for sorter in self._sorters]}"

    def _announce(self, sizes: str, scheme: Scheme, kernels: str) -> None:
        log_once("ckq serves %s [%s, %s] with %s", self.prefix, sizes, scheme.summary, kernels)
