"""Turns a source in `kernels/` and its macros into a binary, at run time."""

import functools
import threading
from collections.abc import Mapping
from pathlib import Path

import torch

from vllm_ckq.backends.base import Problem, glu_macros
from vllm_ckq.backends.hip import clang
from vllm_ckq.cache import cached
from vllm_ckq.layouts import CHUNK_K
from vllm_ckq.target import Target
from vllm_ckq.weight import E2M1, E8M0, FP8_DTYPES, INT4

SOURCES = Path(__file__).parents[2] / "kernels"
CPP_TYPES = {
    INT4: "int4_code",
    E2M1: "e2m1",
    E8M0: "e8m0",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
}
# cuda.core swaps its own module while it is imported, and another thread can see it half done.
_importing = threading.Lock()


def compile_kernel(source: str, problem: Problem, macros: Mapping[str, int | str]) -> bytes:
    """Return the binary of `source` for a problem's target and number formats."""
    formats = {
        "ACT": CPP_TYPES[problem.dtype],
        "ELEMENT": CPP_TYPES[problem.element],
        "FP4": int(problem.element == E2M1),
        "FP8": int(problem.element in FP8_DTYPES),
        "SCALE_ROWS": problem.scale_rows,
        "SCALE": CPP_TYPES[problem.scale_dtype],
        "GROUP": problem.group,
        "ZEROS": int(problem.has_zeros),
    }
    if problem.glu:
        formats |= glu_macros(problem.glu)
    if not problem.target.sm:
        formats |= {"RAGGED": int(problem.k % CHUNK_K != 0), "DEQUANT": problem.dequant.upper()}
    lines = [f"#define {name} {value}" for name, value in {**formats, **macros}.items()]
    return _build("\n".join([*lines, f'#include "{source}"\n']), problem.target)


@functools.cache
def all_sources() -> str:
    """Return the text of every C++ source, for cache keys."""
    return "".join(path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.*")))


@functools.cache
def _build(text: str, target: Target) -> bytes:
    if not target.sm:
        return clang.build(text, target.arch, SOURCES, text + all_sources())
    with _importing:
        from cuda.bindings import nvrtc

    arch = "sm_90a" if target.sm == 90 else f"sm_{target.sm}"

    def run_nvrtc() -> bytes:
        with _importing:  # It takes half a second, which a warm start saves.
            from cuda.core import Program, ProgramOptions

        options = ProgramOptions(arch=arch, std="c++17", include_path=str(SOURCES))
        return bytes(Program(text, "c++", options).compile("cubin").code)

    return cached("kernels", f"{arch} {nvrtc.nvrtcVersion()} {text} {all_sources()}", run_nvrtc)
