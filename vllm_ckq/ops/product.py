"""What the layer API's products share: checks, alignment, and the plan of each layer shape."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.activations import ActivationFormat
from vllm_ckq.backends.base import ALIGNMENT, Fp8Tokens, Problem
from vllm_ckq.glu import Glu
from vllm_ckq.layouts import Preshuffled, PreshuffledWeight, stored_group
from vllm_ckq.layouts.orders import ORDERS, order_for
from vllm_ckq.ops.settings import Settings
from vllm_ckq.target import Target
from vllm_ckq.weight import QuantizedWeight

if TYPE_CHECKING:
    from vllm_ckq.ops.bind import Call
    from vllm_ckq.ops.plan import Plan

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16)
_ADDRESS_ALIGNMENT = 16
_plans: dict[tuple[object, ...], "Plan[Call]"] = {}


def check_dtype(dtype: torch.dtype) -> None:
    """Raise ValueError unless kernels have this dtype for x and y."""
    if dtype not in ACTIVATION_DTYPES:
        raise ValueError(f"activations and outputs must be fp16 or bf16, not {dtype}")


def check_preshuffled(weight: object) -> None:
    """Raise ValueError unless kernels can read the weight."""
    if not isinstance(weight, PreshuffledWeight):
        raise ValueError(f"weight must come from preshuffle(), but is a {type(weight).__name__}")


def check_operands(
    x: Tensor | Preshuffled, weight: PreshuffledWeight, bias: Tensor | None, dtype: torch.dtype
) -> None:
    """Raise ValueError unless the operands fit together, for an output of `dtype`."""
    check_preshuffled(weight)
    check_fit(x, weight, bias, dtype)


def check_fit(
    x: Tensor | Preshuffled | QuantizedWeight,
    weight: Preshuffled | QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    """The same for operands in any order."""
    n, k = weight.shape
    if x.shape[-1:] != (k,):
        raise ValueError(f"x must have shape [..., {k}], not {list(x.shape)}")
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but the weight on {weight.device}")
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((n,), dtype, x.device):
        raise ValueError(
            f"bias must be {dtype} [{n}] on {x.device}, "
            f"not {bias.dtype} {list(bias.shape)} on {bias.device}"
        )


def token_form(
    activations: ActivationFormat | None, operand: Tensor | Preshuffled
) -> Fp8Tokens | None:
    """Return what kernels need to know of the format, for an x with the operand's K and device."""
    if activations is None:
        return None
    scale, k = activations.scale, operand.shape[-1]
    if scale is not None and scale.device != operand.device:
        raise ValueError(f"the static scale is on {scale.device}, but x on {operand.device}")
    source = "dynamic" if scale is None else "static"
    return Fp8Tokens(activations.dtype, stored_group(activations.columns(k), k), source)


def aligned(x: Tensor) -> Tensor:
    """Return the matrix itself if kernels can read it, or else a copy padded with zeros."""
    (m, k), (row_stride, column_stride) = x.shape, x.stride()
    starts = x.data_ptr() | row_stride * x.element_size()
    misfit = k % ALIGNMENT or row_stride % ALIGNMENT or starts % _ADDRESS_ALIGNMENT
    if not misfit and column_stride == 1 and row_stride >= k:
        return x
    copy = x.new_zeros(m, k + -k % ALIGNMENT)
    copy[:, :k] = x.detach()
    return copy


def aligned_rows(x: Tensor) -> Tensor:
    """Return `aligned` of [..., K], with one row for each token."""
    return aligned(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def widened(weight: PreshuffledWeight) -> PreshuffledWeight:
    """Count enough of the layout's padding as features to align the rows of y."""
    return dataclasses.replace(weight, n=weight.n + -weight.n % ALIGNMENT)


def aligned_columns(
    weight: PreshuffledWeight, bias: Tensor | None
) -> tuple[PreshuffledWeight, Tensor | None]:
    """Return both as kernels read them, which may be wider."""
    if weight.n % ALIGNMENT:
        missing = 0, -weight.n % ALIGNMENT
        return widened(weight), None if bias is None else pad(bias.detach(), missing)
    if bias is not None and (bias.data_ptr() % _ADDRESS_ALIGNMENT or not bias.is_contiguous()):
        return weight, bias.clone(memory_format=torch.contiguous_format)
    return weight, bias


def cropped(y: Tensor, n: int) -> Tensor:
    """Return the first `n` columns of an output whose rows were aligned, with no gap in memory."""
    return y if y.shape[1] == n else y[:, :n].clone(memory_format=torch.contiguous_format)


def format_key(weight: PreshuffledWeight) -> tuple[object, ...]:
    """Return what weights have in common if they can share a plan."""
    stored = (weight.words.dtype, weight.scales.dtype, weight.zeros is None, weight.order)
    return weight.device, stored, weight.n, weight.k, weight.group, weight.scale_rows


def check_order(weight: PreshuffledWeight) -> None:
    """Raise ValueError if the weight was moved here from a device with another order."""
    target = Target.of(weight.device)
    if ORDERS[weight.order] is not ORDERS[order_for(weight.element, target)]:
        raise ValueError(f"the weight was not preshuffled on a {target.arch} device")


def plan_for(
    weight: PreshuffledWeight,
    dtype: torch.dtype,
    form: Fp8Tokens | None,
    settings: tuple[str, str],
    glu: Glu | None = None,
) -> "Plan[Call]":
    """Return the kernels for the weight's shape and formats, and build them the first time."""
    key = (format_key(weight), settings, dtype, form, glu)
    if (plan := _plans.get(key)) is None:
        # Importing Triton fixes its interpreter mode, which the CPU platform sets after our import.
        from vllm_ckq.ops.plan import linear_plan

        check_dtype(dtype)
        chosen = Settings(*settings)
        problem = dataclasses.replace(Problem.of(weight, dtype, chosen.dequant, form), glu=glu)
        check_order(weight)
        with torch.cuda.device_of(weight.words):
            plan = _plans[key] = linear_plan(problem, chosen.backend, weight)
    return plan


def multiply(
    x: Tensor | Preshuffled,
    form: Fp8Tokens | None,
    static_scale: Tensor | None,
    weight: PreshuffledWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: tuple[str, str],
    glu: Glu | None = None,
) -> Tensor:
    """Return the product of checked operands, with x an aligned or preshuffled matrix."""
    ways = 2 if glu else 1
    n, (weight, bias) = weight.n // ways, aligned_columns(weight, bias)
    plan, m = plan_for(weight, dtype, form, settings, glu), x.shape[0]
    y = weight.scales.new_empty(m, weight.n // ways, dtype=dtype)
    if m:
        with torch.cuda.device_of(y):
            plan.call_for(m)(x, static_scale, weight, bias, y)
    return cropped(y, n)
