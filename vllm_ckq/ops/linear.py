"""The linear layer, as a function and as the operator `torch.ops.ckq.linear`."""

import torch
from torch import Tensor

from vllm_ckq.activations import ActivationFormat
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.ops.product import (
    aligned_rows,
    check_operands,
    check_preshuffled,
    multiply,
    plan_for,
    token_form,
    widened,
)


def linear(
    x: Tensor,
    weight: PreshuffledWeight,
    bias: Tensor | None = None,
    *,
    activations: ActivationFormat | None = None,
    backend: str = "auto",
    dequant: str = "auto",
) -> Tensor:
    """Return `x @ W.T + bias`, summed in fp32 and rounded once. It computes no gradients.

    Args:
        x: fp16 or bf16 [..., K], with any strides, on the weight's device.
        weight: the [N, K] weight from `preshuffle`.
        bias: [N], of x's dtype.
        activations: the fp8 format that x is quantized to wherever that is faster.
        backend, dequant: as in `Settings`.

    Raises:
        ValueError: for a wrong dtype, device or shape, before anything is launched.
    """
    if not torch.compiler.is_compiling():
        return _linear(x, weight, bias, activations, (backend, dequant))
    # The operator hides the choice of kernel, which torch.compile would otherwise freeze.
    sizes = [weight.n, weight.k, weight.group, weight.scale_rows]
    stored = (weight.words, weight.scales, weight.zeros, sizes, weight.order)
    form = (activations.block, activations.dtype, activations.scale) if activations else ()
    y: Tensor = torch.ops.ckq.linear(x, *stored, bias, backend, dequant, *form)
    return y


def warm_up(
    weight: PreshuffledWeight,
    dtype: torch.dtype,
    *,
    activations: ActivationFormat | None = None,
    backend: str = "auto",
    dequant: str = "auto",
) -> str:
    """Compile every kernel that `linear` can use for this weight and activation dtype.

    The first `linear` call does the same. Weights of equal shape and format share the work.

    Returns:
        Which kernel serves which numbers of tokens, as text for a log.
    """
    check_preshuffled(weight)
    form = token_form(activations, weight)
    return plan_for(widened(weight), dtype, form, (backend, dequant)).summary


def _linear(
    x: Tensor,
    weight: PreshuffledWeight,
    bias: Tensor | None,
    activations: ActivationFormat | None,
    settings: tuple[str, str],
) -> Tensor:
    check_operands(x, weight, bias, x.dtype)
    form = token_form(activations, weight)
    static_scale = activations.scale if activations else None
    y = multiply(aligned_rows(x), form, static_scale, weight, bias, x.dtype, settings)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.n)


OPERANDS = (
    "Tensor words, Tensor scales, Tensor? zeros, int[] sizes, str order, "
    "Tensor? bias, str backend, str dequant, "
    "int[]? x_block=None, ScalarType? x_dtype=None, Tensor? x_scale=None"
)
"""The operator's arguments after x."""


def unpacked(
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    sizes: tuple[int, int, int, int],
    order: str,
    bias: Tensor | None,
    backend: str,
    dequant: str,
    x_block: tuple[int, int] | None = None,
    x_dtype: torch.dtype | None = None,
    x_scale: Tensor | None = None,
) -> tuple[PreshuffledWeight, Tensor | None, ActivationFormat | None, tuple[str, str]]:
    """Return the weight, bias, activations and settings that `OPERANDS` stand for."""
    weight = PreshuffledWeight(words, scales, zeros, *sizes, order)
    activations = ActivationFormat(x_block, x_dtype, x_scale) if x_dtype else None
    return weight, bias, activations, (backend, dequant)


def _shape_only(
    x: Tensor, words: Tensor, scales: Tensor, zeros: object, sizes: list[int], *rest: object
) -> Tensor:
    return x.new_empty(*x.shape[:-1], sizes[0])


_library = torch.library.Library("ckq", "DEF")
_library.define(f"linear(Tensor x, {OPERANDS}) -> Tensor")
_library.impl("linear", lambda x, *rest: _linear(x, *unpacked(*rest)), "CompositeExplicitAutograd")
torch.library.register_fake("ckq::linear", _shape_only, lib=_library)
