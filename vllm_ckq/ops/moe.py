"""An MoE block after its router, as a function and as the operator `torch.ops.ckq.moe`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from vllm_ckq.activations import ActivationFormat
from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.backends.moe import Between, MoeLaunch, MoeProblem, Routes
from vllm_ckq.glu import Glu
from vllm_ckq.layouts import PreshuffledWeight
from vllm_ckq.layouts.experts import PreshuffledExperts
from vllm_ckq.ops.product import aligned, check_dtype, check_order, cropped, format_key, token_form
from vllm_ckq.ops.settings import Settings

if TYPE_CHECKING:
    from vllm_ckq.ops.plan import Plan

_SILU = Glu()
_MOST_TOKENS = 2**15  # at once, which bounds the temporaries and keeps offsets into x in 32 bits
_plans: dict[tuple[object, ...], "Plan[MoeLaunch]"] = {}


class _Options(NamedTuple):
    """A call's settings, as part of a key. `element` and `block` are those of `activations`."""

    glu: Glu
    weight_on_input: bool
    backend: str
    dequant: str
    element: torch.dtype | None
    block: tuple[int, int] | None
    fused: bool = True


def moe(
    x: Tensor,
    experts: PreshuffledExperts,
    ids: Tensor,
    weights: Tensor,
    *,
    glu: Glu = _SILU,
    weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    activations: ActivationFormat | None = None,
    backend: str = "auto",
    dequant: str = "auto",
) -> Tensor:
    """Return each token's weighted sum of `down(glu(gate(x), up(x)))` over its experts.

    Args:
        x: fp16 or bf16 [M, H], with any strides.
        experts: from `preshuffle_experts`.
        ids: int32 or int64 [M, top k]. An id out of range, such as -1, adds nothing.
        weights: fp32 [M, top k].
        weight_on_input: whether weights multiply x, and not the experts' outputs.
        expert_map: int32, the local id of each global id, or -1 for another rank's expert.
        activations: a dynamic fp8 format that the input of each product may be quantized to.
        backend, dequant: as in `Settings`.

    Raises:
        ValueError: for a wrong dtype, device or shape, before anything is launched.
    """
    options = _options(glu, weight_on_input, activations, backend, dequant)
    if not torch.compiler.is_compiling():
        return _moe(x, Routes(ids, weights, expert_map), experts, options)
    both = experts.gate_up, experts.down
    tensors = [t for w in both for t in (w.words, w.scales, w.zeros)]
    tensors += [experts.gate_up_bias, experts.down_bias]
    sizes = [size for w in both for size in (w.n, w.k, w.group, w.scale_rows)]
    names = f"{both[0].order} {both[1].order} {glu.function} {backend} {dequant}"
    numbers = [glu.alpha, glu.beta, glu.limit]
    y: Tensor = torch.ops.ckq.moe(
        x,
        ids,
        weights,
        expert_map,
        tensors,
        [*sizes, experts.count],
        names,
        numbers,
        weight_on_input,
        options.element,
        options.block,
    )
    return y


def warm_up_moe(
    experts: PreshuffledExperts,
    dtype: torch.dtype,
    top_k: int,
    *,
    glu: Glu = _SILU,
    weight_on_input: bool = False,
    activations: ActivationFormat | None = None,
    backend: str = "auto",
    dequant: str = "auto",
) -> str:
    """Compile, check and time every kernel that `moe` can use, as its first call would.

    Returns:
        Which kernels serve which numbers of tokens, as text for a log.
    """
    options = _options(glu, weight_on_input, activations, backend, dequant)
    return _plan(experts, dtype, top_k, options).summary


def unfused_moe(
    x: Tensor, experts: PreshuffledExperts, routes: Routes, between: Between, **options: Any
) -> Tensor:
    """Return `moe` with `between` in place of its activation. torch.compile cannot trace it.

    It takes all the keywords of `warm_up_moe`, but keeps activations in 16 bits.
    """
    return _moe(x, routes, experts, _unfused(options), between)


def warm_up_unfused_moe(
    experts: PreshuffledExperts, dtype: torch.dtype, top_k: int, **options: Any
) -> None:
    """Do for `unfused_moe` what `warm_up_moe` does for `moe`."""
    _plan(experts, dtype, top_k, _unfused(options))


def _unfused(options: dict[str, Any]) -> _Options:
    return _options(**options)._replace(element=None, block=None, fused=False)


def _options(
    glu: Glu,
    weight_on_input: bool,
    activations: ActivationFormat | None,
    backend: str,
    dequant: str,
) -> _Options:
    if activations is None:
        return _Options(glu, weight_on_input, backend, dequant, None, None)
    if activations.scale is not None:
        raise ValueError("an MoE block has two products, so its activations take no static scale")
    block = activations.block and (activations.block[0], activations.block[1])  # A key is no list.
    return _Options(glu, weight_on_input, backend, dequant, activations.dtype, block)


def _plan(
    experts: PreshuffledExperts, dtype: torch.dtype, top_k: int, options: _Options
) -> "Plan[MoeLaunch]":
    formats = format_key(experts.gate_up), format_key(experts.down), experts.count
    key = (formats, dtype, top_k, options)
    if (plan := _plans.get(key)) is None:
        from vllm_ckq.ops.moe_plan import moe_plan  # It imports Triton: see `plan_for`.

        check_dtype(dtype)
        check_order(experts.gate_up)
        check_order(experts.down)
        chosen = Settings(options.backend, options.dequant)
        fp8 = None if options.element is None else ActivationFormat(options.block, options.element)
        forms = token_form(fp8, experts.gate_up), token_form(fp8, experts.down)
        problem = MoeProblem.of(
            experts, dtype, chosen.dequant, top_k, options.glu, options.weight_on_input, forms
        )
        problem = replace(problem, fused=options.fused)
        with torch.cuda.device_of(experts.down.words):
            plan = _plans[key] = moe_plan(problem, chosen.backend, experts)
    return plan


def _check(x: Tensor, routes: Routes, experts: PreshuffledExperts) -> None:
    if not isinstance(experts, PreshuffledExperts):
        raise ValueError(
            f"experts must come from preshuffle_experts(), not {type(experts).__name__}"
        )
    ids, weights, table = routes
    if x.shape[1:] != (experts.hidden,):
        raise ValueError(f"x must have shape [M, {experts.hidden}], not {list(x.shape)}")
    if ids.ndim != 2 or len(ids) != len(x) or not ids.shape[1] or weights.shape != ids.shape:
        shapes = f"{list(ids.shape)} and {list(weights.shape)}"
        raise ValueError(f"ids and weights must have shape [{len(x)}, top k], not {shapes}")
    if table is not None and (table.ndim != 1 or not len(table)):
        raise ValueError(f"expert_map must be a non-empty vector, not {list(table.shape)}")
    for name, tensor, dtypes in (
        ("x", x, (x.dtype,)),
        ("ids", ids, (torch.int32, torch.int64)),
        ("weights", weights, (torch.float32,)),
        ("expert_map", table, (torch.int32,)),
        ("biases", experts.gate_up_bias, (x.dtype,)),
        ("biases", experts.down_bias, (x.dtype,)),
    ):
        if tensor is not None and (tensor.dtype not in dtypes or tensor.device != experts.device):
            raise ValueError(
                f"{name} must be {' or '.join(map(str, dtypes))} on {experts.device}, "
                f"not {tensor.dtype} on {tensor.device}"
            )


def _moe(
    x: Tensor,
    routes: Routes,
    experts: PreshuffledExperts,
    options: _Options,
    between: Between | None = None,
) -> Tensor:
    _check(x, routes, experts)
    (m, hidden), (ids, weights, table) = x.shape, routes
    plan = _plan(experts, x.dtype, ids.shape[1], options)
    y = x.new_empty(m, hidden + -hidden % ALIGNMENT)
    table = None if table is None else table.contiguous()
    ids = ids if ids.dtype == torch.int32 else ids.clamp(-1, 2**31 - 1).int()
    most = _MOST_TOKENS if options.fused else max(m, 1)  # `between` takes all slots at once.
    with torch.cuda.device_of(x):
        for first in range(0, m, most):
            parts: tuple[Tensor, ...] = x, ids, weights, y
            if m > most:
                parts = tuple(part[first : first + most] for part in parts)
            routes = Routes(parts[1].contiguous(), parts[2].contiguous(), table)
            plan.call_for(len(parts[0]))(aligned(parts[0]), routes, experts, parts[3], between)
    return cropped(y, hidden)


_library = torch.library.Library("ckq", "FRAGMENT")
_library.define(
    "moe(Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, Tensor?[] tensors, int[] sizes, "
    "str names, float[] numbers, bool weight_on_input, ScalarType? element, int[]? block) "
    "-> Tensor"
)


def _operator(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    tensors: list[Any],
    sizes: list[Any],
    names: str,
    numbers: list[float],
    weight_on_input: bool,
    element: torch.dtype | None,
    block: list[int] | None,
) -> Tensor:
    up_order, down_order, function, backend, dequant = names.split()
    up_fields: list[Any] = [*tensors[:3], *sizes[:4], up_order]
    down_fields: list[Any] = [*tensors[3:6], *sizes[4:8], down_order]
    gate_up, down = PreshuffledWeight(*up_fields), PreshuffledWeight(*down_fields)
    experts = PreshuffledExperts(gate_up, down, tensors[6], tensors[7], sizes[8])
    glu, fp8 = Glu(function, *numbers), (element, (block[0], block[1]) if block else None)
    options = _Options(glu, weight_on_input, backend, dequant, *fp8)
    return _moe(x, Routes(ids, weights, expert_map), experts, options)


_library.impl("moe", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("ckq::moe", lambda x, *rest: x.new_empty(x.shape), lib=_library)
