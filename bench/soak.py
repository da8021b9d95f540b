"""Load a server with concurrent requests of mixed lengths, and look for errors and leaks."""

import argparse
import contextlib
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import plots, serve, startup, timing
from vllm_ckq.cli.server import Server

_MOST_ANSWER_TOKENS = 256
_WARM_SHARE = 0.2  # of the time, in which torch's allocator may still grow
_MEMORY_SLACK = 64 * 2**20


def _load(server: Server, options: argparse.Namespace, seconds: float) -> int:
    """Return how many requests were answered in full. Lengths are log-uniform."""
    end = time.monotonic() + seconds

    def client(seed: int) -> int:
        draw, answered = random.Random(seed), 0
        while time.monotonic() < end:
            prompt = serve.random_prompt(round(options.prompt_tokens ** draw.random()))
            tokens = round(_MOST_ANSWER_TOKENS ** draw.random())
            serve.timed(server, prompt, tokens)
            answered += 1
        return answered

    with ThreadPoolExecutor(options.clients) as pool:
        return sum(pool.map(client, [random.getrandbits(32) for _ in range(options.clients)]))


def _compiled(caches: Path) -> set[Path]:
    """Return the files of ckq's kernels. Triton's cache holds those of vLLM too."""
    listings = (path for path in caches.glob("triton/*/*.ttir") if b"vllm_ckq" in path.read_bytes())
    return {*caches.glob("vllm-ckq/**/*"), *listings}


def _used_bytes() -> int:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


def main() -> None:
    """Run the test. The server starts with empty caches, so that any compilation leaves a file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--side", default="ckq", help="as for bench.serve")
    options = serve.parse_options(parser)
    random.seed(0)
    with contextlib.ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        empty = startup.empty_caches(caches)
        length = options.prompt_tokens + _MOST_ANSWER_TOKENS
        (server,) = serve.start(stack, options, [options.side], length, empty).values()
        at_start = _compiled(caches)
        answered = _load(server, options, options.seconds * _WARM_SHARE)
        warm_bytes = _used_bytes()
        answered += _load(server, options, options.seconds * (1 - _WARM_SHARE))
        growth, late = _used_bytes() - warm_bytes, len(_compiled(caches) - at_start)
    results = {"answers": answered, "late_compilations": late, "memory_growth_bytes": growth}
    print(results)
    described = {name: getattr(options, name) for name in ("model", "format", "seconds", "clients")}
    timing.save(plots.result_path("soak", options), described | results, ("torch", "vllm"))
    if late or growth > _MEMORY_SLACK:
        raise SystemExit("the server compiled a ckq kernel late, or its GPU memory grew")


if __name__ == "__main__":
    main()
