"""How a checkpoint stores one layer, and the way from there to a `QuantizedWeight`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ckq import nibbles
from vllm_ckq.weight import GROUP_MULTIPLE, QuantizedWeight


@dataclass(frozen=True)
class Part:
    """One matrix of a layer.

    Attributes:
        name: the tensor's name after the layer's.
        output_dim: the axis of the output features; the other one runs along K.
        packed_dim: the axis along which eight codes share a word, if any.
        decode: turns words into codes along the last axis.
    """

    name: str
    output_dim: int
    packed_dim: int | None = None
    decode: Callable[[Tensor], Tensor] = nibbles.unpack

    def shape(self, outputs: int, inputs: int, packed: bool = True) -> tuple[int, ...]:
        """Return the stored shape for that many output features and columns."""
        sizes = (inputs, outputs) if self.output_dim else (outputs, inputs)
        return tuple(
            -(-size // nibbles.PER_WORD) if packed and dim == self.packed_dim else size
            for dim, size in enumerate(sizes)
        )

    def unpacked(self, stored: Tensor) -> Tensor:
        """Return one element per code, with the axes as stored."""
        if self.packed_dim is None or stored.dtype != torch.int32:
            return stored
        return self.decode(stored.movedim(self.packed_dim, -1)).movedim(-1, self.packed_dim)


@dataclass(frozen=True)
class Scheme:
    """A layer's tensors and group size.

    Attributes:
        group: columns that share a scale, or None for one scale per row.
        zeros: None when the weight is symmetric.
        unused: names of tensors that the format stores and the product does not need.
    """

    group: int | None
    values: Part
    scales: Part
    zeros: Part | None
    unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.group is not None and (self.group < 1 or self.group % GROUP_MULTIPLE):
            raise ValueError(f"group size {self.group} is not a multiple of {GROUP_MULTIPLE}")

    @property
    def parts(self) -> tuple[Part, ...]:
        """The tensors that make the weight."""
        return (self.values, self.scales) + (() if self.zeros is None else (self.zeros,))

    def groups(self, k: int) -> int:
        """Return the number of scales in a row of `k` columns."""
        return 1 if self.group is None else -(-k // self.group)

    def read(
        self, tensors: Mapping[str, Tensor], n: int, k: int, first_column: int = 0
    ) -> QuantizedWeight:
        """Return the [n, k] weight in `tensors`.

        The values may be a shard that starts `first_column` columns into the span of the scales.
        Where that cuts a group, its scale is repeated over smaller groups.
        """

        def matrix(part: Part) -> Tensor:
            return part.unpacked(tensors[part.name]).movedim(part.output_dim, 0)[:n]

        group = self.group or first_column + k
        columns = math.gcd(group, first_column) if self.group else k
        starts = torch.arange(first_column, first_column + k, columns) // group

        def per_group(part: Part) -> Tensor:
            return matrix(part)[:, starts]

        zeros = None if self.zeros is None else per_group(self.zeros)
        values = matrix(self.values)[:, :k]
        return QuantizedWeight(values, per_group(self.scales), (1, columns), zeros)
