"""The linear layer, as a function and as the operator `torch.ops.ckq.linear`."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.ops.settings import Settings

if TYPE_CHECKING:
    from vllm_ckq.ops.plan import Plan

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16)
_ADDRESS_ALIGNMENT = 16
_plans: dict[tuple[object, ...], "Plan"] = {}


def linear(
    x: Tensor,
    weight: PreshuffledWeight,
    bias: Tensor | None = None,
    *,
    backend: str = "auto",
    dequant: str = "auto",
) -> Tensor:
    """Return `x @ W.T + bias`, summed in fp32 and rounded once. It computes no gradients.

    Args:
        x: fp16 or bf16 [..., K], with any strides, on the weight's device.
        weight: the [N, K] weight from `preshuffle`.
        bias: [N], of x's dtype.
        backend, dequant: as in `Settings`.

    Raises:
        ValueError: for a wrong dtype, device or shape, before anything is launched.
    """
    if torch.compiler.is_compiling():
        # The operator hides the choice of kernel, which torch.compile would otherwise freeze.
        tensors = (weight.words, weight.scales, weight.zeros, bias)
        y: Tensor = torch.ops.ckq.linear(
            x, *tensors, weight.n, weight.k, weight.group, backend, dequant
        )
        return y
    return _multiply(x, weight, bias, (backend, dequant))


def warm_up(
    weight: PreshuffledWeight, dtype: torch.dtype, *, backend: str = "auto", dequant: str = "auto"
) -> str:
    """Compile every kernel that `linear` can use for this weight and activation dtype.

    The first `linear` call does the same. Weights of equal shape and format share the work.

    Returns:
        Which kernel serves which numbers of tokens, as text for a log.
    """
    return _plan(_widened(weight), dtype, (backend, dequant)).summary


def _plan(weight: PreshuffledWeight, dtype: torch.dtype, settings: tuple[str, str]) -> "Plan":
    formats = (dtype, weight.scales.dtype, weight.zeros is None, weight.group)
    key = (weight.device, settings, weight.n, weight.k, *formats)
    if key not in _plans:
        # Importing Triton fixes its interpreter mode, which the CPU platform sets after our import.
        from vllm_ckq.ops.plan import Plan

        if dtype not in ACTIVATION_DTYPES:
            raise ValueError(f"activations must be fp16 or bf16, not {dtype}")
        with torch.cuda.device_of(weight.words):
            _plans[key] = Plan(weight, dtype, Settings(*settings))
    return _plans[key]


def _check(x: Tensor, weight: PreshuffledWeight, bias: Tensor | None) -> None:
    if not isinstance(weight, PreshuffledWeight):
        raise ValueError(f"weight must come from preshuffle(), but is a {type(weight).__name__}")
    if x.ndim == 0 or x.shape[-1] != weight.k:
        raise ValueError(f"x must have shape [..., {weight.k}], not {list(x.shape)}")
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but the weight on {weight.device}")
    if bias is not None and (bias.shape, bias.dtype, bias.device) != (
        (weight.n,),
        x.dtype,
        x.device,
    ):
        raise ValueError(
            f"bias must be {x.dtype} [{weight.n}] on {x.device}, "
            f"not {bias.dtype} {list(bias.shape)} on {bias.device}"
        )


def _aligned(x: Tensor) -> Tensor:
    """Return the matrix itself if kernels can read it, or else a copy padded with zeros."""
    (m, k), (row_stride, column_stride) = x.shape, x.stride()
    misfit = k % ALIGNMENT or row_stride % ALIGNMENT or x.data_ptr() % _ADDRESS_ALIGNMENT
    if not misfit and column_stride == 1 and row_stride >= k:
        return x
    copy = x.new_zeros(m, k + -k % ALIGNMENT)
    copy[:, :k] = x.detach()
    return copy


def _widened(weight: PreshuffledWeight) -> PreshuffledWeight:
    """Count enough of the layout's padding as features to align the rows of y."""
    return dataclasses.replace(weight, n=weight.n + -weight.n % ALIGNMENT)


def _multiply(
    x: Tensor, weight: PreshuffledWeight, bias: Tensor | None, settings: tuple[str, str]
) -> Tensor:
    _check(x, weight, bias)
    if x.ndim != 2:
        return _multiply(x.reshape(-1, weight.k), weight, bias, settings).view(
            *x.shape[:-1], weight.n
        )
    if weight.n % ALIGNMENT:
        wider = _widened(weight)
        bias = None if bias is None else pad(bias.detach(), (0, wider.n - weight.n))
        return _multiply(x, wider, bias, settings)[:, : weight.n].clone(
            memory_format=torch.contiguous_format
        )
    plan, m = _plan(weight, x.dtype, settings), x.shape[0]
    y = x.new_empty(m, weight.n)
    if bias is not None and (bias.data_ptr() % _ADDRESS_ALIGNMENT or not bias.is_contiguous()):
        bias = bias.clone(memory_format=torch.contiguous_format)
    if m:
        with torch.cuda.device_of(x):
            plan.launch_for(m)(_aligned(x), weight, bias, y)
    return y


_library = torch.library.Library("ckq", "DEF")
_library.define(
    "linear(Tensor x, Tensor words, Tensor scales, Tensor? zeros, Tensor? bias, "
    "int n, int k, int group, str backend, str dequant) -> Tensor"
)


def _operator(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    n: int,
    k: int,
    group: int,
    backend: str,
    dequant: str,
) -> Tensor:
    return _multiply(
        x, PreshuffledWeight(words, scales, zeros, n, k, group), bias, (backend, dequant)
    )


def _shape_only(
    x: Tensor, words: Tensor, scales: Tensor, zeros: object, bias: object, n: int, *rest: object
) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


_library.impl("linear", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("ckq::linear", _shape_only, lib=_library)
