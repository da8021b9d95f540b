"""What every backend is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from vllm_ckq.layouts.fragments import CHUNK_K, WHOLE_ROW, PreshuffledWeight

ALIGNMENT = 8
"""Kernels move pieces of 8 values. The address, row stride and width of x and y are multiples."""


@dataclass(frozen=True)
class Target:
    """A device, by architecture name: `sm90`, `gfx1151` or `cpu`."""

    arch: str
    processors: int = 1

    @staticmethod
    def of(device: torch.device) -> "Target":
        """Describe a device of this machine."""
        if device.type != "cuda":
            return Target(device.type)
        found = torch.cuda.get_device_properties(device)
        # ROCm's capability numbers are ambiguous; its name may carry features, as in gfx942:xnack-.
        name = found.gcnArchName.split(":")[0] if torch.version.hip else None
        return Target(name or f"sm{found.major}{found.minor}", found.multi_processor_count)

    @property
    def is_gpu(self) -> bool:
        """Whether kernels can be compiled for it."""
        return self.arch.startswith(("sm", "gfx"))

    @property
    def rdna(self) -> int:
        """3 or 4 for the RDNA generations that have C++ kernels, and otherwise 0."""
        return {"gfx110": 3, "gfx115": 3, "gfx120": 4}.get(self.arch[:-1], 0)

    @property
    def default_dequant(self) -> str:
        """On RDNA3, rounding a weight to nearest would take ALU time from WMMA."""
        return "unbiased" if self.rdna == 3 else "nearest"

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability as one number, or 0 for other vendors."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0


@dataclass(frozen=True)
class Problem:
    """All that a kernel knows of a layer before a call: everything but the number of tokens."""

    target: Target
    dtype: torch.dtype
    scale_dtype: torch.dtype
    has_zeros: bool
    group: int
    n: int
    k: int
    dequant: str = "nearest"

    @staticmethod
    def of(weight: PreshuffledWeight, dtype: torch.dtype, dequant: str = "auto") -> "Problem":
        """Describe the product of `weight` with activations of `dtype`."""
        target = Target.of(weight.device)
        if dequant == "auto":
            dequant = target.default_dequant
        return Problem(
            target,
            dtype,
            weight.scales.dtype,
            weight.zeros is not None,
            weight.group,
            *weight.shape,
            dequant if target.rdna and dtype == torch.bfloat16 else "nearest",
        )

    @property
    def chunks(self) -> int:
        """The number of 64-column chunks in a row."""
        return -(-self.k // CHUNK_K)

    def step_chunks(self, most: int) -> int:
        """Return the longest step, up to `most` chunks, that tiles both K and the groups."""

        for chunks in range(most, 1, -1):
            step = chunks * CHUNK_K
            nested = self.group == WHOLE_ROW or step % self.group == 0 or self.group % step == 0
            if nested and self.chunks % chunks == 0:
                return chunks
        return 1


Launch = Callable[[Tensor, PreshuffledWeight, Tensor | None, Tensor], None]
"""Called with x [M, K], the weight, the bias and y [M, N], it fills y."""


class Kernel(Protocol):
    """One kernel with its tile sizes. Instances are hashable values."""

    @property
    def name(self) -> str:
        """The kernel's family, as logs and docs call it."""

    def compile(self, problem: Problem) -> object:
        """Build the binary for `problem.target`. This needs no GPU and is safe in threads."""

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
