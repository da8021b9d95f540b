"""Time TTFT, decode and throughput through real `vllm serve` processes, one for each side."""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import re
import statistics
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench import plots, startup, timing, traces
from bench.checkpoint import write_act_order, write_checkpoint
from vllm_ckq.cli.server import Server, Timing
from vllm_ckq.synthetic import MODELS, MOE_MODELS, Format, Fp8Format

_MODELS = MODELS | MOE_MODELS
PATH = "/v1/completions"
DECODE_PROMPT_TOKENS, DECODE_ROUNDS = 32, 3
_AMD_SIDES = ["stock", "ckq-nearest", "ckq-truncate", "ckq"]
_ACT_ORDER, _EAGER = "ckq-act-order", "-eager"
_MOST_STREAMS = 64
_MOST_STEPS_PER_TOKEN = 1.25  # The requests of one batch reach the engine over several steps.
_PROFILED_TOKENS = 12
_READY_TICK_SECONDS = 0.1
_PACKAGES = ("torch", "triton", "vllm")
_PROMPT_VOCABULARY = 256  # Every model has these ids.
_CHECKED_TOKENS = 8
# Two servers round fp8 activations differently, which moves a logit by about 0.1 over 36 layers.
_LOGPROB_TOLERANCE = {"w4a16": 0.25, "fp8": 0.5}
# DeepGEMM would compile for every batch size at start. The untimed first request compiles its own.
_ENVIRONMENT = {"VLLM_DEEP_GEMM_WARMUP": "skip"}


def default_sides(model: str, format_name: str) -> list[str]:
    """Return the servers worth comparing on this kind of GPU."""
    if format_name == "fp8" or (model in MOE_MODELS and not torch.version.hip):
        return ["stock", "ckq"]
    return _AMD_SIDES if torch.version.hip else ["stock", "humming", "ckq"]


def side_flags(side: str) -> list[str]:
    """Return the flags for `ckq`, `ckq-act-order`, `ckq-MODE`, `stock`, or a linear backend.

    With `-eager` at its end, the side runs without compilation and graphs.
    """
    if side.endswith(_EAGER):
        return [*side_flags(side.removesuffix(_EAGER)), "--enforce-eager"]
    if side == _ACT_ORDER:
        return side_flags("ckq")
    if side.startswith("ckq-"):
        # Only the C++ kernels have dequant modes.
        settings = {"backend": "hip", "dequant": side.removeprefix("ckq-")}
        return [*side_flags("ckq"), "--additional-config", json.dumps({"ckq": settings})]
    return {"ckq": ["--quantization", "ckq"], "stock": []}.get(side, ["--linear-backend", side])


def random_prompt(tokens: int) -> list[int]:
    """Return token ids."""
    return random.choices(range(_PROMPT_VOCABULARY), k=tokens)


def _exactly(prompt: list[int] | list[list[int]], tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def timed(server: Server, prompt: list[int], tokens: int) -> Timing:
    """Request exactly that many tokens."""
    answer = server.stream(PATH, _exactly(prompt, tokens))
    _check_complete(answer.tokens, tokens)
    return answer


def _check_complete(tokens: int, wanted: int) -> None:
    if tokens != wanted:
        raise SystemExit(f"an answer ended early, with {tokens} of {wanted} tokens")


def _continuation(server: Server, prompt: list[int]) -> tuple[list[int], list[float]]:
    choices: list[Any] = []
    body = _exactly(prompt, _CHECKED_TOKENS) | {"logprobs": 0}
    server.stream(
        PATH, body | {"return_token_ids": True, "return_tokens_as_token_ids": True}, choices.append
    )
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return tokens, [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]


def disagreement(servers: Mapping[str, Server], prompt_tokens: int, tolerance: float) -> float:
    """Return the largest gap between the servers' log-probabilities, and stop if it is too large.

    Greedy answers may part ways at a near tie, so the comparison ends at the first different token.
    """
    prompt, worst = random_prompt(prompt_tokens), 0.0
    (tokens, logprobs), *others = (_continuation(server, prompt) for server in servers.values())
    for other_tokens, other_logprobs in others:
        for i in range(_CHECKED_TOKENS):
            worst = max(abs(logprobs[i] - other_logprobs[i]), worst)
            if tokens[i] != other_tokens[i]:
                break
    if not worst < tolerance:
        raise SystemExit(f"the servers disagree by {worst:.2f} in log-probability")
    return worst


def _counters(server: Server) -> list[float]:
    """Return the engine's steps and preemptions so far."""
    metrics = server.fetch("/metrics")
    return [
        sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", metrics, re.MULTILINE)))
        for name in ("iteration_tokens_total_count", "num_preemptions_total")
    ]


def _batch(server: Server, prompts: list[list[int]], tokens: int) -> tuple[float, float, float]:
    """Return the seconds, steps and preemptions of one unstreamed request with all the prompts."""
    before, start_time = _counters(server), time.perf_counter()
    answer = server.fetch(PATH, _exactly(prompts, tokens))
    seconds = time.perf_counter() - start_time
    _check_complete(json.loads(answer)["usage"]["completion_tokens"], len(prompts) * tokens)
    steps, preemptions = (now - then for now, then in zip(_counters(server), before, strict=True))
    return seconds, steps, preemptions


def throughput(servers: Mapping[str, Server], streams: int, tokens: int) -> dict[str, Any]:
    """Return each side's median rate of output tokens, and whether the streams ran together."""
    rounds: dict[str, list[tuple[float, float, float]]] = {side: [] for side in servers}
    for length in [min(_CHECKED_TOKENS, tokens), *[tokens] * DECODE_ROUNDS]:
        prompts = [random_prompt(DECODE_PROMPT_TOKENS) for _ in range(streams)]
        for side, server in servers.items():
            rounds[side].append(_batch(server, prompts, length))
    rows = {}
    for side, (_warm_up, *counted) in rounds.items():
        seconds, steps, preemptions = zip(*counted, strict=True)
        rows[side] = {
            "tokens_per_second": round(streams * tokens / statistics.median(seconds), 1),
            "most_steps": int(max(steps)),
            "preemptions": int(sum(preemptions)),
            "together": 0 < max(steps) <= tokens * _MOST_STEPS_PER_TOKEN and not any(preemptions),
        }
    return rows


def _print_rows(title: str, rows: Mapping[str, Any]) -> None:
    for side, row in rows.items():
        print(f"{side:12} {title}: {row}", flush=True)


def measure(servers: Mapping[str, Server], options: argparse.Namespace) -> dict[str, Any]:
    """Time the servers in turn, one request at a time, and print and return medians."""
    tolerance = _LOGPROB_TOLERANCE[options.format]
    gap = disagreement(servers, options.prompt_tokens, tolerance)  # It also warms them up.
    first: dict[str, list[float]] = {side: [] for side in servers}
    later: dict[str, list[float]] = {side: [] for side in servers}
    for _ in range(options.prompts):
        prompt = random_prompt(options.prompt_tokens)
        for side, server in servers.items():
            first[side].append(timed(server, prompt, 1).first_token_seconds)
    for _ in range(DECODE_ROUNDS):
        prompt = random_prompt(DECODE_PROMPT_TOKENS)
        for side, server in servers.items():
            later[side].append(timed(server, prompt, options.decode_tokens).seconds_per_token)
    medians: dict[str, dict[str, Any]] = {
        side: {
            "ttft_ms": round(statistics.median(first[side]) * 1e3, 1),
            "decode_ms_per_token": round(statistics.median(later[side]) * 1e3, 3),
        }
        for side in servers
    }
    _print_rows("one stream", medians)
    for streams in options.streams:
        rows = throughput(servers, streams, options.decode_tokens)
        _print_rows(f"{streams} streams", rows)
        for side, row in rows.items():
            medians[side].setdefault("throughput", {})[str(streams)] = row
    return {"sides": medians, "largest_logprob_gap": gap}


def _is_profiled(side: str, options: argparse.Namespace) -> bool:
    return bool(options.profile) and side.startswith("ckq")


def _trace_folder(log: Path) -> Path:
    return log.with_suffix(".traces")


def _profiler_flags(log: Path) -> list[str]:
    """Return flags that allow a profile. vLLM creates the profiler only at /start_profile."""
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(_trace_folder(log)),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return ["--profiler-config", json.dumps(config)]


def profile(server: Server, prompt_tokens: int) -> dict[str, Any]:
    """Trace a few decode steps of one stream and then one long prefill, and summarize both."""
    server.fetch("/start_profile", {})
    timed(server, random_prompt(DECODE_PROMPT_TOKENS), _PROFILED_TOKENS)
    timed(server, random_prompt(prompt_tokens), 1)
    server.fetch("/stop_profile", {})
    if not (files := sorted(_trace_folder(server.log).glob("*.pt.trace.json.gz"))):
        raise FileNotFoundError(f"the profiler wrote no trace; see {server.log}")
    return traces.summarize(files[-1])


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options for the model and the servers, and read the command line."""
    models = f"a checkpoint, or random weights for one of {list(_MODELS)}"
    parser.add_argument("--model", default="Qwen3-8B", help=models)
    parser.add_argument("--prompt-tokens", type=int, default=3968)
    plots.add_result_options(parser)
    parser.add_argument("serve_flags", nargs="*", help="more flags for vllm serve, after --")
    parser.set_defaults(restart=False, profile=False)
    return parser.parse_args()


def _flags(options: argparse.Namespace, length: int) -> list[str]:
    return [
        *(
            "--skip-tokenizer-init",
            "--no-enable-prefix-caching",
            "--max-num-seqs",
            str(_MOST_STREAMS),
        ),
        *("--max-model-len", str(length), "--kv-cache-memory-bytes", str(2**32)),
        *("--gpu-memory-utilization", "0.15", *options.serve_flags),
    ]


def _start_figures(servers: Mapping[str, Server], title: str) -> dict[str, Any]:
    rows = {
        side: {"ready_seconds": round(server.ready_seconds, 1)} | startup.logged(server.log_lines())
        for side, server in servers.items()
    }
    _print_rows(title, rows)
    return rows


def start(
    stack: contextlib.ExitStack,
    options: argparse.Namespace,
    sides: Sequence[str],
    length: int,
    environment: Mapping[str, str],
) -> dict[str, Server]:
    """Return a ready server for each side, for `length` tokens. They end with the stack.

    With `options.restart`, each has started once before, on empty caches of its own, and
    `options.starts` receives the figures of both starts.
    """
    logs, checkpoint = Path(tempfile.mkdtemp(prefix="ckq-bench-")), options.model
    print(f"The servers' logs are in {logs}", flush=True)
    reordered = [side for side in sides if side.startswith(_ACT_ORDER)]
    if checkpoint in _MODELS:
        checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
        form = Fp8Format() if options.format == "fp8" else Format()
        write_checkpoint(_MODELS[options.model], form, Path(checkpoint), bool(reordered))
        torch.cuda.empty_cache()
    folders = dict.fromkeys(sides, checkpoint)
    for side in reordered:
        folders[side] = stack.enter_context(tempfile.TemporaryDirectory())
        write_act_order(Path(checkpoint), Path(folders[side]))
    caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    pool = stack.enter_context(ThreadPoolExecutor(len(sides)))

    def launch(owner: contextlib.ExitStack, log_suffix: str) -> dict[str, Server]:
        servers = {}
        for side, folder in folders.items():
            log, own = logs / f"{side}{log_suffix}.log", dict(environment)
            flags = _flags(options, length) + side_flags(side)
            if _is_profiled(side, options):
                flags += _profiler_flags(log)
            if options.restart:
                flags += startup.MEMORY_FLAGS
                own |= startup.empty_caches(caches / side)
            servers[side] = owner.enter_context(Server(folder, flags, log, own))
        # A thread for each, so that each one's time to ready is its own.
        list(
            pool.map(
                lambda server: server.wait_until_ready(tick_seconds=_READY_TICK_SECONDS),
                servers.values(),
            )
        )
        return servers

    if not options.restart:
        return launch(stack, "")
    with contextlib.ExitStack() as first:
        cold = _start_figures(launch(first, "-cold"), "cold start")
    warm = launch(stack, "")
    options.starts = {"cold": cold, "warm": _start_figures(warm, "warm start")}
    return warm


def main() -> None:
    """Run the benchmark. All servers share the GPU, so that they can take turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = f"ckq, {_ACT_ORDER} (random W4A16 only), ckq-DEQUANT_MODE, stock, or a --linear-backend"
    parser.add_argument("--sides", nargs="+", help=f"{kinds}; any may end in {_EAGER}")
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--decode-tokens", type=int, default=256)
    parser.add_argument(
        "--streams",
        type=int,
        nargs="*",
        default=[16, _MOST_STREAMS],
        help="how many streams run at once for throughput; none skips it",
    )
    parser.add_argument(
        "--restart", action="store_true", help="time imports, a cold start and a warm one first"
    )
    parser.add_argument(
        "--profile", action="store_true", help="list each ckq side's kernels after the timing"
    )
    options = parse_options(parser)
    if not all(0 < streams <= _MOST_STREAMS for streams in options.streams):
        parser.error(f"--streams must be from 1 to {_MOST_STREAMS}")
    random.seed(0)
    answer_tokens = max(options.decode_tokens, _PROFILED_TOKENS)
    length = max(options.prompt_tokens + _CHECKED_TOKENS, DECODE_PROMPT_TOKENS + answer_tokens)
    sides = options.sides or default_sides(options.model, options.format)
    environment = {name: os.getenv(name, value) for name, value in _ENVIRONMENT.items()}
    described = {name: getattr(options, name) for name in ("model", "format", "prompt_tokens")}
    # Where FlashInfer is installed, it serves stock block fp8 below 32 tokens.
    described |= {
        "flags": _flags(options, length),
        "flashinfer": importlib.util.find_spec("flashinfer") is not None,
    }
    path = plots.result_path("serve", options)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool:  # The imports run while the checkpoint is written.
            imports = pool.submit(startup.import_times) if options.restart else None
            servers = start(stack, options, sides, length, environment)
        if imports:
            _print_rows("imports", {"plugin": imports.result()})
            described |= {"imports": imports.result(), "starts": options.starts}
        results = described | measure(servers, options)
        timing.save(path, results, _PACKAGES)
        plots.draw(path)
        for side in (side for side in servers if _is_profiled(side, options)):
            try:
                summary = profile(servers[side], options.prompt_tokens)
                traces.show(side, summary)
            except Exception as error:  # The other sides may still give theirs.
                traceback.print_exc()
                summary = {"error": str(error)}
            results.setdefault("profiles", {})[side] = summary
            timing.save(path, results, _PACKAGES)


if __name__ == "__main__":
    main()
