"""The orders of the 64 x 64 elements in a chunk, as a matrix unit's lanes read them."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_ckq import nibbles
from vllm_ckq.target import Target
from vllm_ckq.weight import E2M1, INT4

LAYOUT_VERSION = 4
PANEL_ROWS = 64
TILE_ROWS = 16
CHUNK_K = 64


def _move_bits(words: Tensor, moves: Iterable[tuple[int, int]]) -> Tensor:
    masks: defaultdict[int, int] = defaultdict(int)
    for source, target in moves:
        masks[target - source] += 1 << target if target < 31 else -(1 << 31)
    moved = torch.zeros_like(words)
    for shift, mask in masks.items():
        moved |= (words << shift if shift > 0 else words >> -shift) & mask
    return moved


@dataclass(frozen=True)
class Order:
    """A chunk's rows and columns are each split into axes, and `stored` lists those, slowest first.

    With `swizzled`, piece p of 16 elements then moves to p ^ (p >> 3 & 3). With `bits`, the
    elements are e2m1, and bit i of each word of eight then moves to `bits[i]`.
    """

    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    stored: tuple[int, ...]
    swizzled: bool = False
    bits: tuple[int, ...] = ()

    def arrange(self, chunks: Tensor) -> Tensor:
        """Turn [panel, chunk, row, column] into [panel, chunk, place]."""
        axes = chunks.reshape(*chunks.shape[:2], *self.row_axes, *self.column_axes)
        stored = axes.permute(0, 1, *(2 + axis for axis in self.stored)).flatten(2)
        if self.swizzled:
            piece = torch.arange(stored.shape[2] // 16, device=stored.device)
            stored = stored.unflatten(2, (-1, 16))[:, :, piece ^ (piece >> 3 & 3)].flatten(2)
        return stored.contiguous()

    def restore(self, stored: Tensor) -> Tensor:
        """Undo `arrange`. On a CPU, one gather is several times faster than the inverse permute."""
        plain = stored.gather(2, self._places.to(stored.device).expand_as(stored))
        return plain.view(*stored.shape[:2], PANEL_ROWS, CHUNK_K)

    def pack(self, stored: Tensor) -> Tensor:
        """Turn arranged 4-bit codes into words."""
        words = nibbles.pack(stored)
        return _move_bits(words, enumerate(self.bits)) if self.bits else words

    def unpack(self, words: Tensor) -> Tensor:
        """Undo `pack`."""
        moves = ((place, bit) for bit, place in enumerate(self.bits))
        return nibbles.unpack(_move_bits(words, moves) if self.bits else words)

    @functools.cached_property
    def _places(self) -> Tensor:
        elements = torch.arange(PANEL_ROWS * CHUNK_K, device="cpu")
        return self.arrange(elements.view(1, 1, PANEL_ROWS, CHUNK_K)).argsort()


# row    = 16 * tile + 2 * pair + member                   axes 0 to 2
# column = 16 * fragment + 8 * half + 2 * quad + side      axes 3 to 6
# Lane 4 * pair + quad holds 8 elements of each 16 x 16 fragment. Its two rows are neighbours, so it
# loads both scales, and stores both outputs, as one word.
_ROWS, _COLUMNS = (4, 8, 2), (4, 2, 4, 2)

ORDERS = {
    # [tile, pair, quad; fragment; side, half, member]: a word is a lane's share of a fragment, and
    # a warp's 16-byte loads cover a tile with no gap.
    "int4": Order(_ROWS, _COLUMNS, (0, 1, 5, 3, 6, 4, 2)),
    # [tile, half, row; word; side, register], for column = 32 half + 8 word + 2 register + side.
    # A lane of MFMA holds one row, so 16 bytes are 32 neighbouring columns of one row.
    "int4-mfma": Order((4, 16), (2, 4, 4, 2), (0, 2, 1, 3, 5, 4)),
    # [tile, member, pair; quad; fragment, half, side]: lines of 64 bytes under the 64-byte swizzle,
    # as wgmma reads an operand from shared memory. Tokens take this order too, so the products
    # pair up. A lane that dequantizes loads one piece of 16 bytes for each of its rows.
    "fp8": Order(_ROWS, _COLUMNS, (0, 2, 1, 5, 3, 4, 6), swizzled=True),
}

# e2m1 codes lie as int4 codes do: nibble 4 * side + j belongs to operand register j. But their
# bits (mantissa, exponent low and high, sign) lie where kernels/fp4_*.h find them soonest.
_FOR_SHIFTS = tuple(
    (16 * side + place) % 32
    for side in range(2)
    for register in ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (-3, -2, -6, -5))
    for place in register
)
_FOR_TABLES = tuple(
    (16 * side + first + place) % 32
    for side in range(2)
    for first in (0, 8, 4, 12)
    for place in (0, 1, 2, 7)
)
SMALL_SCALES = "fp8-small-scales"
"""fp8's order, with the promise that no MX scale passes 2^7. That saves Hopper a multiplication."""
MODERATE_SCALES = {"fp8": "fp8-moderate-scales", "fp4-nvidia": "fp4-moderate-scales"}
"""Each key's order, with the promise that fp16 holds the MX weights: see `preshuffle`."""
ALTERNATING = "fp8-alternating"
"""fp8's order, with the promise that a panel's even rows share their scales, and so do its odd."""

ORDERS |= {
    SMALL_SCALES: ORDERS["fp8"],
    ALTERNATING: ORDERS["fp8"],
    "fp4-nvidia": replace(ORDERS["int4"], bits=_FOR_SHIFTS),
    "fp4": replace(ORDERS["int4"], bits=_FOR_TABLES),
    "fp4-mfma": replace(ORDERS["int4-mfma"], bits=_FOR_TABLES),
}
ORDERS |= {promising: ORDERS[plain] for plain, promising in MODERATE_SCALES.items()}


def has_small_scales(order: str, dtype: torch.dtype) -> bool:
    """Return whether an order's promise about MX scales is the one that kernels in `dtype` use."""
    if dtype == torch.float16:
        return order in MODERATE_SCALES.values()
    return order in (SMALL_SCALES, MODERATE_SCALES["fp8"])


def has_mfma(target: Target) -> bool:
    """Return whether the target's matrix unit is MFMA, which 64 lanes feed."""
    return target.arch in ("gfx90a", "gfx942", "gfx950")


def order_for(element: torch.dtype, target: Target) -> str:
    """Return the name of the order that the target's kernels read."""
    if element == E2M1:
        return "fp4-nvidia" if target.sm else "fp4-mfma" if has_mfma(target) else "fp4"
    if element != INT4:
        return "fp8"
    return "int4-mfma" if has_mfma(target) else "int4"
