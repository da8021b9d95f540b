"""What every backend of an MoE block is given, and the reference that defines its answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu

from vllm_ckq.backends.base import ALIGNMENT, Fp8Tokens, Problem, glu_macros, wide_linear
from vllm_ckq.glu import Glu
from vllm_ckq.layouts import PreshuffledWeight, unshuffle
from vllm_ckq.layouts.experts import PreshuffledExperts


class Routes(NamedTuple):
    """Slot `token * top_k + i` sends a token to expert `ids[token, i]` with a weight.

    `expert_map` turns that id into a local one. A slot whose id is out of range, before or after,
    adds nothing. All are contiguous: int32, fp32 and int32.
    """

    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None

    @property
    def map_size(self) -> int:
        """The length of `expert_map`, or 0 without one."""
        return 0 if self.expert_map is None else len(self.expert_map)


class Sorted(NamedTuple):
    """Slots grouped by expert, as `triton/routing.py` describes."""

    order: Tensor
    places: Tensor
    spans: Tensor


Product = Callable[[Tensor, Routes, Sorted | None, PreshuffledWeight, Tensor | None, Tensor], None]
"""Called with x, its routes, one of the experts' two matrices, its bias and y, it fills y."""


@dataclass(frozen=True)
class MoeProblem:
    """All that kernels know of a block before a call. `up` and `down` describe one expert.

    Unless it is `fused`, the first product stores its gates and ups, and torch activates them.
    """

    up: Problem
    down: Problem
    count: int
    top_k: int
    glu: Glu
    weight_on_input: bool
    fused: bool = True

    @staticmethod
    def of(
        experts: PreshuffledExperts,
        dtype: torch.dtype,
        dequant: str,
        top_k: int,
        glu: Glu,
        weight_on_input: bool,
        forms: tuple[Fp8Tokens | None, Fp8Tokens | None] = (None, None),
    ) -> "MoeProblem":
        """Describe a block. `up` counts its padding as features, and `down` enough to align y."""
        up = Problem.of(experts.gate_up, dtype, dequant, forms[0])
        down = Problem.of(experts.down, dtype, dequant, forms[1])
        up = replace(up, n=up.n // experts.count)
        down = replace(down, n=up.k + -up.k % ALIGNMENT)
        return MoeProblem(up, down, experts.count, top_k, glu, weight_on_input)

    def one(self, up: bool) -> Problem:
        """Return the first product or the second."""
        return self.up if up else self.down

    @property
    def macros(self) -> dict[str, int | str]:
        """What the C++ kernels need to know."""
        form = {"TOP_K": self.top_k, "WEIGHT_ON_INPUT": int(self.weight_on_input)}
        return {**form, **glu_macros(self.glu)}


Between = Callable[[Tensor], Tensor]
"""Turns each slot's gates and ups [slots, up.n / 2, 2] into the second product's input.

That is [slots, up.n / 2], with zeros as padding. A slot without an expert may hold anything.
"""


class MoeLaunch(Protocol):
    """A block on its device."""

    def __call__(
        self,
        x: Tensor,
        routes: Routes,
        experts: PreshuffledExperts,
        y: Tensor,
        between: Between | None = None,
    ) -> None:
        """Fill y [M, down.n] from an aligned x. Unfused, `between` may replace the activation."""


class MoeKernel(Protocol):
    """The kernels of a whole block, with their tile sizes. Instances are hashable values."""

    @property
    def name(self) -> str:
        """The family, as logs and docs call it."""

    def compile(self, problem: MoeProblem) -> object:
        """Build the binaries. This needs no GPU."""

    def load(self, problem: MoeProblem) -> MoeLaunch:
        """Put the binaries on the current device."""


def activate(glu: Glu, pairs: Tensor) -> Tensor:
    """Return the activation of gates and ups [..., 2], in fp32."""
    gate, up = pairs.float().unbind(-1)
    gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit) + glu.beta
    if glu.function == "silu":
        return gate * (glu.alpha * gate).sigmoid() * up
    return gelu(gate, approximate="tanh" if glu.function == "gelu_tanh" else "none") * up


def _local_ids(routes: Routes) -> Tensor:
    ids, table = routes.ids.long(), routes.expert_map
    if table is None:
        return ids
    return table[ids.clamp(0, len(table) - 1)].where((ids >= 0) & (ids < len(table)), -1)


@dataclass(frozen=True)
class MoeReference:
    """Plain torch in fp32, one expert after another. It waits for the device."""

    name: ClassVar[str] = "reference"

    def compile(self, problem: MoeProblem) -> None:
        """There is nothing to build."""

    def load(self, problem: MoeProblem) -> MoeLaunch:
        """Return the block's function."""

        def product(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, e: int) -> Tensor:
            rows = weight.n // problem.count
            dense = unshuffle(weight.rows(e * rows, rows)).dequantize()
            return wide_linear(x[:, : weight.k], dense, None if bias is None else bias[e])

        def launch(
            x: Tensor,
            routes: Routes,
            experts: PreshuffledExperts,
            y: Tensor,
            between: Between | None = None,
        ) -> None:
            ids, weights = _local_ids(routes).flatten(), routes.weights.detach().reshape(-1, 1)
            ones, top_k = torch.ones_like(weights), routes.ids.shape[1]
            before, after = (weights, ones) if problem.weight_on_input else (ones, weights)
            used = ids[(ids >= 0) & (ids < problem.count)].unique().tolist()
            slots_of = {e: torch.nonzero(ids == e)[:, 0] for e in used}
            pairs = weights.new_zeros(len(ids), problem.up.n // 2, 2)
            for e, slots in slots_of.items():
                rows = x.detach()[slots // top_k].float() * before[slots]
                both = product(rows, experts.gate_up, experts.gate_up_bias, e)
                pairs[slots] = both.unflatten(1, (-1, 2))
            inner = between(pairs) if between else activate(problem.glu, pairs)
            total = torch.zeros_like(y, dtype=torch.float32)
            for e, slots in slots_of.items():
                out = product(inner[slots].float(), experts.down, experts.down_bias, e)
                out = out[:, : y.shape[1]] * after[slots]
                total.index_put_((slots // top_k,), out, accumulate=True)
            y.copy_(total)

        return launch
