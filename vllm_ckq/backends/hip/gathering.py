"""Host side of `kernels/wgmma_experts.cu`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.backends.hip.driver import POINTER, Function, address
from vllm_ckq.backends.hip.wgmma import Wgmma, tensor_map
from vllm_ckq.backends.moe import MoeProblem, Product, Routes, Sorted
from vllm_ckq.backends.triton.quantize import load_quantizer
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, TILE_ROWS, PreshuffledWeight

_ARGUMENTS = {
    "y_map": "nvTmaDesc",
    **dict.fromkeys(("x", "x_scales", "words", "scales", "zeros", "bias", "y"), POINTER),
    **dict.fromkeys(("weights", "order", "spans"), POINTER),
    **dict.fromkeys(("x_stride", "slots", "n", "k", "span_count"), "i32"),
}


@dataclass(frozen=True)
class Gathering:
    """Hopper's tile for sorted slots. A short span runs on one of the `narrower` instructions."""

    tile: Wgmma
    narrower: tuple[int, ...] = ()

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

    def build(self, problem: MoeProblem, up: bool) -> bytes:
        """Return the binary of one product."""
        one = problem.one(up)
        form = {"GATED": up, "RAGGED": one.k % CHUNK_K}
        macros = {**self.tile.macros(one, self._loaders, self.narrower), **problem.macros}
        macros |= {name: int(bool(holds)) for name, holds in form.items()}
        return self.tile.build("wgmma_experts.cu", one, macros)

    def product(self, problem: MoeProblem, up: bool, binary: bytes) -> Product:
        """Put such a binary on the current device."""
        tile, one = self.tile, problem.one(up)
        block = tile.warps(self._loaders), tile.shared_bytes
        function = Function("wgmma_experts", binary, one.target, _ARGUMENTS, *block)
        feature_tiles, resident = -(-one.n // tile.features), one.target.processors * tile.blocks
        form = one.fp8_tokens if tile.takes_fp8 else None
        quantize = load_quantizer(one, form) if form else None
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
            codes = quantize(x[:, : one.k + -one.k % ALIGNMENT], None) if quantize else None
            tensors = [codes.words, codes.scales] if codes else [x, None]
            tensors += [weight.words, weight.scales, weight.zeros, bias, y]
            pointers = map(address, (*tensors, routes.weights, slots.order, slots.spans))
            sizes = x.stride(0), rows, one.n, one.k, spans
            function(min(spans * feature_tiles, resident), 1, y_map, *pointers, *sizes)

        return launch
