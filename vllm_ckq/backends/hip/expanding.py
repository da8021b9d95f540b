"""Host side of `kernels/expand.cu`: 4-bit weights by fp8 x on Hopper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_ckq.backends.base import Launch, Problem
from vllm_ckq.backends.hip.compiler import compile_kernel
from vllm_ckq.backends.hip.driver import POINTER, Function, address
from vllm_ckq.backends.hip.tile import Macros
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, TILE_ROWS, WHOLE_ROW, PreshuffledWeight
from vllm_ckq.weight import E2M1

_ARGUMENTS = {
    **dict.fromkeys(("words", "scales", "zeros", "out", "out_scales"), POINTER),
    **dict.fromkeys(("chunks", "tiles"), "i32"),
}
_WARPS, _SHARED_BYTES = 8, 512


def expanded(problem: Problem) -> Problem:
    """Return the product that is left once the weight is fp8."""
    if problem.element == E2M1:
        return replace(
            problem, element=torch.float8_e5m2, scale_dtype=torch.float32, group=WHOLE_ROW
        )
    if problem.four_bits:
        return replace(problem, element=torch.float8_e4m3fn, has_zeros=False)
    return problem


@dataclass(frozen=True)
class Expanding(Fp8Wgmma):
    """The fp8 kernel, after one that writes the weight into an fp8 temporary."""

    name: ClassVar[str] = "hopper-w4a8"

    def macros(self, problem: Problem, loaders: int, narrower: Sequence[int] = ()) -> Macros:
        """The weights are not there ahead of the kernel's turn."""
        return {**super().macros(problem, loaders, narrower), "EXPANDED": 1}

    def compile(self, problem: Problem) -> bytes:
        """Build the product's binary."""
        return super().compile(expanded(problem))

    def load(self, problem: Problem) -> Launch:
        """Put both binaries on the current device."""
        wide = expanded(problem)
        multiply = super().load(wide)
        binary = compile_kernel(
            "expand.cu", replace(problem, dtype=torch.float16), {"WARPS": _WARPS}
        )
        expand = Function("expand", binary, problem.target, _ARGUMENTS, _WARPS, _SHARED_BYTES)
        panels = -(-problem.n // PANEL_ROWS)
        tiles = panels * PANEL_ROWS // TILE_ROWS

        def launch(x: Any, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
            words = y.new_empty(panels, problem.chunks, PANEL_ROWS * CHUNK_K, dtype=wide.element)
            scales = weight.scales
            if problem.is_mx:
                scales = y.new_empty(panels, 1, PANEL_ROWS, dtype=wide.scale_dtype)
            tensors = weight.words, weight.scales, weight.zeros, words, scales
            expand(tiles, 1, *map(address, tensors), problem.chunks, tiles)
            fp8 = PreshuffledWeight(words, scales, None, *weight.shape, wide.group, 1, "fp8")
            multiply(x, fp8, bias, y)

        return launch
