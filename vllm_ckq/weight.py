"""The one description of a quantized weight, whatever checkpoint it came from."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SYMMETRIC_ZERO = 8
MAX_CODE = 15
GROUP_MULTIPLE = 16


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [N, K] weight whose element (n, k) is `(values[n, k] - zeros[n, g]) * scales[n, g]`.

    Attributes:
        values: uint8 [N, K], one int4 code from 0 to 15 per element.
        scales: fp16, bf16 or fp32, one per block. They are used as stored.
        block: the (rows, columns) that one scale covers: (1, 128) for groups of 128, (1, K) per
            channel. The last block of a row or column may be ragged.
        zeros: uint8 zero points shaped as `scales`, or None when all are 8.

    Raises:
        ValueError: if the parts do not fit together, or a code or scale is out of range.
    """

    values: Tensor
    scales: Tensor
    block: tuple[int, int]
    zeros: Tensor | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or self.values.numel() == 0:
            raise ValueError(f"values must be a non-empty matrix, not {list(self.values.shape)}")
        if len(self.block) != 2 or min(self.block) < 1:
            raise ValueError(f"block must be two positive sizes, not {self.block}")
        (n, k), (rows, columns) = self.shape, self.block
        if columns < k and columns % GROUP_MULTIPLE:
            raise ValueError(
                f"a block must span the row or a multiple of {GROUP_MULTIPLE}, not {columns}"
            )
        blocks = (-(-n // rows), -(-k // columns))
        self._check("values", self.values, (torch.uint8,), (n, k))
        self._check("scales", self.scales, SCALE_DTYPES, blocks)
        if self.zeros is not None:
            self._check("zeros", self.zeros, (torch.uint8,), blocks)

    def _check(
        self, name: str, part: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, int]
    ) -> None:
        if part.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {part.dtype}")
        if part.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(part.shape)}")
        if part.device != self.values.device:
            raise ValueError(f"{name} are on {part.device}, but values on {self.values.device}")
        if part.is_floating_point():
            if not part.isfinite().all():
                raise ValueError(f"{name} hold a NaN or an infinity")
        elif part.max() > MAX_CODE:
            raise ValueError(f"{name} must lie between 0 and {MAX_CODE}")

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K): output and input features."""
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dense [N, K] weight. fp32 is exact for 16-bit scales, and fp64 for all."""
        (n, k), (rows, columns) = self.shape, self.block
        exact, columns = torch.promote_types(dtype, torch.float32), min(columns, k)

        def per_row(part: Tensor) -> Tensor:
            return part.to(exact).repeat_interleave(min(rows, n), 0)[:n, :, None]

        codes = pad(self.values, (0, -k % columns)).to(exact).reshape(n, -1, columns)
        codes -= SYMMETRIC_ZERO if self.zeros is None else per_row(self.zeros)
        return codes.mul_(per_row(self.scales)).flatten(1)[:, :k].to(dtype)
