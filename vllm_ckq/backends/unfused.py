"""The first half of an MoE block whose activation is left to torch.

The second product's kernel has no activation, so it multiplies by gate and up here.
"""

from dataclasses import replace

from torch import Tensor

from vllm_ckq.backends.moe import Between, MoeProblem, Product, Routes, Sorted, activate
from vllm_ckq.layouts.experts import PreshuffledExperts


def first_problem(problem: MoeProblem) -> MoeProblem:
    """Return a block whose second product gives each slot its gates and ups, unweighted."""
    return replace(problem, down=problem.up, top_k=1, weight_on_input=True)


def first_half(
    problem: MoeProblem,
    product: Product,
    x: Tensor,
    routes: Routes,
    slots: Sorted | None,
    experts: PreshuffledExperts,
    between: Between | None,
) -> Tensor:
    """Return the second product's input. `product` is the second one of `first_problem`."""
    count, weights = routes.ids.numel(), routes.weights.view(-1, 1)
    # The product reads its routes ahead of its turn (see `kernels/spans.h`). This copy of x is an
    # ordinary launch, so they are complete by then.
    if slots:
        order = slots.order.clamp(0, count - 1)  # Slots without an expert leave its end unwritten.
        rows = x.index_select(0, order // problem.top_k)
    else:
        rows = x.repeat_interleave(problem.top_k, 0)
    if problem.weight_on_input:
        rows *= weights[order] if slots else weights
    both = x.new_empty(count, problem.up.n)
    product(rows, routes, slots, experts.gate_up, experts.gate_up_bias, both)
    del rows
    both = both.index_select(0, slots.places.clamp(min=0)) if slots else both
    pairs = both.unflatten(1, (-1, 2))
    h = (between(pairs) if between else activate(problem.glu, pairs)).to(x.dtype)
    return h.index_select(0, order) if slots else h.contiguous()
