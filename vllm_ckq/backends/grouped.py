"""A list of products in one launch, on any tile.

The kernel reads a table with 12 int64 values for each product:

    x, x's scales, words, scales, zeros, bias, y      addresses from the table's own; 0 if absent
    x's row stride, M, N, K, its first block
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import Launch, Problem
from vllm_ckq.backends.hip.driver import POINTER, address
from vllm_ckq.backends.hip.tile import Tile
from vllm_ckq.backends.triton.compiler import on_device
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.backends.triton.kernel import grouped
from vllm_ckq.layouts import Preshuffled, PreshuffledWeight
from vllm_ckq.weight import E8M0

_ENTRY = 12
_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    E8M0: tl.uint8,
}


class Product(NamedTuple):
    """The arguments of one `Launch`, with at least one token."""

    x: Tensor | Preshuffled
    weight: PreshuffledWeight
    bias: Tensor | None
    y: Tensor


GroupLaunch = Callable[[Sequence[Product]], None]


@dataclass(frozen=True)
class Grouped:
    """The kernel. Its problem has a K of one ragged chunk, so that it assumes nothing of K."""

    tile: Tile | TritonGemm

    @property
    def name(self) -> str:
        """The family, as logs and docs call it."""
        return f"grouped {self.tile.name}"

    @property
    def takes_fp8(self) -> bool:
        """Whether each x comes quantized."""
        return self.tile.takes_fp8

    def _types(self, problem: Problem) -> tuple[Any, Any]:
        return _TYPES[problem.dtype], _TYPES[problem.scale_dtype]

    def compile(self, problem: Problem) -> Any:
        """Build the binary."""
        if isinstance(self.tile, Tile):
            return self.tile.build("grouped", problem, {})
        return self.tile.build(grouped, problem, ("*i64", "i32"), (16, 1), *self._types(problem))

    def _table(self, products: Sequence[Product]) -> tuple[Tensor, int]:
        table = products[0].y.new_empty(len(products), _ENTRY, dtype=torch.int64)
        base, blocks, entries = address(table), 0, array("q")
        tile_tokens, tile_features = self.tile.tokens, self.tile.features
        for x, weight, bias, y in products:
            tokens = (x, None) if isinstance(x, Tensor) else (x.words, x.scales)
            tensors = (*tokens, weight.words, weight.scales, weight.zeros, bias, y)
            entries.extend([0 if t is None else address(t) - base for t in tensors])
            m, n = y.shape
            entries.extend((tokens[0].stride(0), m, n, weight.k, blocks))
            blocks += -(-m // tile_tokens) * -(-n // tile_features)
        # In a graph, torch keeps the pinned block for as long as the graph lives.
        staged = torch.empty_like(table, device="cpu", pin_memory=table.is_cuda)
        staged.view(-1).copy_(torch.frombuffer(entries, dtype=torch.int64))
        return table.copy_(staged, non_blocking=True), blocks

    def load_group(self, problem: Problem) -> GroupLaunch:
        """Put the binary on the current device."""
        tile, built = self.tile, self.compile(problem)
        if isinstance(tile, Tile):
            function = tile.function("grouped", problem, built, {"table": POINTER, "count": "i32"})

            def in_cpp(products: Sequence[Product]) -> None:
                products = [
                    Product(tile.reachable(cast(Tensor, x), tile.tokens), weight, bias, y)
                    for x, weight, bias, y in products
                ]
                table, blocks = self._table(products)
                function(blocks, 1, address(table), len(table))

            return in_cpp
        kernel, constants = on_device(built), (*self._types(problem), tile.spec(problem))

        def in_triton(products: Sequence[Product]) -> None:
            table, blocks = self._table(products)
            kernel[blocks, 1, 1](table, len(table), *constants)

        return in_triton

    def load(self, problem: Problem) -> Launch:
        """The same for a single product, which is how it is checked."""
        launch = self.load_group(problem)
        return lambda *arguments: launch([Product(*arguments)])
