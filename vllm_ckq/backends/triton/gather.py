"""Reorders the columns of x for an act-order layer, on Hopper.

A program takes one row through shared memory, where scattered reads are several times as fast as in
L1. The product behind it fetches its weights meanwhile, which hides most of the launch.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.backends.triton.compiler import build, on_device
from vllm_ckq.backends.triton.overlap import start_next_then_wait
from vllm_ckq.layouts import WHOLE_ROW
from vllm_ckq.target import Target

MOST_COLUMNS = 2**15
_LONGEST_STEP, _MOST_WARPS = 2**14, 32


@triton.jit
def gather(
    x: tl.tensor,
    columns: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write one row."""
    token, source = tl.program_id(0).to(tl.int64), tl.arange(0, ROW)
    taken = tl.load(columns + tl.arange(0, STEP), tl.arange(0, STEP) < WIDTH, 0)
    start_next_then_wait(True)
    row = tl.load(x + token * x_stride + source, source < K)
    for first in tl.static_range(0, WIDTH, STEP):
        place = first + tl.arange(0, STEP)
        if first:
            taken = tl.load(columns + place, place < WIDTH, 0)
        tl.store(y + token * WIDTH + place, tl.gather(row, taken, 0), place < WIDTH)


def _constants(k: int, width: int) -> tuple[int, ...]:
    return k, width, triton.next_power_of_2(k), min(triton.next_power_of_2(width), _LONGEST_STEP)


def compile_gather(target: Target, k: int, width: int) -> Any:
    """Build the binary for rows of `k` 16-bit values that become `width`."""
    problem, constants = (
        Problem(target, torch.float16, torch.float32, False, WHOLE_ROW, 0, k),
        _constants(k, width),
    )
    warps = min(max(1, constants[2] // 256), _MOST_WARPS)
    signature = ("*i16", "*i32", "*i16", "i64"), (16, 16, 16, ALIGNMENT), constants
    return build(gather, problem, *signature, warps, 1, False, True)


def load_gather(target: Target, k: int, width: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Put it on the current device. Its x and its int32 columns must be aligned.

    The columns must be complete, as a preshuffled weight is.
    """
    kernel, constants = on_device(compile_gather(target, k, width)), _constants(k, width)

    def launch(x: Tensor, columns: Tensor) -> Tensor:
        y = x.new_empty(len(x), width)
        kernel[len(x), 1, 1](x, columns, y, x.stride(0), *constants)
        return y

    return launch
