"""The experts of one MoE block, as two matrices in device order.

Each expert's rows are padded to whole panels, and the experts follow one another. Gate and up rows
alternate, so the lane that holds a pair of rows can apply the activation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.layouts.orders import ALTERNATING, PANEL_ROWS
from vllm_ckq.layouts.preshuffled import PreshuffledWeight, preshuffle
from vllm_ckq.weight import QuantizedWeight, as_bytes

Biases = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class PreshuffledExperts:
    """What `preshuffle_experts` returns. Biases are [count, an expert's padded rows], or None."""

    gate_up: PreshuffledWeight
    down: PreshuffledWeight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    count: int

    @property
    def hidden(self) -> int:
        """Features of x and y."""
        return self.gate_up.k

    @property
    def intermediate(self) -> int:
        """Features between an expert's two products."""
        return self.down.k

    @property
    def device(self) -> torch.device:
        """Where the experts live."""
        return self.down.device

    @property
    def nbytes(self) -> int:
        """The memory that the experts hold."""
        parts = (self.gate_up, self.down, self.gate_up_bias, self.down_bias)
        return sum(part.nbytes for part in parts if part is not None)


def _joined(parts: Sequence[Tensor], ways: int, panel_rows: int) -> Tensor:
    """Turn `ways` equal runs of [rows, columns] into [expert, their rows in turn, columns]."""
    stacked = torch.stack(list(parts)).unflatten(0, (ways, -1)).permute(1, 2, 0, 3).flatten(1, 2)
    missing = -stacked.shape[1] % panel_rows
    return pad(stacked, (0, 0, 0, missing)) if missing else stacked


def _stacked(weights: Sequence[QuantizedWeight], ways: int) -> QuantizedWeight:
    first = weights[0]
    (n, k), (rows, columns) = first.shape, first.block

    def form(weight: QuantizedWeight) -> tuple[object, ...]:
        block = min(weight.block[0], n), min(weight.block[1], k)
        return block, weight.values.dtype, weight.is_mx, weight.zeros is None, weight.device

    if len(forms := set(map(form, weights))) > 1:
        raise ValueError(f"experts must share block, dtype, symmetry and device, not {forms}")
    shared = PANEL_ROWS if rows >= n else math.gcd(rows, PANEL_ROWS)
    step = 1 if ways > 1 or first.is_mx else shared
    block_of_step = torch.arange(0, n, step, device=first.values.device) // min(rows, n)

    def per_step(parts: Sequence[Tensor]) -> Tensor:
        blocks = torch.stack(list(parts))[:, block_of_step]
        return _joined(blocks.unbind(), ways, PANEL_ROWS // step).flatten(0, 1)

    values = _joined([weight.values.view(torch.uint8) for weight in weights], ways, PANEL_ROWS)
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    scales = per_step([as_bytes(weight.scales) for weight in weights])
    return QuantizedWeight(
        values.flatten(0, 1).view(first.values.dtype),
        scales.view(first.scales.dtype) if first.is_mx else scales,
        (step, columns),
        per_step(zeros) if zeros else None,
    )


def _paired(gates_then_ups: Sequence[QuantizedWeight]) -> PreshuffledWeight:
    weight, first = preshuffle(_stacked(gates_then_ups, 2)), gates_then_ups[0]
    rows = first.block[0]
    alike = rows >= first.shape[0] or rows % (PANEL_ROWS // 2) == 0
    return replace(weight, order=ALTERNATING) if alike and weight.order == "fp8" else weight


def can_pair(gate_up: QuantizedWeight) -> bool:
    """Return whether the border between the gates and the ups below them cuts no block."""
    return len(gate_up.scales) == 1 or gate_up.shape[0] % (2 * gate_up.block[0]) == 0


def preshuffle_pairs(gate_up: QuantizedWeight) -> PreshuffledWeight:
    """Reorder such a weight so that its gates and ups alternate."""
    inner, rows = gate_up.shape[0] // 2, gate_up.block[0]

    def half(index: int) -> QuantizedWeight:
        def cut(part: Tensor) -> Tensor:
            return part if len(part) == 1 else part.chunk(2)[index]

        zeros = None if gate_up.zeros is None else cut(gate_up.zeros)
        block = min(rows, inner), gate_up.block[1]
        return QuantizedWeight(cut(gate_up.values), cut(gate_up.scales), block, zeros, scan=False)

    return replace(_paired([half(0), half(1)]), n=2 * inner)


def _joined_biases(biases: Sequence[Tensor]) -> Tensor:
    rows = [row[:, None] for bias in biases for row in bias.detach()]
    return _joined(rows, len(biases), PANEL_ROWS)[..., 0].contiguous()


def preshuffle_experts(
    gates: Sequence[QuantizedWeight],
    ups: Sequence[QuantizedWeight],
    downs: Sequence[QuantizedWeight],
    biases: Biases | None = None,
) -> PreshuffledExperts:
    """Reorder E experts for `moe`, on the device where they lie.

    Args:
        gates, ups: E weights each, [I, H], all in one format.
        downs: E weights [H, I], all in one format.
        biases: those of gate, up and down: [E, I], [E, I] and [E, H], in x's dtype.

    Raises:
        ValueError: if the parts do not fit together, or a code or scale is out of range.
    """
    if not len(gates) == len(ups) == len(downs) > 0:
        raise ValueError("there must be as many gates, ups and downs, and at least one")
    count, (inner, hidden), device = len(gates), gates[0].shape, gates[0].values.device
    for weights, shape in ((*gates, *ups), (inner, hidden)), (downs, (hidden, inner)):
        for weight in weights:
            if (weight.shape, weight.values.device) != (shape, device):
                found = f"{list(weight.shape)} on {weight.values.device}"
                raise ValueError(
                    f"an expert's weight must be {list(shape)} on {device}, not {found}"
                )
    if biases and [isinstance(bias, Tensor) for bias in biases] != [True] * 3:
        raise ValueError("biases must be three tensors: those of gate, up and down")
    for bias, width in zip(biases or (), (inner, inner, hidden), strict=False):
        if (bias.shape, bias.device) != ((count, width), device):
            found = f"{list(bias.shape)} on {bias.device}"
            raise ValueError(f"a bias must be {[count, width]} on {device}, not {found}")
    up_bias = _joined_biases(biases[:2]) if biases else None
    down_bias = _joined_biases(biases[2:]) if biases else None
    gate_up, down = _paired([*gates, *ups]), preshuffle(_stacked(downs, 1))
    return PreshuffledExperts(gate_up, down, up_bias, down_bias, count)
