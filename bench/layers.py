"""Time the four linear layers of one decoder layer, beside every peer and the floor."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench import plots, sides, timing
from bench.sides import Layer
from vllm_ckq import QuantizedWeight
from vllm_ckq.synthetic import MODELS, Format, stored_tensors

_ROUNDS, _HOST_CALLS = 3, 200
_LIGHT_TOKENS, _LIGHT_MILLISECONDS = 32, 20  # These stay under the power limit.
_PEER_TOLERANCE = 2e-2  # Some peers round their partial sums to 16 bits.


def hardware_limits(dtype: torch.dtype) -> dict[str, float]:
    """Measure the bandwidth of a large copy, and the rate of a large dense product."""
    source, target = torch.randn(2, 2**29, device="cuda")
    a, b, c = torch.randn(3, 8192, 8192, dtype=dtype, device="cuda")
    # In a graph, copy_ would go to the copy engine, which is slower than a kernel.
    work: dict[str, Callable[[], object]] = {
        "copy": lambda: torch.neg(source, out=target),
        "product": lambda: torch.mm(a, b.T, out=c),
    }
    for run in work.values():
        run()
    times = timing.interleaved({name: timing.capture(run) for name, run in work.items()}, 3, 2)
    return {
        "bytes_per_us": 2 * source.nbytes / times["copy"],
        "flop_per_us": 2 * a.shape[0] ** 3 / times["product"],
    }


def floor(weights: Sequence[QuantizedWeight], m: int, limits: Mapping[str, float]) -> float:
    """Return the least microseconds: for each layer, the longer of moving and of multiplying."""
    total = 0.0
    for weight in weights:
        n, k = weight.shape
        moved = sum(tensor.nbytes for tensor in stored_tensors(weight).values()) + 2 * m * (n + k)
        total += max(moved / limits["bytes_per_us"], 2 * m * n * k / limits["flop_per_us"])
    return total


def time_sides(
    built: Mapping[str, list[Layer]], dense: Sequence[Tensor], m: int, dtype: torch.dtype
) -> dict[str, float]:
    """Return each side's microseconds per decoder layer, after checking what its graph computes."""
    inputs = [torch.randn(m, matrix.shape[1], device="cuda", dtype=dtype) for matrix in dense]
    expected = [x.float() @ matrix.T for x, matrix in zip(inputs, dense, strict=True)]
    outputs: dict[str, dict[int, Tensor]] = {side: {} for side in built}

    def run(side: str) -> None:
        for index, layer in enumerate(built[side]):
            outputs[side][index % len(inputs)] = layer(inputs[index % len(inputs)])

    graphs = {}
    for side in built:
        run(side)
        graphs[side] = timing.capture(functools.partial(run, side))
    copies = len(next(iter(built.values()))) // len(inputs)
    turn = _LIGHT_MILLISECONDS if m <= _LIGHT_TOKENS else timing.SETTLED_MILLISECONDS
    times = timing.interleaved(graphs, _ROUNDS, turn)
    for side in built:
        tolerance = _PEER_TOLERANCE if side in sides.PEERS else timing.TOLERANCE
        for index, y in outputs[side].items():
            timing.check(y, expected[index], f"{side} at {m} tokens", tolerance)
    return {side: time / copies for side, time in times.items()}


def host_microseconds(layer: Layer, x: Tensor) -> float:
    """Return the time that Python spends on one call, without graphs."""
    layer(x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        layer(x)
    return (time.perf_counter() - start) * 1e6 / _HOST_CALLS


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-8B")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 3968])
    parser.add_argument("--sides", choices=sides.SIDES, nargs="+", default=sides.SIDES)
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--asymmetric", action="store_true")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument(
        "--out", type=Path, default=Path("bench/results/layers.json"), help="a plot goes beside it"
    )
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    """Run the benchmark."""
    options = _options()
    model = MODELS[options.model]
    form = Format(options.group, not options.asymmetric, getattr(torch, options.dtype))
    timing.use_side_stream()
    torch.manual_seed(0)
    weights = [form.random_weight(*shape) for shape in model.linears()]
    copies = max(4, math.ceil(2 * timing.UNCACHED_BYTES / sum(w.values.numel() for w in weights)))
    built, skipped = {}, {}
    for side in options.sides:
        try:
            built[side] = sides.build(side, model, form, weights * copies)
        except ValueError as error:
            if side not in sides.PEERS:
                raise
            skipped[side] = " ".join(str(error).split())
            print(f"{side} is skipped: {skipped[side]}")

    dense, limits = [weight.dequantize() for weight in weights], hardware_limits(form.dtype)
    rows: list[dict[str, Any]] = []
    print("tokens", *(f"{side:>10}" for side in (*built, "floor")), " best peer / ckq")
    for m in options.tokens:
        least = floor(weights, m, limits)
        times = time_sides(built, dense, m, form.dtype) | {"floor": least}
        best_peer = min((times[side] for side in built if side in sides.PEERS), default=math.nan)
        ratio = best_peer / times.get("ckq", math.nan)
        print(f"{m:6}", *(f"{time:10.1f}" for time in times.values()), f"{ratio:8.2f}", flush=True)
        rows.append({"tokens": m, "microseconds": {side: round(t, 1) for side, t in times.items()}})

    x = torch.randn(1, model.hidden, device="cuda", dtype=form.dtype)
    host = {side: round(host_microseconds(layers[0], x), 1) for side, layers in built.items()}
    load = sides.load_cost(model, form, weights)
    print(f"host microseconds per call: {host}\nloading: {load}")
    described = {name: getattr(options, name) for name in ("model", "group", "asymmetric", "dtype")}
    results = {"rows": rows, "host_microseconds": host, "skipped": skipped, **load, **limits}
    timing.save(options.out, described | results, ("torch", "triton", "vllm"))
    plots.draw(options.out)


if __name__ == "__main__":
    main()
