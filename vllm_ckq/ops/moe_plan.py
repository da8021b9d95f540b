"""Which kernels serve an MoE block. Hopper has a rule, and other GPUs choose by trial."""

from dataclasses import replace

from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.moe import MoeKernel, MoeLaunch, MoeProblem, MoeReference
from vllm_ckq.layouts.experts import PreshuffledExperts
from vllm_ckq.ops import hopper_experts, tuning
from vllm_ckq.ops.choice import fits_hopper, shared_tiles, uses_reference
from vllm_ckq.ops.plan import Plan, compile_all, table_of
from vllm_ckq.ops.trial import MoeTrial

TIMED_TOKENS = (1, 4, 16, 64, 256, 512, 1024, 4096)
_MOST_UNSORTED_TOKENS = 4
_LEAST_TILE, _LARGEST_TILE = 16, 128


def _fits_hopper(problem: MoeProblem) -> bool:
    return fits_hopper(problem.up) and fits_hopper(problem.down)


def candidates(problem: MoeProblem, backend: str, m: int) -> list[Experts]:
    """Return the kernels that may serve up to `m` tokens, the likeliest first."""
    if _fits_hopper(problem) and backend in ("auto", "timed", "hip"):
        portable = candidates(problem, "triton", m) if backend == "timed" else []
        return [hopper_experts.choose(problem, m), *portable]
    sort = m > _MOST_UNSORTED_TOKENS or problem.top_k > Experts.MOST_UNSORTED_SLOTS
    # Counts vary around their mean, and a second tile would read an expert's weights again.
    tokens = min(max(2 * m * problem.top_k // problem.count, _LEAST_TILE), _LARGEST_TILE)
    # The shared tiles take x as it is.
    tiles = shared_tiles(replace(problem.up, fp8_tokens=None), backend, tokens if sort else 1)
    return [Experts(tile, sort) for tile in tiles]


def moe_plan(problem: MoeProblem, backend: str, experts: PreshuffledExperts) -> Plan[MoeLaunch]:
    """Return the block's kernels."""

    def load(kernel: MoeKernel) -> MoeLaunch:
        return kernel.load(problem)

    if uses_reference(problem.up, backend):
        return Plan([(1, MoeReference())], load)
    if _fits_hopper(problem) and backend in ("auto", "hip"):
        table = table_of(lambda m: candidates(problem, backend, m)[0])
        compile_all((kernel for _, kernel in table), problem)
        return Plan(table, load)
    options = {m: candidates(problem, backend, m) for m in TIMED_TOKENS}
    if not problem.up.target.is_gpu:  # Triton's interpreter
        return Plan([(m, kernels[0]) for m, kernels in options.items()], load)
    subject = tuning.Subject(
        problem,
        replace(problem.up, n=0, k=0),
        f"{problem.count} experts of {experts.hidden} x {experts.intermediate}",
        experts.device,
        load,
        lambda m: MoeTrial(problem, experts, m),
        in_graph=bool(problem.up.target.sm),  # There, a block's launches can outlast the flush.
    )
    return Plan(tuning.fastest(subject, options), load)
