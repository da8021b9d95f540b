"""A list of linear layers in one launch."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.layouts import CHUNK_K, TILE_ROWS, WHOLE_ROW, Preshuffled, PreshuffledWeight
from vllm_ckq.ops.product import (
    aligned,
    aligned_columns,
    check_dtype,
    check_operands,
    check_order,
    cropped,
    format_key,
)
from vllm_ckq.ops.scaled import given_tokens
from vllm_ckq.ops.settings import Settings

if TYPE_CHECKING:
    from vllm_ckq.backends.grouped import GroupLaunch, Product
    from vllm_ckq.ops.plan import Plan

_plans: dict[tuple[object, ...], "Plan[GroupLaunch]"] = {}


def grouped_gemm(
    xs: Sequence[Tensor | Preshuffled],
    weights: Sequence[PreshuffledWeight],
    biases: Sequence[Tensor | None] | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
    dequant: str = "auto",
) -> list[Tensor]:
    """Return `x @ W.T + bias` for each x and weight. Those of one format share one launch.

    Args:
        xs: each an fp16 or bf16 [M, K], as for `linear`, or an fp8 one, as for `scaled_matmul`.
        weights: from `preshuffle`. Each product has its own M, N and K, and M may be 0.
        biases: each [N] in the output's dtype, or None.
        dtype: the output's where x is fp8. Otherwise the output has x's.
        backend, dequant: as in `Settings`.

    Raises:
        ValueError: for a wrong dtype, device or shape, before anything is launched.
    """
    from vllm_ckq.backends.grouped import Product  # It imports Triton: see `plan_for`.

    settings, biases = Settings(backend, dequant), [None] * len(xs) if biases is None else biases
    if not len(xs) == len(weights) == len(biases):
        raise ValueError(f"there are {len(xs)} xs, {len(weights)} weights and {len(biases)} biases")
    alike: dict[tuple[object, ...], _Alike] = {}
    ys = []
    for x, weight, bias in zip(xs, weights, biases, strict=True):
        out = x.dtype if isinstance(x, Tensor) else dtype
        check_operands(x, weight, bias, out)
        if len(shape := x.shape) != 2:
            raise ValueError(f"each x must be a matrix, not {list(shape)}")
        x, form = (aligned(x), None) if isinstance(x, Tensor) else given_tokens(x, weight)
        weight, bias = aligned_columns(weight, bias)
        if (kind := alike.get(key := (format_key(weight), out, form))) is None:
            check_dtype(out)
            check_order(weight)
            kind = alike[key] = _Alike(weight.device, Problem.of(weight, out, dequant, form), [])
        ys.append(weight.scales.new_empty((shape[0], weight.n), dtype=out))
        if shape[0]:
            kind.products.append(Product(x, weight, bias, ys[-1]))
    used = [kind for kind in alike.values() if kind.products]
    for (device, problem), products in _by_format(used).items():
        with torch.cuda.device_of(products[0].y):
            mean = sum(product.y.shape[0] for product in products) // len(products)
            _plan(device, problem, settings.backend).call_for(mean)(products)
    return [cropped(y, weight.n) for y, weight in zip(ys, weights, strict=True)]


class _Alike(NamedTuple):
    """Products that differ only in their tensors and in M."""

    device: torch.device
    problem: Problem
    products: list["Product"]


def _by_format(kinds: list[_Alike]) -> dict[tuple[torch.device, Problem], list["Product"]]:
    """Join products that one kernel can compute. A whole row may pass for a group as wide."""
    problems = [kind.problem for kind in kinds]
    groups = {problem.group for problem in problems}
    x_groups = {problem.fp8_tokens.group for problem in problems if problem.fp8_tokens}
    joined: dict[tuple[torch.device, Problem], list[Product]] = defaultdict(list)
    for device, problem, products in kinds:

        def common(own: int, others: set[int], width: int = problem.chunks * CHUNK_K) -> int:
            return own if own != WHOLE_ROW else min(g for g in others if g >= width)

        if form := problem.fp8_tokens:
            form = dataclasses.replace(form, group=common(form.group, x_groups))
        group, rows = common(problem.group, groups), min(problem.scale_rows, TILE_ROWS)
        any_shape = dataclasses.replace(
            problem,
            n=0,
            k=ALIGNMENT,
            group=group,
            scale_rows=rows,
            fp8_tokens=form,
            small_scales=False,
        )
        joined[device, any_shape] += products
    return joined


def _plan(device: torch.device, problem: Problem, backend: str) -> "Plan[GroupLaunch]":
    if (key := (device, problem, backend)) not in _plans:
        from vllm_ckq.ops.grouped_plan import grouped_plan

        _plans[key] = grouped_plan(problem, backend, device)
    return _plans[key]
