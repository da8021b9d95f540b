"""Matrices in device order.

A matrix is padded to panels of 64 rows and chunks of 64 columns. A panel is contiguous, so one bulk
copy fetches any run of its chunks. `orders.py` has the order inside a chunk.

    words[panel, chunk, place]      int32 with eight 4-bit codes each, or fp8
    scales[panel, group, row 64]    and zeros alike
    scales[panel, group, tile 4]    instead, for fp8 whose scales cover whole tiles of 16 rows

MX scales stay one byte each, as uint8, and other fp8 scales are widened to fp32. No fp8 code is
0x80: gfx942 reads that negative zero as NaN.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.layouts.orders import (
    CHUNK_K,
    MODERATE_SCALES,
    ORDERS,
    PANEL_ROWS,
    SMALL_SCALES,
    TILE_ROWS,
    order_for,
)
from vllm_ckq.target import Target
from vllm_ckq.weight import (
    E2M1,
    E8M0,
    FP8_DTYPES,
    INT4,
    MX_GROUP,
    MX_LARGEST,
    QuantizedWeight,
    as_bytes,
    from_codes,
)

WHOLE_ROW = 1 << 30
"""The group size of a matrix with one scale per row."""

_NEGATIVE_ZERO = 0x80
_LARGEST_SMALL_SCALE = 127 + 7
_LEAST_MODERATE_SCALE = 127 - 22  # An e4m3 group then peaks at a normal fp16 number.


@dataclass(frozen=True, eq=False)
class Preshuffled:
    """An [n, k] matrix in device order: a weight, or quantized activations.

    Attributes:
        group: columns that share a scale.
        scale_rows: rows that are known to share a scale: 1, 16, 32 or 64.
        order: a key of `ORDERS`.
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    n: int
    k: int
    group: int
    scale_rows: int
    order: str

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.n, self.k

    @property
    def element(self) -> torch.dtype:
        """The dtype of the unshuffled values."""
        if self.words.dtype != torch.int32:
            return self.words.dtype
        return E2M1 if self.scale_dtype == E8M0 else INT4

    @property
    def scale_dtype(self) -> torch.dtype:
        """What the scales mean."""
        return E8M0 if self.scales.dtype == torch.uint8 else self.scales.dtype

    @property
    def device(self) -> torch.device:
        """Where the matrix lives."""
        return self.words.device

    @property
    def nbytes(self) -> int:
        """The memory that the matrix holds."""
        return sum(t.nbytes for t in (self.words, self.scales, self.zeros) if t is not None)


class PreshuffledWeight(Preshuffled):
    """What `preshuffle` returns. It is complete, so kernels may fetch it ahead of their turn.

    The order may change between releases: store the `QuantizedWeight`, not this.
    """

    def rows(self, first: int, count: int) -> "PreshuffledWeight":
        """Return a view of `count` rows, from the start of a panel on."""
        panels = slice(first // PANEL_ROWS, -(-(first + count) // PANEL_ROWS))
        zeros = None if self.zeros is None else self.zeros[panels]
        return replace(
            self, words=self.words[panels], scales=self.scales[panels], zeros=zeros, n=count
        )


def stored_group(columns: int, k: int) -> int:
    """Return the group size in memory: it divides a chunk, or is made of whole chunks."""
    if columns >= k:
        return WHOLE_ROW
    return columns if columns % CHUNK_K == 0 else math.gcd(columns, CHUNK_K)


def _scale_rows(weight: QuantizedWeight) -> int:
    rows = weight.block[0]
    shared = PANEL_ROWS if rows >= weight.shape[0] else math.gcd(rows, PANEL_ROWS)
    return 1 if shared < TILE_ROWS or weight.values.dtype == INT4 or weight.is_mx else shared


def _promising(matrix: Preshuffled) -> str:
    """Return the order's name that says most about MX scales. Groups of zeros have the least."""
    order, exponents, top = matrix.order, matrix.scales, int(matrix.scales.max())
    if top > _LARGEST_SMALL_SCALE:
        return order
    in_range = MX_LARGEST[matrix.element] * 2.0 ** (top - 127) <= torch.finfo(torch.float16).max
    if in_range and ((exponents >= _LEAST_MODERATE_SCALE) | (exponents == 0)).all():
        return MODERATE_SCALES[order]
    return SMALL_SCALES if order == "fp8" else order


def preshuffle(weight: QuantizedWeight) -> PreshuffledWeight:
    """Reorder a weight for the kernels, on the device where it lies."""
    shuffled = shuffle(weight, _scale_rows(weight))
    if weight.is_mx and Target.of(shuffled.device).sm == 90:
        shuffled = replace(shuffled, order=_promising(shuffled))
    if shuffled.words.is_cuda:
        # Kernels read their weights before the kernel ahead of them in the stream has ended.
        torch.cuda.current_stream(shuffled.device).synchronize()
    return PreshuffledWeight(**vars(shuffled))


def shuffle(matrix: QuantizedWeight, scale_rows: int = 1) -> Preshuffled:
    """Reorder a matrix, without waiting for the device."""
    (n, k), (rows, columns), element = matrix.shape, matrix.block, matrix.values.dtype
    panels, chunks = -(-n // PANEL_ROWS), -(-k // CHUNK_K)
    group = MX_GROUP if matrix.is_mx else stored_group(columns, k)
    groups = -(-chunks * CHUNK_K // group)
    order = order_for(element, Target.of(matrix.values.device))

    def padded(part: Tensor, height: int, width: int) -> Tensor:
        missing = (0, width - part.shape[1], 0, panels * height - part.shape[0])
        return pad(part, missing) if any(missing) else part

    def by_panel(part: Tensor) -> Tensor:
        step = min(scale_rows, TILE_ROWS)
        part = part.detach()[torch.arange(0, n, step, device=part.device) // min(rows, n)]
        part = part.repeat_interleave(1 if group == WHOLE_ROW else columns // group, 1)[:, :groups]
        return padded(part, PANEL_ROWS // step, groups).reshape(panels, -1, groups).mT.contiguous()

    codes = padded(matrix.codes(), PANEL_ROWS, chunks * CHUNK_K)
    stored = ORDERS[order].arrange(codes.reshape(panels, PANEL_ROWS, chunks, -1).transpose(1, 2))
    scales = by_panel(as_bytes(matrix.scales))
    if element in FP8_DTYPES:
        words = stored.masked_fill_(stored == _NEGATIVE_ZERO, 0).view(element)
        scales = scales if matrix.is_mx else scales.float()
    else:
        words = ORDERS[order].pack(stored)
    zeros = None if matrix.zeros is None else by_panel(matrix.zeros)
    return Preshuffled(words, scales, zeros, n, k, group, scale_rows, order)


def unshuffle(matrix: Preshuffled) -> QuantizedWeight:
    """Return the same matrix in plain order, with a scale for each stored block."""
    n, k = matrix.shape
    rows, columns = matrix.scale_rows, min(matrix.group, k)

    def by_row(part: Tensor) -> Tensor:
        blocks = part.mT.flatten(0, 1)[:: max(1, rows // TILE_ROWS)]
        return blocks[: -(-n // rows), : -(-k // columns)]

    words, order = matrix.words, ORDERS[matrix.order]
    stored = words.view(torch.uint8) if matrix.element in FP8_DTYPES else order.unpack(words)
    codes = order.restore(stored).transpose(1, 2).flatten(2).flatten(0, 1)
    values = from_codes(codes[:n, :k], matrix.element)
    if matrix.scale_dtype == E8M0:
        return QuantizedWeight.mx(values, by_row(matrix.scales), scan=False)
    zeros = None if matrix.zeros is None else by_row(matrix.zeros)
    return QuantizedWeight(values, by_row(matrix.scales), (rows, columns), zeros, scan=False)
