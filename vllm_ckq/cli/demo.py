"""`ckq demo`: from an unquantized model to a streamed answer."""

import importlib.util
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vllm_ckq.cli.machine import find_gpu
from vllm_ckq.cli.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France, and what is it known for?"
_GROUP, _ANSWER_TOKENS, _PROGRESS_SECONDS = 64, 64, 10
_SMALL_SERVER = [
    *("--max-model-len", "1024", "--max-num-seqs", "8"),
    *("--kv-cache-memory-bytes", str(2**29), "--gpu-memory-utilization", "0.2"),
    "--no-enable-prefix-caching",
]


class DemoError(Exception):
    """The demo cannot run."""


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)


def _quantize(model: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from vllm_ckq.cli.quantize import save_quantized

    _say(f"[1/4] Downloading {model}")
    try:
        if getattr(AutoConfig.from_pretrained(model), "quantization_config", None):
            raise DemoError(f"it is quantized already: run vllm serve {model} --quantization ckq")
        tokenizer = AutoTokenizer.from_pretrained(model)
        if not tokenizer.chat_template:
            raise DemoError(f"{model} has no chat template, and the demo needs a chat model")
        network = AutoModelForCausalLM.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise DemoError(f"cannot get {model}: {error}") from error
    _say(f"[2/4] Quantizing it to W4A16, in groups of {_GROUP}")
    tokenizer.save_pretrained(folder)
    try:
        save_quantized(network, folder, _GROUP, symmetric=False)
    except ValueError as error:
        raise DemoError(f"cannot quantize {model}: {error}") from error


def _wait_for(server: Server) -> None:
    shown = 0.0

    def show_progress(seconds: float) -> None:
        nonlocal shown
        if seconds >= shown + _PROGRESS_SECONDS:
            shown = seconds
            messages = re.findall(r"INFO [^]]*\] (.*)", "\n".join(server.log_lines()))
            _say(f"      {seconds:3.0f} s  {messages[-1][:80] if messages else 'importing vLLM'}")

    server.wait_until_ready(show_progress)
    for message in re.findall(r"ckq serves .*", "\n".join(server.log_lines())):
        _say(f"      {message}")


def _ask(server: Server, prompt: str) -> None:
    path, chat = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
    server.stream(path, {**chat, "max_tokens": 2})  # The first request pays for one-time set-up.
    _say(f"[4/4] {prompt}\n")
    timing = server.stream(
        path,
        {**chat, "max_tokens": _ANSWER_TOKENS},
        lambda choice: _say(choice["delta"].get("content") or "", end=""),
    )
    rate = f", {1 / timing.seconds_per_token:.1f} tokens/s" if timing.later_seconds else ""
    _say(f"\n\nTTFT {timing.first_token_seconds * 1e3:.0f} ms{rate} ({timing.tokens} tokens)")


def run(model: str, prompt: str, serve_flags: Sequence[str]) -> None:
    """Quantize `model`, serve it, stream its answer to `prompt`, and stop the server."""
    if importlib.util.find_spec("vllm") is None:
        raise DemoError("vLLM is not installed in this environment. See the README's set-up.")
    gpu = find_gpu()
    _say(
        f"Serving on {gpu}."
        if gpu
        else "No GPU in use: serving on the CPU through the slow reference backend."
    )
    flags = [
        "--quantization",
        "ckq",
        *_SMALL_SERVER,
        *([] if gpu else ["--enforce-eager"]),
        *serve_flags,
    ]
    # FlashInfer's sampler would need a CUDA compiler, which a fresh machine lacks.
    environment = {"VLLM_USE_FLASHINFER_SAMPLER": "0"} if gpu else {"CKQ_CPU": "1"}
    log = Path(tempfile.mkdtemp(prefix="ckq-demo-"), "server.log")
    with tempfile.TemporaryDirectory(prefix="ckq-model-") as folder:
        _quantize(model, Path(folder))
        with Server(folder, flags, log, environment) as server:
            _say(f"[3/4] Starting vllm serve --quantization ckq at {server.url} (log: {log})")
            _wait_for(server)
            _ask(server, prompt)
    _say("Server stopped.")
