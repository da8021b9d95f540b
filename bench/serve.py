"""Time TTFT and single-stream decode through real `vllm serve` processes, one for each side."""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bench import plots, timing
from bench.checkpoint import write_act_order, write_checkpoint
from vllm_ckq.cli.server import Server, Timing
from vllm_ckq.synthetic import MODELS, MOE_MODELS, Format, Fp8Format

_MODELS = MODELS | MOE_MODELS
PATH = "/v1/completions"
DECODE_PROMPT_TOKENS, DECODE_ROUNDS = 32, 3
_AMD_SIDES = ["stock", "ckq-nearest", "ckq-truncate", "ckq"]
_ACT_ORDER = "ckq-act-order"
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
    """Return the flags for `ckq`, `ckq-act-order`, `ckq-MODE`, `stock`, or a linear backend."""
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


def timed(server: Server, prompt: list[int], tokens: int) -> Timing:
    """Request exactly that many tokens."""
    return server.stream(PATH, {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True})


def _continuation(server: Server, prompt: list[int]) -> tuple[list[int], list[float]]:
    choices: list[Any] = []
    body = {"prompt": prompt, "max_tokens": _CHECKED_TOKENS, "ignore_eos": True, "logprobs": 0}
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


def measure(servers: Mapping[str, Server], options: argparse.Namespace) -> dict[str, Any]:
    """Time the servers in turn, one request at a time, and return medians."""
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
    medians = {
        side: {
            "ttft_ms": round(statistics.median(first[side]) * 1e3, 1),
            "decode_ms_per_token": round(statistics.median(later[side]) * 1e3, 3),
        }
        for side in servers
    }
    return {"sides": medians, "largest_logprob_gap": gap}


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options for the model and the servers, and read the command line."""
    models = f"a checkpoint, or random weights for one of {list(_MODELS)}"
    parser.add_argument("--model", default="Qwen3-8B", help=models)
    parser.add_argument("--prompt-tokens", type=int, default=3968)
    plots.add_result_options(parser)
    parser.add_argument("serve_flags", nargs="*", help="more flags for vllm serve, after --")
    return parser.parse_args()


def _flags(options: argparse.Namespace, length: int) -> list[str]:
    return [
        *("--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-num-seqs", "64"),
        *("--max-model-len", str(length), "--kv-cache-memory-bytes", str(2**32)),
        *("--gpu-memory-utilization", "0.15", *options.serve_flags),
    ]


def start(
    stack: contextlib.ExitStack,
    options: argparse.Namespace,
    sides: Sequence[str],
    length: int,
    environment: Mapping[str, str],
) -> dict[str, Server]:
    """Return a ready server for each side, for `length` tokens. They end with the stack."""
    logs, checkpoint = Path(tempfile.mkdtemp(prefix="ckq-bench-")), options.model
    print(f"The servers' logs are in {logs}", flush=True)
    if checkpoint in _MODELS:
        checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
        form = Fp8Format() if options.format == "fp8" else Format()
        write_checkpoint(_MODELS[options.model], form, Path(checkpoint), _ACT_ORDER in sides)
        torch.cuda.empty_cache()
    folders, flags = dict.fromkeys(sides, checkpoint), _flags(options, length)
    if _ACT_ORDER in sides:
        folders[_ACT_ORDER] = stack.enter_context(tempfile.TemporaryDirectory())
        write_act_order(Path(checkpoint), Path(folders[_ACT_ORDER]))
    servers = {
        side: stack.enter_context(
            Server(folder, flags + side_flags(side), logs / f"{side}.log", environment)
        )
        for side, folder in folders.items()
    }
    for server in servers.values():
        server.wait_until_ready()
    return servers


def main() -> None:
    """Run the benchmark. All servers share the GPU, so that they can take turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = f"ckq, {_ACT_ORDER} (random W4A16 only), ckq-DEQUANT_MODE, stock, or a --linear-backend"
    parser.add_argument("--sides", nargs="+", help=kinds)
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--decode-tokens", type=int, default=256)
    options = parse_options(parser)
    random.seed(0)
    length = max(
        options.prompt_tokens + _CHECKED_TOKENS, DECODE_PROMPT_TOKENS + options.decode_tokens
    )
    sides = options.sides or default_sides(options.model, options.format)
    environment = {name: os.getenv(name, value) for name, value in _ENVIRONMENT.items()}
    with contextlib.ExitStack() as stack:
        results = measure(start(stack, options, sides, length, environment), options)
    for side, row in results["sides"].items():
        print(f"{side:10} TTFT {row['ttft_ms']} ms, decode {row['decode_ms_per_token']} ms/token")
    described = {name: getattr(options, name) for name in ("model", "format", "prompt_tokens")}
    # Where FlashInfer is installed, it serves stock block fp8 below 32 tokens.
    described |= {
        "flags": _flags(options, length),
        "flashinfer": importlib.util.find_spec("flashinfer") is not None,
    }
    path = plots.result_path("serve", options)
    timing.save(path, described | results, ("torch", "triton", "vllm"))
    plots.draw(path)


if __name__ == "__main__":
    main()
