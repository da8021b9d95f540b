"""Host side of `kernels/wgmma_experts.cu`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.backends.hip.driver import POINTER, Function, address
from vllm_ckq.backends.hip.wgmma import Wgmma, tensor_map
from vllm_ckq.backends.moe import MoeProblem, Product, Routes, Sorted
from vllm_ckq.backends.triton.quantize import load_quantizer, load_slot_quantizer
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, TILE_ROWS, Preshuffled, PreshuffledWeight

_ARGUMENTS = {
    "y_map": "nvTmaDesc",
    **dict.fromkeys(("x", "x_scales", "words", "scales", "zeros", "bias", "y"), POINTER),
    **dict.fromkeys(("weights", "order", "spans"), POINTER),
    **dict.fromkeys(("x_stride", "slots", "n", "k", "span_count"), "i32"),
}
_BAND = 7  # spans. No usual number of blocks is a multiple, so each gets long and short ones.
_LONG_SPAN = 128  # Shorter tiles serve experts that seldom have two spans.


@dataclass(frozen=True)
class Gathering:
    """Hopper's tile for sorted slots. A short span runs on one of the `narrower` instructions.

    With `placed`, the quantizer gathers instead. That writes a token once for each of its slots,
    but leaves the loading to the copy engine.
    """

    tile: Wgmma
    narrower: tuple[int, ...] = ()
    placed: bool = False

    @property
    def name(self) -> str:
        """The family, as logs and docs call it."""
        return self.tile.name

    @property
    def takes_fp8(self) -> bool:
        """Whether it quantizes its input first."""
        return self.tile.takes_fp8

    @property
    def tokens(self) -> int:
        """The longest span."""
        return self.tile.tokens

    @property
    def grain(self) -> int:
        """The tokens that cost as much as one of them."""
        return PANEL_ROWS if self.tile.token_rows else TILE_ROWS

    @property
    def _loaders(self) -> int:
        """One warp loads weights and two gather. A fourth lets them hand over their registers."""
        return 4 if self.tile.blocks == 1 and self.tile.warpgroups in (2, 3) else 3

    def _band(self, one: Problem) -> int:
        """Return the spans in a band. A narrow matrix needs none: one wave covers as many."""
        wide = _BAND * one.n > one.target.processors * self.tile.features
        return _BAND if wide and self.tokens >= _LONG_SPAN else 1

    def _quantizer(
        self, problem: MoeProblem, up: bool
    ) -> Callable[[Tensor, Sorted], Preshuffled] | None:
        one = problem.one(up)
        if not (self.takes_fp8 and one.fp8_tokens):
            return None
        if self.placed:
            return load_slot_quantizer(one, one.fp8_tokens, self.tokens, problem.top_k * up)
        quantize = load_quantizer(one, one.fp8_tokens)
        return lambda x, _: quantize(x, None)

    def build(self, problem: MoeProblem, up: bool) -> bytes:
        """Return the binary of one product."""
        one = problem.one(up)
        form = {"GATED": up, "RAGGED": one.k % CHUNK_K, "PLACED": self.placed}
        macros = {**self.tile.macros(one, self._loaders, self.narrower), **problem.macros}
        macros |= {name: int(bool(holds)) for name, holds in form.items()}
        macros["BAND"] = self._band(one)
        return self.tile.build("wgmma_experts.cu", one, macros)

    def product(self, problem: MoeProblem, up: bool, binary: bytes) -> Product:
        """Put such a binary on the current device."""
        tile, one = self.tile, problem.one(up)
        block = tile.warps(self._loaders), tile.shared_bytes
        function = Function("wgmma_experts", binary, one.target, _ARGUMENTS, *block)
        feature_tiles = tile.clusters_across(one.n)
        resident = tile.resident_clusters(one.target.processors)
        quantize = self._quantizer(problem, up)
        box = 1, tile.stored_rows, PANEL_ROWS // 2 if up else PANEL_ROWS

        def launch(
            x: Tensor,
            routes: Routes,
            slots: Sorted | None,
            weight: PreshuffledWeight,
            bias: Tensor | None,
            y: Tensor,
        ) -> None:
            assert slots
            (rows, width), spans = y.shape, len(slots.spans)
            # Plane p is the rows before row p. No store reaches those before the first.
            start = y.data_ptr() - tile.tokens * width * y.itemsize
            y_map = tensor_map(start, (rows + 1, tile.tokens, width), (width, width, 1), box)
            x = x if x.stride(0) < 2**31 else x.clone(memory_format=torch.contiguous_format)
            codes = quantize(x[:, : one.k + -one.k % ALIGNMENT], slots) if quantize else None
            tensors = [codes.words, codes.scales] if codes else [x, None]
            tensors += [weight.words, weight.scales, weight.zeros, bias, y]
            pointers = map(address, (*tensors, routes.weights, slots.order, slots.spans))
            sizes = x.stride(0), rows, one.n, one.k, spans
            function(min(spans * feature_tiles, resident), tile.sharers, y_map, *pointers, *sizes)

        return launch
