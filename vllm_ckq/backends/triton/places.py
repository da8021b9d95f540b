"""Where a preshuffled matrix keeps each word and each scale: see layouts/orders.py."""

import triton
import triton.language as tl


@triton.constexpr_function
def panel_scales(scale_rows: int) -> int:
    """Return how many scales a panel has for each group: one for each row, or for each 16."""
    return 64 if scale_rows == 1 else 4


@triton.jit
def row_features(first: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return the feature in each row of a tile. In the "int4" order, NVIDIA's lanes decide that."""
    if S.order == "int4":
        row = row // 16 * 16 + row % 8 * 2 + row % 16 // 8
    return first + row


@triton.jit
def _panel(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Tiles past the edge read the last panel again; their results are dropped."""
    return tl.minimum(row // 64, (rows - 1) // 64)


@triton.jit
def scale_index(
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Return where the scale and the zero point of an element lie."""
    CELLS: tl.constexpr = panel_scales(SCALE_ROWS)
    groups = (tl.cdiv(k, 64) * 64 - 1) // GROUP + 1
    return _panel(row, rows) * groups * CELLS + row % 64 // (64 // CELLS) + column // GROUP * CELLS


@triton.jit
def load_fp8(
    words: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    place: tl.tensor,
    k: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Load bytes or words of the "fp8" order. `place` counts a row's own from `chunk` on."""
    PIECE: tl.constexpr = 128 // UNIT.primitive_bitwidth
    line, piece = row % 64 // 16 * 16 + row % 2 * 8 + row % 16 // 2, place // PIECE
    inside = (piece // 4 * 256 + line * 4 + ((piece ^ line >> 1) & 3)) * PIECE + place % PIECE
    panel = _panel(row, rows).to(tl.int64) * tl.cdiv(k, 64) * (256 * PIECE)
    return tl.load(words.to(tl.pointer_type(UNIT)) + panel + inside + chunk * (256 * PIECE))


@triton.jit
def load_int4(
    words: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    inside: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Load words from the tile that holds each row."""
    tile = _panel(row, rows).to(tl.int64) * tl.cdiv(k, 64) * 4 + row % 64 // 16
    return tl.load(words + tile * 128 + inside + chunk * 512)
