"""Joins a kernel with the quantizer that it needs, if any."""

import functools
from collections.abc import Callable

from torch import Tensor

from vllm_ckq.backends import reference
from vllm_ckq.backends.base import Fp8Tokens, Kernel, Problem
from vllm_ckq.backends.triton.quantize import Quantize, load_quantizer
from vllm_ckq.layouts import Preshuffled, PreshuffledWeight

Call = Callable[
    [Tensor | Preshuffled, Tensor | None, PreshuffledWeight, Tensor | None, Tensor], None
]
"""Called with x as the user gave it, its static scale, the weight, the bias and y, it fills y."""


def quantizer(problem: Problem, form: Fp8Tokens, plain_torch: bool = False) -> Quantize:
    """Return the quantizer. Without an fp8 unit, no layer needs one, and torch's serves."""
    if plain_torch or not problem.target.has_fp8_unit:
        return functools.partial(reference.quantize, form, problem.k)
    return load_quantizer(problem, form)


def bind(kernel: Kernel, problem: Problem) -> Call:
    """Put the kernel on the current device."""
    launch, form = kernel.load(problem), problem.fp8_tokens
    if not kernel.takes_fp8 or form is None or form.source == "given":
        return lambda x, scale, weight, bias, y: launch(x, weight, bias, y)
    quantize = quantizer(problem, form, isinstance(kernel, reference.Reference))

    def call(
        x: Tensor | Preshuffled,
        scale: Tensor | None,
        weight: PreshuffledWeight,
        bias: Tensor | None,
        y: Tensor,
    ) -> None:
        launch(quantize(x, scale) if isinstance(x, Tensor) else x, weight, bias, y)

    return call
