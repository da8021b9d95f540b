"""The function between an MLP's two products."""

import math
from dataclasses import dataclass

FUNCTIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Glu:
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + beta)`.

    Attributes:
        function: `gelu`, `gelu_tanh`, or `silu`, which is `g * sigmoid(alpha * g)`.

    Raises:
        ValueError: for another function, or a number that makes no sense.
    """

    function: str = "silu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"the function must be one of {FUNCTIONS}, not {self.function!r}")
        if not (math.isfinite(self.alpha + self.beta) and self.limit > 0):
            raise ValueError(f"alpha and beta must be finite, and the limit positive: {self}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError("only silu has an alpha")
