"""The product in plain torch. It defines the right answer, and serves where there is no GPU."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import linear

from vllm_ckq.backends.base import Launch, Problem
from vllm_ckq.layouts import PreshuffledWeight, unshuffle


@dataclass(frozen=True)
class Reference:
    """Undoes the preshuffle on every call and multiplies in fp32. It keeps no dense copy."""

    name: ClassVar[str] = "reference"

    def compile(self, problem: Problem) -> None:
        """There is nothing to build."""

    def load(self, problem: Problem) -> Launch:
        """Return the product function."""
        return _multiply


def _multiply(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
    dense = unshuffle(weight).dequantize()
    y.copy_(linear(x[:, : weight.k].float(), dense, None if bias is None else bias.float()))
