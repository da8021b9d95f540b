"""What checking and timing kernels adds to the first load of Qwen3-8B, and to later ones."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import vllm_ckq
from bench import timing
from vllm_ckq.synthetic import MODELS, AnyFormat, Format, Fp8Format


def seconds_to_load(form: AnyFormat) -> float:
    """Return the time to prepare the kernels of each layer shape, with timing forced on."""
    shapes = MODELS["Qwen3-8B"].linears()
    weights = [vllm_ckq.preshuffle(form.random_weight(*shape)) for shape in shapes]
    start = time.perf_counter()
    for weight in weights:
        vllm_ckq.warm_up(weight, form.dtype, activations=form.activations, backend="timed")
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 1)


def main() -> None:
    """Load twice for each format, in new processes, starting from empty caches."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results/first-load.json"))
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {}
    context = multiprocessing.get_context("spawn")
    for name, form in (("w4a16", Format()), ("fp8", Fp8Format())):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(XDG_CACHE_HOME=folder, TRITON_CACHE_DIR=folder)
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                seconds[name] = list(pool.map(seconds_to_load, [form] * 2))
        print(f"{name}: first load, later load: {seconds[name]} s", flush=True)
    timing.save(options.out, {"first_and_later_seconds": seconds})


if __name__ == "__main__":
    main()
