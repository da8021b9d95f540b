"""Time `grouped_gemm` beside a loop of `linear`, in a graph and without one."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bench import timing
from vllm_ckq import grouped_gemm, linear, preshuffle
from vllm_ckq.synthetic import Format

_PRODUCTS, _ROUNDS, _TURN_MILLISECONDS, _EAGER_CALLS = 128, 3, 50, 10
_SHAPES = [(1536 + 64 * (index % 3), 2048 - 128 * (index % 4)) for index in range(_PRODUCTS)]


def _eager_microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_EAGER_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / _EAGER_CALLS


def main() -> None:
    """Run the benchmark on W4A16 weights of about an expert's size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4, 64, 512], help="in each")
    parser.add_argument("--out", type=Path, default=Path("bench/results/grouped.json"))
    options, form = parser.parse_args(), Format()
    timing.use_side_stream()
    weights, rows = [preshuffle(form.random_weight(*shape)) for shape in _SHAPES], []

    def loop(xs: list[Tensor]) -> list[Tensor]:
        return list(map(linear, xs, weights))

    for m in options.tokens:
        xs = [torch.randn(m, weight.k, device="cuda", dtype=form.dtype) for weight in weights]
        sides = {
            "grouped": functools.partial(grouped_gemm, xs, weights),
            "loop": functools.partial(loop, xs),
        }
        for y, expected in zip(sides["grouped"](), sides["loop"](), strict=True):
            timing.check(y, expected.float(), "grouped_gemm", 2 * timing.TOLERANCE)
        graphs = {side: timing.capture(call) for side, call in sides.items()}
        times = timing.interleaved(graphs, _ROUNDS, _TURN_MILLISECONDS)
        times |= {f"{side}, eager": _eager_microseconds(call) for side, call in sides.items()}
        rows.append({"tokens": m, "microseconds": {side: round(t) for side, t in times.items()}})
        print(rows[-1], flush=True)
    timing.save(options.out, {"products": _PRODUCTS, "rows": rows})


if __name__ == "__main__":
    main()
