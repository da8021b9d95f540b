"""Time the four linear layers of one decoder layer, beside every peer and the floor."""

import argparse
import contextlib
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from bench import plots, sides, timing
from bench.sides import Layer
from vllm_ckq import ActivationFormat, QuantizedWeight
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.synthetic import (
    DEVICE,
    MODELS,
    AnyFormat,
    Format,
    Fp8Format,
    MxFormat,
    stored_bytes,
)
from vllm_ckq.target import Target
from vllm_ckq.weight import MX_GROUP

Built = TypeVar("Built")
Graphs = Mapping[str, torch.cuda.CUDAGraph]
Timer = Callable[[Graphs, int], dict[str, float]]
"""Returns the microseconds of each side's graph for a number of tokens."""

_ROUNDS, _HOST_CALLS = 3, 200
_LIGHT_TOKENS, _LIGHT_MILLISECONDS = 32, 20  # These stay under the power limit.
_PEER_TOLERANCE = 2e-2  # Some peers round their partial sums to 16 bits.
# Rounding one operand to e4m3 costs 2.7e-2. DeepGEMM rounds the weights again, to new scales.
_FP8_TOLERANCE = 6e-2
_PRODUCT_SIZE = 8192
ALL_ROWS = slice(None)


def reason(error: BaseException) -> str:
    """Return the error on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


class Skipped(dict[str, str]):
    """Why each peer was left out, of the whole run or of one line. Other sides may not fail."""

    @contextlib.contextmanager
    def guard(self, side: str, where: str = "") -> Iterator[None]:
        """Record whatever a peer raises, and go on."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not sides.is_peer(side):
                raise
            why = self[side + where] = reason(error)
            print(f"{side}{where} is skipped: {why}", flush=True)
            traceback.print_tb(error.__traceback__, limit=-3)

    def others(self, names: Iterable[str], where: str) -> list[str]:
        """Return the sides that have not failed there."""
        return [side for side in names if side + where not in self]


def _large_product(form: AnyFormat) -> Callable[[], Tensor]:
    """Return the vendor's GEMM, in the fastest type that the format allows on this GPU."""
    size, target = _PRODUCT_SIZE, Target.of(torch.device("cuda"))
    if not (form.activations and target.has_fp8_unit):
        a, b = torch.randn(2, size, size, dtype=form.dtype, device="cuda")
        return lambda: torch.mm(a, b.T)
    a, b = (Fp8Format().random_weight(size, size).values for _ in range(2))
    if target.fnuz:
        a, b = ((matrix.float() / 2).to(torch.float8_e4m3fnuz) for matrix in (a, b))
    scale = torch.full((), 0.01, dtype=torch.float32, device="cuda")
    return lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=form.dtype, use_fast_accum=True)


def hardware_limits(form: AnyFormat) -> dict[str, float]:
    """Measure the bandwidth of a large copy, and the rate of a large dense product."""
    source, target = torch.randn(2, 2**29, device="cuda")
    # In a graph, copy_ would go to the copy engine, which is slower than a kernel.
    work: dict[str, Callable[[], object]] = {
        "copy": lambda: torch.neg(source, out=target),
        "product": _large_product(form),
    }
    for run in work.values():
        run()
    times = timing.interleaved({name: timing.capture(run) for name, run in work.items()}, 3, 2)
    return {
        "bytes_per_us": 2 * source.nbytes / times["copy"],
        "flop_per_us": 2 * _PRODUCT_SIZE**3 / times["product"],
    }


def floor(weights: Sequence[QuantizedWeight], m: int, limits: Mapping[str, float]) -> float:
    """Return the least microseconds: for each layer, the longer of moving and of multiplying."""
    total = 0.0
    for weight in weights:
        n, k = weight.shape
        moved = stored_bytes([weight]) + 2 * m * (n + k)
        total += max(moved / limits["bytes_per_us"], 2 * m * n * k / limits["flop_per_us"])
    return total


def _tolerance(side: str, form: AnyFormat, exact_inputs: bool) -> float:
    if form.activations and (side == "deep_gemm" or not exact_inputs):
        return _FP8_TOLERANCE
    return _PEER_TOLERANCE if sides.is_peer(side) else timing.TOLERANCE


def settled_times(graphs: Graphs, m: int) -> dict[str, float]:
    """The `Timer` that gives every side several full turns."""
    turn = _LIGHT_MILLISECONDS if m <= _LIGHT_TOKENS else timing.SETTLED_MILLISECONDS
    return timing.interleaved(graphs, _ROUNDS, turn)


def captured(
    names: Iterable[str], run: Callable[[str], None], skipped: Skipped, where: str
) -> Graphs:
    """Return a graph of `run` for each side that works."""
    for side in names:  # The peers share a workspace, which must not grow after a capture.
        with skipped.guard(side, where):
            run(side)
            torch.cuda.synchronize()  # A fault must show under its own side's name.
    graphs = {}
    for side in skipped.others(names, where):
        with skipped.guard(side, where):
            graphs[side] = timing.capture(functools.partial(run, side))
    return graphs


def time_sides(
    built: Mapping[str, list[Layer]],
    dense: Sequence[Tensor],
    m: int,
    form: AnyFormat,
    skipped: Skipped,
    timer: Timer = settled_times,
    rows: Tensor | slice = ALL_ROWS,
) -> dict[str, float]:
    """Return each side's microseconds per decoder layer, after checking `rows` of its results."""
    inputs = [torch.randn(m, matrix.shape[1], device=DEVICE, dtype=form.dtype) for matrix in dense]
    outputs: dict[str, dict[int, Tensor]] = {side: {} for side in built}
    where = f" at {m} tokens"

    def run(side: str) -> None:
        for index, layer in enumerate(built[side]):
            outputs[side][index % len(inputs)] = layer(inputs[index % len(inputs)])

    def check(exact_inputs: bool) -> None:
        expected = [x[rows].float() @ matrix.T for x, matrix in zip(inputs, dense, strict=True)]
        for side in skipped.others(graphs, where):
            graphs[side].replay()
            what = f"{side}{where} ({times[side]:.1f} us)"
            tolerance = _tolerance(side, form, exact_inputs)
            with skipped.guard(side, where):
                for index, y in outputs[side].items():
                    timing.check(y[rows], expected[index], what, tolerance)

    graphs = captured(built, run, skipped, where)
    totals = timer(graphs, m)
    times = {side: time * len(inputs) / len(built[side]) for side, time in totals.items()}
    check(exact_inputs=False)
    if form.activations:  # Inputs that quantize without loss allow a strict check of each graph.
        for x in inputs:
            x.copy_(on_fp8_grid(x))
        check(exact_inputs=True)
    return {side: times[side] for side in skipped.others(times, where)}


def speedups(times: Mapping[str, float]) -> dict[str, float]:
    """Return the times of the best peer, and of those that have bars of their own, over ckq's."""
    peers = [time for side, time in times.items() if sides.is_peer(side)]
    others = {"best peer": min(peers, default=None)}
    others |= {side: times.get(side) for side in ("triton", sides.HUMMING_FP8)}
    return {name: time / times["ckq"] for name, time in others.items() if time and "ckq" in times}


def report(m: int, times: Mapping[str, float], rows: list[dict[str, Any]]) -> None:
    """Print one line of results, and add it to the result file's rows."""
    if not rows or rows[-1]["microseconds"].keys() != times.keys():
        print("tokens", *(f"{side:>14}" for side in times), " others / ckq")
    ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in speedups(times).items())
    print(f"{m:6}", *(f"{time:14.1f}" for time in times.values()), "", ratios, flush=True)
    rows.append({"tokens": m, "microseconds": {side: round(t, 1) for side, t in times.items()}})


def build_sides(
    names: Sequence[str], build: Callable[[str], Built]
) -> tuple[dict[str, Built], Skipped]:
    """Return the sides that were built, and why each of the other peers could not be."""
    built, skipped = {}, Skipped()
    for side in names:
        with skipped.guard(side):
            built[side] = build(side)
    return built, skipped


def host_microseconds(layer: Layer, x: Tensor) -> float:
    """Return the time that Python spends on one call, without graphs."""
    layer(x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        layer(x)
    return (time.perf_counter() - start) * 1e6 / _HOST_CALLS


def parse_options(
    parser: argparse.ArgumentParser, side_names: Sequence[str], formats: Sequence[str]
) -> tuple[argparse.Namespace, AnyFormat]:
    """Add the options for tokens, sides and format, and read the command line."""
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 3968])
    parser.add_argument("--sides", choices=side_names, nargs="+", help="default: all that apply")
    parser.add_argument("--group", type=int, default=128, help="for fp8, the side of a block")
    parser.add_argument("--asymmetric", action="store_true", help="for w4a16")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    plots.add_result_options(parser, formats)
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    activations = ActivationFormat() if options.activations == "fp8" else None
    if activations and options.format not in ("w4a16", "mxfp4"):
        parser.error("--activations is for 4-bit weights")
    if sides.HUMMING_FP8 in (options.sides or ()) and not activations:
        parser.error(f"{sides.HUMMING_FP8} competes only under --activations fp8")
    if options.format == "w4a16":
        return options, Format(options.group, not options.asymmetric, dtype, activations)
    if options.asymmetric:
        parser.error(f"{options.format} has no zero points")
    if options.format == "fp8":
        return options, Fp8Format((options.group, options.group), dtype)
    options.group = MX_GROUP
    return options, MxFormat(int(options.format.removeprefix("mxfp")), dtype, activations)


def save(benchmark: str, options: argparse.Namespace, results: Mapping[str, Any]) -> None:
    """Write the results with their options, and their plot."""
    names = ("model", "format", "activations", "group", "asymmetric", "dtype")
    described = {name: getattr(options, name) for name in names}
    path = plots.result_path(benchmark, options)
    timing.save(path, {**described, **results}, ("torch", "triton", "vllm"))
    plots.draw(path)


@torch.no_grad()
def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-8B")
    parser.add_argument(
        "--activations", choices=["declared", "fp8"], default="declared", help="ckq's setting"
    )
    options, form = parse_options(parser, sides.SIDES, list(sides.FORMAT_PEERS))
    model = MODELS[options.model]
    timing.use_side_stream()
    torch.manual_seed(0)
    weights = [form.random_weight(*shape) for shape in model.linears()]
    copies = max(4, math.ceil(2 * timing.UNCACHED_BYTES / sum(w.values.numel() for w in weights)))
    built, skipped = build_sides(
        options.sides or sides.default_sides(options.format, form),
        lambda side: sides.build(side, model, form, weights * copies),
    )

    dense, limits = [weight.dequantize() for weight in weights], hardware_limits(form)
    rows: list[dict[str, Any]] = []
    for m in options.tokens:
        times = time_sides(built, dense, m, form, skipped)
        report(m, times | {"floor": floor(weights, m, limits)}, rows)

    x, host = torch.randn(1, model.hidden, device=DEVICE, dtype=form.dtype), {}
    for side, layers in built.items():
        with skipped.guard(side, " without graphs"):
            host[side] = round(host_microseconds(layers[0], x), 1)
    load = sides.load_cost(model, form, weights)
    print(f"host microseconds per call: {host}\nloading: {load}")
    results = {"rows": rows, "host_microseconds": host, "skipped": skipped, **load, **limits}
    save("layers", options, results)


if __name__ == "__main__":
    main()
