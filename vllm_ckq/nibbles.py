"""Packing of 4-bit codes into 32-bit words, lowest nibble first."""

import torch
from torch import Tensor

PER_WORD = 8


def unpack(words: Tensor) -> Tensor:
    """Turn int32 [..., W] into uint8 [..., 8 W]."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).view(*words.shape[:-1], -1)


def pack(codes: Tensor) -> Tensor:
    """Turn uint8 [..., 8 W] into int32 [..., W]."""
    pairs = torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16)
    return pairs.contiguous().view(torch.int32)
