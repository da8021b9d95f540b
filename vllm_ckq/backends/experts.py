"""An MoE block on any tile: its launches, and the temporaries between them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.driver import POINTER, address
from vllm_ckq.backends.hip.gathering import Gathering
from vllm_ckq.backends.hip.tile import Tile
from vllm_ckq.backends.moe import Between, MoeLaunch, MoeProblem, Product, Routes, Sorted
from vllm_ckq.backends.triton.compiler import POINTERS, on_device
from vllm_ckq.backends.triton.experts import experts as triton_experts
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.backends.triton.routing import Router
from vllm_ckq.backends.unfused import first_half, first_problem
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.layouts.experts import PreshuffledExperts

AnyTile = Tile | TritonGemm | Gathering

_TENSORS = ("x", "words", "scales", "zeros", "bias", "y")
_ROUTING = ("ids", "weights", "expert_map", "order", "spans")
_ARGUMENTS = {
    **dict.fromkeys(_TENSORS + _ROUTING, POINTER),
    "x_stride": "i64",
    **dict.fromkeys(("n", "k", "map_size", "count"), "i32"),
}


def _first(problem: MoeProblem) -> tuple[MoeProblem, bool]:
    """Return the block whose kernel multiplies by gate and up, and whether that is its first."""
    return (problem, True) if problem.fused else (first_problem(problem), False)


@dataclass(frozen=True)
class Experts:
    """Both products on one tile, unless the second has a `down` tile for as many tokens.

    Unsorted, each slot reads its expert's weights by itself, in two launches. Sorted, an expert's
    slots share them; that adds a launch to sort before, and one to sum after.
    """

    MOST_UNSORTED_SLOTS: ClassVar[int] = 32  # A token's slots then take a warp each, in one block.

    tile: AnyTile
    sorted: bool
    down: AnyTile | None = None

    @property
    def name(self) -> str:
        """The family, as logs and docs call it."""
        return f"{'sorted ' if self.sorted else ''}{self.tile.name}"

    @property
    def takes_fp8(self) -> bool:
        """Whether it quantizes the input of both products."""
        return self.tile.takes_fp8

    def _tile(self, problem: MoeProblem, up: bool) -> AnyTile:
        tile = self.tile if up else self.down or self.tile
        if isinstance(tile, Decode) and not (up or self.sorted):  # Slots get equal warps.
            warps = max(1, tile.warps // problem.top_k) * problem.top_k
            return replace(tile, warps=warps, blocks=max(1, tile.blocks * tile.warps // warps))
        return tile

    def _constants(self, problem: MoeProblem, up: bool) -> tuple[Any, ...]:
        return up, self.sorted, problem.top_k, problem.weight_on_input, problem.glu

    def _build(self, problem: MoeProblem, up: bool) -> Any:
        tile, one = self._tile(problem, up), problem.one(up)
        if isinstance(tile, Gathering):
            return tile.build(problem, up)
        if isinstance(tile, TritonGemm):
            act, scale = POINTERS[one.dtype], POINTERS[one.scale_dtype]
            types = (act, "*i32", scale, "*u8", act, act, "*i32", "*fp32", *["*i32"] * 3, "i64")
            multiples = (16,) * 6 + (4,) * 5 + (ALIGNMENT,) * 3 + (1,) * 3
            signature = (*types, *["i32"] * 5), multiples
            return tile.build(triton_experts, one, *signature, *self._constants(problem, up))
        gather = problem.top_k * (up and self.sorted)
        form = {"UP": int(up), "SORTED": int(self.sorted), "GATHER": gather}
        return tile.build("experts", one, problem.macros | form)

    def compile(self, problem: MoeProblem) -> tuple[Any, Any]:
        """Build the two products."""
        return self._build(*_first(problem)), self._build(problem, False)

    def product(self, problem: MoeProblem, up: bool) -> Product:
        """Put one of the products on the current device."""
        tile, one, built = self._tile(problem, up), problem.one(up), self._build(problem, up)
        if isinstance(tile, Gathering):
            return tile.product(problem, up, built)
        feature_tiles = -(-one.n // tile.features)
        if isinstance(tile, Tile):
            function = tile.function("experts", one, built, _ARGUMENTS)

            def run(blocks: int, tensors: list[Any], map_size: int) -> None:
                if up and self.sorted:
                    tensors[0] = tile.reachable(tensors[0], len(tensors[0]))
                sizes = (tensors[0].stride(0), one.n, one.k, map_size, problem.count)
                function(blocks, 1, *map(address, tensors), *sizes)
        else:
            kernel, constants = on_device(built), (*self._constants(problem, up), tile.spec(one))

            def run(blocks: int, tensors: list[Any], map_size: int) -> None:
                x, ids, has_bias = tensors[0], tensors[len(_TENSORS)], tensors[4] is not None
                # A tensor that is never read has another in its place.
                spare = [x] * len(_TENSORS) + [ids] * len(_ROUTING)
                given = [other if t is None else t for t, other in zip(tensors, spare, strict=True)]
                given[1] = given[1].view(torch.int32)
                sizes = (x.stride(0), one.n, one.k + -one.k % ALIGNMENT, map_size, problem.count)
                kernel[blocks, 1, 1](*given, *sizes, int(has_bias), *constants)

        def product(
            x: Tensor,
            routes: Routes,
            slots: Sorted | None,
            weight: PreshuffledWeight,
            bias: Tensor | None,
            y: Tensor,
        ) -> None:
            tensors = [x, weight.words, weight.scales, weight.zeros, bias, y, *routes]
            tensors += (slots.order, slots.spans) if slots else (None, None)
            run(len(slots.spans if slots else y) * feature_tiles, tensors, routes.map_size)

        return product

    def router(self, problem: MoeProblem) -> Router | None:
        """Put the kernels that sort and sum on the current device, if they are needed."""
        grain = self.tile.grain if isinstance(self.tile, Gathering) else self.tile.tokens
        return Router(problem, self.tile.tokens, grain) if self.sorted else None

    def load(self, problem: MoeProblem) -> MoeLaunch:
        """Put the binaries on the current device."""
        up, down = self.product(*_first(problem)), self.product(problem, False)
        router = self.router(problem)

        def launch(
            x: Tensor,
            routes: Routes,
            experts: PreshuffledExperts,
            y: Tensor,
            between: Between | None = None,
        ) -> None:
            slots = router.sort(routes) if router else None
            if problem.fused:
                h = x.new_empty(routes.ids.numel(), problem.up.n // 2)
                up(x, routes, slots, experts.gate_up, experts.gate_up_bias, h)
            else:
                h = first_half(problem, up, x, routes, slots, experts, between)
            rows = x.new_empty(routes.ids.numel(), problem.down.n) if router else y
            down(h, routes, slots, experts.down, experts.down_bias, rows)
            if router and slots:
                router.sum(routes, slots.places, rows, y)

        return launch
