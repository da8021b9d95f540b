"""Turns a source in `kernels/` and its macros into a binary, at run time."""

import functools
import threading
from collections.abc import Mapping
from pathlib import Path

import torch

from vllm_ckq.backends.base import Problem, Target
from vllm_ckq.cache import cached

SOURCES = Path(__file__).parents[2] / "kernels"
CPP_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float"}
# cuda.core swaps its own module while it is imported, and another thread can see it half done.
_importing = threading.Lock()


def compile_kernel(source: str, problem: Problem, macros: Mapping[str, int | str]) -> bytes:
    """Return the binary of `source` for a problem's target and number formats."""
    formats = {
        "ACT": CPP_TYPES[problem.dtype],
        "SCALE": CPP_TYPES[problem.scale_dtype],
        "GROUP": problem.group,
        "ZEROS": int(problem.has_zeros),
    }
    lines = [f"#define {name} {value}" for name, value in {**formats, **macros}.items()]
    return _build("\n".join([*lines, f'#include "{source}"\n']), problem.target)


@functools.cache
def _all_sources() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.*")))


@functools.cache
def _build(text: str, target: Target) -> bytes:
    with _importing:
        from cuda.bindings import nvrtc
        from cuda.core import Program, ProgramOptions

    arch = "sm_90a" if target.sm == 90 else f"sm_{target.sm}"

    def run_nvrtc() -> bytes:
        options = ProgramOptions(arch=arch, std="c++17", include_path=str(SOURCES))
        return bytes(Program(text, "c++", options).compile("cubin").code)

    return cached("kernels", f"{arch} {nvrtc.nvrtcVersion()} {text} {_all_sources()}", run_nvrtc)
