"""Host side of `kernels/decode.hip`."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from vllm_ckq.backends.base import Launch, Problem
from vllm_ckq.backends.hip.compiler import compile_kernel
from vllm_ckq.backends.hip.driver import POINTER, Function, address
from vllm_ckq.layouts.fragments import CHUNK_K, TILE_ROWS, PreshuffledWeight

_ARGUMENTS = {
    "x": POINTER,
    "x_stride": "i64",
    **dict.fromkeys(("words", "scales", "zeros", "bias", "y"), POINTER),
    **dict.fromkeys(("m", "n", "k"), "i32"),
}


@dataclass(frozen=True)
class Decode:
    """The kernel for few tokens. Its source explains the sizes; `blocks` share a processor."""

    name: ClassVar[str] = "hip-decode"

    tokens: int
    tiles: int
    warps: int
    depth: int
    chunks: int
    blocks: int

    @property
    def features(self) -> int:
        """Output features in a block."""
        return self.tiles * TILE_ROWS

    @property
    def _shared_bytes(self) -> int:
        staged = self.depth * self.chunks * CHUNK_K * 2
        per_warp = self.tokens * max(staged, (self.features + 4) * 4)
        return self.warps * (per_warp + -per_warp % 128)

    def compile(self, problem: Problem) -> bytes:
        """Build the binary."""
        macros = {
            "TOKENS": self.tokens,
            "TILES": self.tiles,
            "WARPS": self.warps,
            "DEPTH": self.depth,
            "CHUNKS": problem.step_chunks(self.chunks),
            "BLOCKS": self.blocks,
            "SHARED_BYTES": self._shared_bytes,
        }
        return compile_kernel("decode.hip", problem, macros)

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
        binary, target = self.compile(problem), problem.target
        function = Function("decode", binary, target, _ARGUMENTS, self.warps, self._shared_bytes)
        blocks = -(-problem.n // self.features)

        def launch(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
            pointers = map(address, (weight.words, weight.scales, weight.zeros, bias, y))
            sizes = (x.shape[0], weight.n, weight.k)
            function(blocks, 1, x.data_ptr(), x.stride(0), *pointers, *sizes)

        return launch
