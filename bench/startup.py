"""What a server's start costs. As a program, it times the plugin's imports.

vLLM's workers import this file, and so does a process that must not have imported ckq yet.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

MEMORY_FLAGS = ("--worker-extension-cls", "bench.startup.LoadMemory")
_VLLM_MODULES = (
    "vllm.engine.arg_utils",
    "vllm.model_executor.layers.linear",
    "vllm.model_executor.layers.fused_moe",
)
_LOGGED = {
    "load_peak_gib": r"Loading peaked at ([\d.]+) GiB",
    "load_kept_gib": r"Loading peaked at .* and kept ([\d.]+) GiB",
    "load_seconds": r"Model loading took .* and ([\d.]+) seconds",
    "compile_seconds": r"torch\.compile took ([\d.]+) s in total",
    "capture_seconds": r"Graph capturing finished in ([\d.]+) secs",
    "engine_init_seconds": r"init engine .* took ([\d.]+) s",
}


def empty_caches(folder: Path) -> dict[str, str]:
    """Return the environment that moves the caches of ckq, Triton, Inductor and vLLM there."""
    from huggingface_hub.constants import HF_HOME

    return {
        "XDG_CACHE_HOME": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        "HF_HOME": HF_HOME,  # or it would move with XDG_CACHE_HOME
    }


class LoadMemory:
    """A vLLM worker extension that logs the peak of torch's allocator while the model loads."""

    def init_worker_extension(self) -> None:
        """Wrap the default loader, as vLLM resets the peak as soon as that returns."""
        from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

        @register_model_loader("auto")
        class Loader(DefaultModelLoader):
            def load_model(self, *arguments: Any, **named: Any) -> Any:
                model = super().load_model(*arguments, **named)
                peak, kept = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
                print(f"Loading peaked at {peak / 2**30:.3f} GiB and kept {kept / 2**30:.3f} GiB")
                return model


def logged(lines: list[str]) -> dict[str, float]:
    """Return the figures that one start has left in its log."""
    text = "\n".join(lines)
    matches = {name: re.search(pattern, text) for name, pattern in _LOGGED.items()}
    return {name: round(float(match[1]), 3) for name, match in matches.items() if match}


def import_times() -> dict[str, Any]:
    """Return what this file prints as a program, or else how it failed."""
    done = subprocess.run(
        [sys.executable, "-m", __name__], capture_output=True, text=True, check=False
    )
    if done.returncode:
        return {"error": done.stderr[-1000:]}
    return dict(json.loads(re.findall(r"^\{.*\}$", done.stdout, re.MULTILINE)[-1]))


def main() -> None:
    """Print what each step adds to an imported vLLM. Only `--quantization ckq` takes the last."""
    os.environ["VLLM_PLUGINS"] = ""  # or vLLM would import ckq to look for its platform
    load, milliseconds = importlib.import_module, {}
    for module in _VLLM_MODULES:
        load(module)
    # As in a stock server, this imports vLLM's own methods, which ckq would be charged for.
    load("vllm.model_executor.layers.quantization").get_quantization_config("compressed-tensors")
    if "vllm_ckq" in sys.modules:
        raise SystemExit("vllm_ckq was imported too early")
    steps: dict[str, Callable[[], object]] = {
        "import_ms": lambda: load("vllm_ckq"),
        "register_ms": lambda: load("vllm_ckq.plugin").register(),
        "select_ms": lambda: load("vllm_ckq.plugin.config"),
    }
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        milliseconds[name] = round((time.perf_counter() - start) * 1e3, 1)
    print(json.dumps(milliseconds))


if __name__ == "__main__":
    main()
