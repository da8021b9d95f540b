"""Checks and times one kernel on the device."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from triton.testing import do_bench

from vllm_ckq.backends.base import ALIGNMENT, Launch, Problem
from vllm_ckq.backends.reference import Reference
from vllm_ckq.layouts.fragments import PANEL_ROWS, PreshuffledWeight

TOLERANCE = 1e-2
"""A row's relative error, at twice what rounding explains."""

_REFERENCE_ELEMENTS = 2**24  # bounds the reference's dense temporary
_TIMED_MILLISECONDS = 10


class Trial:
    """Random inputs for one weight and number of tokens, with the reference's answer."""

    def __init__(self, problem: Problem, weight: PreshuffledWeight, m: int) -> None:
        self.m, self._weight = m, weight
        generator = torch.Generator(weight.device).manual_seed(0)  # leaves the user's seed alone

        def random(*shape: int) -> Tensor:
            return torch.randn(
                shape, generator=generator, device=weight.device, dtype=problem.dtype
            )

        self.x = random(m, weight.k + -weight.k % ALIGNMENT)
        self.x[:, weight.k :] = 0
        self._y = self.x.new_empty(m, weight.n)
        self._expected = torch.empty_like(self._y)
        reference = Reference().load(problem)
        panels = max(1, _REFERENCE_ELEMENTS // (PANEL_ROWS * weight.k))
        for first in range(0, len(weight.words), panels):
            columns = self._expected[:, first * PANEL_ROWS : (first + panels) * PANEL_ROWS]
            part = dataclasses.replace(
                weight,
                words=weight.words[first : first + panels],
                scales=weight.scales[first : first + panels],
                zeros=None if weight.zeros is None else weight.zeros[first : first + panels],
                n=columns.shape[1],
            )
            reference(self.x, part, None, columns)
        # A bias as large as the products, so that neither can hide a fault in the other.
        self._bias = random(weight.n) * self._expected[0].abs().mean()
        self._expected += self._bias

    def error(self, launch: Launch) -> float:
        """Return the worst row's relative error; infinity for an unwritten or NaN output."""
        launch(self.x, self._weight, self._bias, self._y.fill_(math.nan))
        wrong = torch.linalg.vector_norm(self._y - self._expected, dim=1, dtype=torch.float32)
        size = torch.linalg.vector_norm(self._expected, dim=1, dtype=torch.float32)
        return float(
            (wrong / size.clamp_min(torch.finfo(size.dtype).tiny))
            .nan_to_num(math.inf, math.inf)
            .max()
        )

    def microseconds(self, launch: Launch) -> float:
        """Return the kernel's time."""
        return time_call(lambda: launch(self.x, self._weight, None, self._y))


def time_call(call: Callable[[], object]) -> float:
    """Return the median microseconds of a call, with the GPU's caches flushed before each run."""
    return float(do_bench(call, warmup=0, rep=_TIMED_MILLISECONDS, return_mode="median")) * 1e3
