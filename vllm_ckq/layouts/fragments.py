"""int4 weights in the order that a matrix unit's lanes read them.

The weight is padded to panels of 64 rows and chunks of 64 columns. A panel is contiguous, so one
bulk copy fetches any run of its chunks, and a warp's 16-byte loads cover a tile with no gap:

    words[panel, chunk, tile 4, pair 8, quad 4, fragment 4]     lane = 4 * pair + quad
    row    = 64 * panel + 16 * tile + 2 * pair + (nibble & 1)
    column = 64 * chunk + 16 * fragment + 8 * (nibble >> 1 & 1) + 2 * quad + (nibble >> 2)

    scales[panel, group, row 64], and zeros alike

A word is one lane's share of a 16x16 operand. The lane's two rows are neighbours, so it loads both
scales, and stores both outputs, as one word.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq import nibbles
from vllm_ckq.weight import QuantizedWeight

LAYOUT_VERSION = 1
PANEL_ROWS = 64
TILE_ROWS = 16
CHUNK_K = 64
WHOLE_ROW = 1 << 30
"""The group size of a weight with one scale per row."""

# The padded matrix's axes: panel, tile, pair, row of the pair; chunk, fragment, half, quad, column.
_ROW_AXES, _COLUMN_AXES = (4, 8, 2), (4, 2, 4, 2)
_STORED_ORDER = (0, 4, 1, 2, 7, 5, 8, 6, 3)


@dataclass(frozen=True, eq=False)
class PreshuffledWeight:
    """A weight in device order, as `preshuffle` returns it.

    The order may change between releases: store the `QuantizedWeight`, not this.
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    n: int
    k: int
    group: int

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K): output and input features."""
        return self.n, self.k

    @property
    def device(self) -> torch.device:
        """Where the weight lives."""
        return self.words.device

    @property
    def nbytes(self) -> int:
        """The memory that the weight holds."""
        return sum(t.nbytes for t in (self.words, self.scales, self.zeros) if t is not None)


def stored_group(columns: int, k: int) -> int:
    """Return the group size in memory: it divides a chunk, or is made of whole chunks."""
    if columns >= k:
        return WHOLE_ROW
    return columns if columns % CHUNK_K == 0 else math.gcd(columns, CHUNK_K)


def _stored_order(matrix: Tensor) -> Tensor:
    """Return a padded matrix's elements as [panel, chunk, nibble]."""
    panels, chunks = matrix.shape[0] // PANEL_ROWS, matrix.shape[1] // CHUNK_K
    axes = matrix.reshape(panels, *_ROW_AXES, chunks, *_COLUMN_AXES)
    return axes.permute(_STORED_ORDER).reshape(panels, chunks, -1)


@functools.cache
def _stored_places() -> Tensor:
    """Return which nibble of a chunk holds each of its elements, row by row."""
    elements = torch.arange(PANEL_ROWS * CHUNK_K, device="cpu").view(PANEL_ROWS, CHUNK_K)
    return _stored_order(elements).argsort()


def preshuffle(weight: QuantizedWeight) -> PreshuffledWeight:
    """Reorder a weight for the kernels, on the device where it lies."""
    (n, k), (rows, columns) = weight.shape, weight.block
    panels, chunks = -(-n // PANEL_ROWS), -(-k // CHUNK_K)
    group = stored_group(columns, k)
    groups = -(-chunks * CHUNK_K // group)

    def padded(matrix: Tensor, width: int) -> Tensor:
        missing = (0, width - matrix.shape[1], 0, panels * PANEL_ROWS - n)
        return pad(matrix, missing) if any(missing) else matrix

    def by_panel(part: Tensor) -> Tensor:
        part = part.detach().repeat_interleave(min(rows, n), 0)[:n]
        part = part.repeat_interleave(1 if group == WHOLE_ROW else columns // group, 1)[:, :groups]
        return padded(part, groups).reshape(panels, PANEL_ROWS, groups).mT.contiguous()

    words = nibbles.pack(_stored_order(padded(weight.values, chunks * CHUNK_K)))
    zeros = None if weight.zeros is None else by_panel(weight.zeros)
    shuffled = PreshuffledWeight(words, by_panel(weight.scales), zeros, n, k, group)
    if words.is_cuda:
        # Kernels read their weights before the kernel ahead of them in the stream has ended.
        torch.cuda.current_stream(words.device).synchronize()
    return shuffled


def unshuffle(weight: PreshuffledWeight) -> QuantizedWeight:
    """Return the same weight in plain order, with scales for each row and stored group."""
    n, k = weight.shape
    panels, chunks, _ = weight.words.shape
    columns = min(weight.group, k)

    def by_row(part: Tensor) -> Tensor:
        return part.mT.flatten(0, 1)[:n, : -(-k // columns)]

    # On a CPU, one gather inside each chunk is several times faster than the inverse permute.
    stored = nibbles.unpack(weight.words)
    codes = stored.gather(2, _stored_places().to(weight.device).expand_as(stored))
    codes = (
        codes.view(panels, chunks, PANEL_ROWS, CHUNK_K)
        .transpose(1, 2)
        .reshape(panels * PANEL_ROWS, -1)
    )
    zeros = None if weight.zeros is None else by_row(weight.zeros)
    return QuantizedWeight(codes[:n, :k], by_row(weight.scales), (1, columns), zeros)
