"""A linear layer together with its neighbours, as operators that `plugin/fusion/` puts in graphs.

`ckq::add_norm` gives the RMS norm of x + residual, and that sum. `ckq::fused_linear` gives a
product and the same sum. With a residual, it multiplies the norm instead of x, in the order of any
`columns`. With a function, its weight comes from `preshuffle_pairs`, and it gives the activation.
`ckq::rotate` gives queries and keys after any norm of each head and the rotary embedding.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_ckq.activations import ActivationFormat
from vllm_ckq.backends.base import Fp8Tokens
from vllm_ckq.glu import FUNCTIONS, Glu
from vllm_ckq.layouts import Preshuffled, PreshuffledWeight
from vllm_ckq.ops.linear import OPERANDS, unpacked
from vllm_ckq.ops.product import (
    aligned_rows,
    check_operands,
    multiply,
    plan_for,
    token_form,
    widened,
)
from vllm_ckq.target import Target

if TYPE_CHECKING:
    from vllm_ckq.backends.triton.norm import Norm
    from vllm_ckq.backends.triton.rotation import Pair, Rotation

_GLUS = {function: Glu(function) for function in FUNCTIONS}


@functools.cache
def _norms(
    device: torch.device,
    dtype: torch.dtype,
    k: int,
    epsilon: float,
    form: Fp8Tokens | None = None,
    gathers: bool = False,
) -> tuple["Norm", "Norm"]:
    """Return the kernels for a product that takes 16 bits, and for one that takes fp8."""
    from vllm_ckq.backends.triton.norm import can_quantize, load_norm  # See `plan_for`.

    load = functools.partial(load_norm, Target.of(device), dtype, k, epsilon)
    plain = load(None, gathers)
    return plain, load(form) if form and can_quantize(form) and not gathers else plain


def _add_norm(x: Tensor, residual: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(x):
        norm = _norms(x.device, x.dtype, len(gain), epsilon)[0]
        y, total = norm(aligned_rows(x), aligned_rows(residual), gain, None)
    assert isinstance(y, Tensor)
    return y.view(x.shape), total.view(x.shape)


def warm_up_gated(
    weight: PreshuffledWeight,
    dtype: torch.dtype,
    *,
    activations: ActivationFormat | None,
    backend: str,
    dequant: str,
) -> str:
    """Do what `warm_up` does, for a product with SiLU. Any other is built at its first call."""
    form = token_form(activations, weight)
    return plan_for(widened(weight), dtype, form, (backend, dequant), _GLUS["silu"]).summary


def _fused_linear(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    epsilon: float,
    columns: Tensor | None,
    function: str | None,
    *operands: Any,
) -> tuple[Tensor, Tensor]:
    weight, bias, activations, settings = unpacked(*operands)
    check_operands(x, weight, bias, x.dtype)
    form, rows = token_form(activations, weight), aligned_rows(x)
    glu = _GLUS[function] if function else None
    scale = activations.scale if activations else None
    tokens: Tensor | Preshuffled
    if residual is None or gain is None:
        tokens, total = rows, x.new_empty(0)
    else:
        quantized = plan_for(widened(weight), x.dtype, form, settings, glu).takes_fp8(len(rows))
        with torch.cuda.device_of(x):
            norms = _norms(x.device, x.dtype, weight.k, epsilon, form, columns is not None)
            detail = scale if columns is None else columns
            tokens, total = norms[quantized](rows, aligned_rows(residual), gain, detail)
        total = total.view(x.shape)
    y = multiply(tokens, form, scale, weight, bias, x.dtype, settings, glu)
    return y.view(*x.shape[:-1], y.shape[1]), total


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype, *heads: Any) -> "Rotation":
    from vllm_ckq.backends.triton.rotation import Heads, load_rotation

    return load_rotation(Target.of(device), dtype, Heads(*heads))


def _rotate(
    queries: Tensor,
    keys: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    epsilon: float,
    positions: Tensor,
    table: Tensor,
) -> "Pair":
    gains = None if query_gain is None or key_gain is None else (query_gain, key_gain)
    size = table.shape[1]
    heads = queries.shape[1] // size, keys.shape[1] // size, size, epsilon if gains else None
    if len(positions) < len(queries):
        raise ValueError(f"{len(queries)} tokens have only {len(positions)} positions")
    with torch.cuda.device_of(queries):
        rotation = _rotation(queries.device, queries.dtype, *heads)
        both = aligned_rows(queries), aligned_rows(keys)
        return rotation(both, gains, positions.contiguous(), table.contiguous())


def _two_alike(first: Tensor, second: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), second.new_empty(second.shape)


def _shapes_only(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _gain, _epsilon, _columns, function, _words, _scales, _zeros, sizes, *_ = rest
    n = sizes[0] // (2 if function else 1)
    return x.new_empty(*x.shape[:-1], n), x.new_empty(0 if residual is None else x.shape)


_library = torch.library.Library("ckq", "FRAGMENT")
_library.define(
    "add_norm(Tensor x, Tensor residual, Tensor gain, float epsilon) -> (Tensor, Tensor)"
)
_library.define(
    "fused_linear(Tensor x, Tensor? residual, Tensor? gain, float epsilon, Tensor? columns, "
    f"str? function, {OPERANDS}) -> (Tensor, Tensor)"
)
_library.define(
    "rotate(Tensor queries, Tensor keys, Tensor? query_gain, Tensor? key_gain, float epsilon, "
    "Tensor positions, Tensor table) -> (Tensor, Tensor)"
)
_library.impl("add_norm", _add_norm, "CompositeExplicitAutograd")
_library.impl("fused_linear", _fused_linear, "CompositeExplicitAutograd")
_library.impl("rotate", _rotate, "CompositeExplicitAutograd")
torch.library.register_fake("ckq::add_norm", _two_alike, lib=_library)
torch.library.register_fake("ckq::rotate", _two_alike, lib=_library)
torch.library.register_fake("ckq::fused_linear", _shapes_only, lib=_library)
