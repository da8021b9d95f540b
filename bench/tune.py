"""Fit a Hopper cost model, and write it into the package. It takes about two minutes.

Run it after any change to a Hopper kernel or to their lists in `vllm_ckq/ops/`.
"""

import argparse
import dataclasses
import functools
import math
import random
import statistics
from collections.abc import Iterator, Sequence

import torch

from bench import fitting, timing, tune_experts
from vllm_ckq import ActivationFormat, preshuffle
from vllm_ckq.backends.base import Problem
from vllm_ckq.ops import fitted, hopper
from vllm_ckq.ops.bind import Call, bind
from vllm_ckq.ops.hopper_kernels import HopperKernel
from vllm_ckq.ops.plan import compile_all
from vllm_ckq.ops.product import token_form
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.synthetic import MODELS, AnyFormat, Format, Fp8Format, MxFormat

_SHAPES, _SMALL_SHAPES, _MOST_WEIGHTS = 44, 20, 2**28
_FEW_RANGES = (1, 2), (3, 4), (5, 8), (9, 16), (17, 32), (33, 64), (65, 128), (129, 256)
_BURST_RANGES = *_FEW_RANGES, (129, 512), (257, 1024), (513, hopper.SUSTAINED_TOKENS)
SUSTAINED_SHAPES, SUSTAINED_TOKENS = [*MODELS["Qwen3-8B"].linears(), (1536, 4096)], (2500, 4096)
LONGEST_BURST_FLOP, _GRAPH_FLOP = 2.2e11, 5e10

FORMATS: dict[str, AnyFormat] = {
    "int4": Format(),
    "int4-short-groups": Format(32, symmetric=False),
    "fp8": Fp8Format(),
    "mxfp8": MxFormat(8),
}

Times = dict[HopperKernel, float]
Cases = dict[tuple[Problem, int], Times]


def time_options(
    form: AnyFormat,
    activations: ActivationFormat | None,
    n: int,
    k: int,
    tokens: tuple[int, ...],
) -> Cases:
    """Return the microseconds of every option, for one shape."""
    plain = form.random_weight(n, k)
    first, dense = preshuffle(plain), plain.dequantize(form.dtype)
    problem = Problem.of(first, form.dtype, "auto", token_form(activations, first))
    copies = min(32, timing.UNCACHED_BYTES // 2 // first.nbytes + 2)
    weights = [dataclasses.replace(first, words=first.words.clone()) for _ in range(copies)]
    kernels = {kernel for m in tokens for kernel in hopper.options(problem, m)}
    compile_all(kernels, problem)
    calls = {kernel: bind(kernel, problem) for kernel in kernels}
    scratch = torch.zeros(4096, device="cuda").add_(1)
    keeper = timing.capture(scratch.clone)

    def measure(m: int) -> Times:
        x = torch.randn(m, k, device="cuda", dtype=form.dtype)
        exact = on_fp8_grid(x)
        y, expected = x.new_empty(m, n), (exact @ dense.T).float()
        used = weights[: max(2, int(_GRAPH_FLOP / (2 * m * n * k)))]

        def run(call: Call) -> None:
            # In a model, another kernel stands between two layers. In a layer benchmark, none does.
            for index, weight in enumerate(used):
                call(x, None, weight, None, y)
                if index % 2:
                    scratch.add_(1)

        graphs = {
            kernel: timing.capture(functools.partial(run, calls[kernel]), keeper)
            for kernel in hopper.options(problem, m)
        }
        for kernel in graphs:
            calls[kernel](exact, None, first, None, y.fill_(math.nan))
            timing.check(y, expected, f"{kernel} at {m} x {n} x {k}")
        if m > hopper.SUSTAINED_TOKENS:
            times = timing.interleaved(graphs, 1, timing.SETTLED_MILLISECONDS)
        else:
            times = fitting.burst_times(graphs)
        return {kernel: time / len(used) for kernel, time in times.items()}

    too_long = range(int(LONGEST_BURST_FLOP / (2 * n * k)), hopper.SUSTAINED_TOKENS)
    return {(problem, m): measure(m) for m in tokens if m not in too_long}


def burst_cases() -> list[tuple[int, int, tuple[int, ...]]]:
    """Draw N, K and token counts. No model's shapes are among them, but by chance."""
    draw, cases = random.Random(0), list[tuple[int, int, tuple[int, ...]]]()
    between = functools.partial(fitting.between, draw)
    while len(cases) < _SHAPES + _SMALL_SHAPES:
        small = len(cases) >= _SHAPES  # Few tiles make the choice count most.
        n, k = 128 * between(8, 48 if small else 448), 256 * between(2, 32 if small else 112)
        if n * k <= _MOST_WEIGHTS:
            cases.append((n, k, tuple(between(*limits) for limits in _BURST_RANGES)))
    return cases


def measure_all(kind: str) -> Cases:
    """Return the times that the model for a kind of weight is fitted to."""
    form = FORMATS[kind]
    cases: Cases = {}
    # An fp8 checkpoint may also leave activations in 16 bits, which fewer kernels serve.
    runs = [(form.activations, 1), (None, 2)] if form.activations else [(None, 1)]
    for activations, step in runs:
        for case in burst_cases()[::step]:
            cases |= time_options(form, activations, *case)
        for shape in SUSTAINED_SHAPES:
            cases |= time_options(form, activations, *shape, SUSTAINED_TOKENS)
    return cases


def linear_samples(cases: Cases) -> list[fitting.Sample]:
    """Return each time as the fit takes it."""
    return [
        fitting.Sample(
            hopper.weights_key(kernel, m),
            hopper.terms(kernel, problem, m),
            time,
            min(times.values()),
        )
        for (problem, m), times in cases.items()
        for kernel, time in times.items()
    ]


def expert_samples(kind: str) -> Iterator[fitting.Sample]:
    """Yield the times that the model for a kind of experts is fitted to."""
    for block in tune_experts.blocks(128 if kind in ("int4", "fp8") else 64):
        yield from tune_experts.time_block(FORMATS[kind], block)


def save(name: str, samples: Sequence[fitting.Sample]) -> None:
    """Fit a model and write it, and print how well it predicts the kernels that matter."""
    weights = fitting.fit(samples)
    timing.save(fitted.path(name), {"weights": weights})
    errors = [
        abs(fitted.microseconds(weights[key[0]][key[1]], terms) / time - 1)
        for key, terms, time, best in samples
        if time == best
    ]
    print(f"{len(errors)} cases: the median error for the best is {statistics.median(errors):.1%}")


def main() -> None:
    """Measure, fit and save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=FORMATS)
    parser.add_argument("--experts", action="store_true", help="for MoE blocks")
    options = parser.parse_args()
    timing.use_side_stream()
    if options.experts:
        save(f"experts-{options.kind}", list(expert_samples(options.kind)))
    else:
        save(options.kind, linear_samples(measure_all(options.kind)))


if __name__ == "__main__":
    main()
