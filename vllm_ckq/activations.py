"""How activations are quantized to fp8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ckq.layouts import CHUNK_K
from vllm_ckq.weight import FP8_DTYPES


@dataclass(frozen=True, eq=False)
class ActivationFormat:
    """An fp8 format for an [M, K] input.

    Attributes:
        block: the (rows, columns) under one scale, as for a weight: (1, 128), (1, 64), or None for
            one scale per token. The scale is the block's largest magnitude over the dtype's.
        dtype: e4m3 or e5m2.
        scale: one positive fp32 value on the input's device, for static quantization per tensor.
            Larger inputs saturate. Only kernels read it, so it may be updated in place, and its
            value is not checked.

    Raises:
        ValueError: for any other block or dtype, or a scale of another dtype or size.
    """

    block: tuple[int, int] | None = None
    dtype: torch.dtype = torch.float8_e4m3fn
    scale: Tensor | None = None

    def __post_init__(self) -> None:
        if self.dtype not in FP8_DTYPES:
            raise ValueError(f"activations are quantized to one of {FP8_DTYPES}, not {self.dtype}")
        if self.block is not None:
            if len(self.block) != 2 or self.block[0] != 1 or self.block[1] < 1:
                raise ValueError(f"an activation block must be (1, columns), not {self.block}")
            if self.scale is not None:
                raise ValueError("a static scale covers the whole input, so block must be None")
        scale = self.scale
        if not (scale is None or isinstance(scale, Tensor)):
            raise ValueError(f"a static scale must be a tensor, not a {type(scale).__name__}")
        if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
            raise ValueError(
                f"a static scale must be one fp32 value, not {scale.dtype} {list(scale.shape)}"
            )

    def columns(self, k: int) -> int:
        """Return how many of `k` columns share a scale."""
        columns = k if self.block is None else min(self.block[1], k)
        if columns < k and columns % CHUNK_K:
            raise ValueError(
                f"an activation block must span the row or a multiple of {CHUNK_K}, not {columns}"
            )
        return columns
