"""Which kernels serve MX matrices that are not preshuffled. Every GPU checks them first."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from vllm_ckq.backends import reference
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.triton.mx_gemm import MxGemm, MxLaunch, Operand
from vllm_ckq.backends.triton.mx_quantize import QuantizeMx, load_mx_quantizer
from vllm_ckq.ops import tuning
from vllm_ckq.ops.choice import mx_tiles, uses_reference
from vllm_ckq.ops.plan import Plan
from vllm_ckq.ops.samples import sample_mx
from vllm_ckq.ops.trial import BaseTrial
from vllm_ckq.weight import MX_GROUP, QuantizedWeight

logger = logging.getLogger(__name__)

TIMED_TOKENS = (16, 64, 256, 1024)
SAMPLE_SHAPE = (4104, 2080)
"""One plan serves all shapes of a format. This one ends inside a tile and inside a step."""


def _by_reference(a: Operand, b: Operand, bias: Tensor | None, c: Tensor, _: int | None) -> None:
    assert isinstance(b, QuantizedWeight)
    n = b.shape[0]
    reference.multiply_plain(a, b, None if bias is None else bias[:n], c[:, :n])


class _Trial(BaseTrial):
    """An even M is checked with K in one part, and an odd one with K in three."""

    def __init__(self, problem: Problem, device: torch.device, m: int) -> None:
        (n, k), form = SAMPLE_SHAPE, problem.fp8_tokens
        super().__init__(m, k, problem.dtype, device)
        self._a = sample_mx(form.element, m, k, self._generator) if form else self.x
        self._b, self._bias = sample_mx(problem.element, n, k, self._generator), self._random(n)
        self._y, self._expected = self.x.new_empty(m, n), self.x.new_empty(m, n)
        _by_reference(self._a, self._b, self._bias, self._expected, None)

    def _run(self, call: Any, checked: bool) -> None:
        call(self._a, self._b, self._bias, self._y, 1 + self.m % 2 * 2 if checked else None)


def mx_plan(problem: Problem, backend: str, device: torch.device) -> Plan[MxLaunch]:
    """Return the kernels of a product of any shape."""
    if uses_reference(problem, backend):
        return Plan([(1, reference.Reference())], lambda _: _by_reference)

    def load(kernel: MxGemm) -> MxLaunch:
        return kernel.load(problem)

    options = {m: mx_tiles(problem, backend, m) for m in TIMED_TOKENS}
    if not problem.target.is_gpu:  # Triton's interpreter
        return Plan([(m, kernels[0]) for m, kernels in options.items()], load)
    trial = functools.partial(_Trial, problem, device)
    subject = tuning.Subject(problem, problem, "MX products", device, load, trial)
    return Plan(tuning.fastest(subject, options), load)


def _hard_input(dtype: torch.dtype) -> Tensor:
    """Return every 16-bit pattern in order, which has each tie, and then in a random order."""
    patterns = torch.arange(-(2**15), 2**15, device="cpu", dtype=torch.int16)
    order = torch.randperm(2**16, generator=torch.Generator().manual_seed(0), device="cpu")
    narrow = torch.float16 if dtype == torch.float16 else torch.bfloat16
    values = torch.cat([patterns, patterns[order]]).view(narrow).to(dtype)
    width = 11 * MX_GROUP  # It ends inside a program's tile.
    return values[: len(values) // width * width].view(-1, width)


def checked_quantizer(problem: Problem, device: torch.device) -> QuantizeMx:
    """Return the kernel if it writes the reference's bits on this device, or else the reference."""
    in_torch = functools.partial(reference.quantize_mx, problem.element)
    if not problem.target.is_gpu:
        return in_torch
    kernel, x = load_mx_quantizer(problem), _hard_input(problem.dtype)
    found, expected = kernel(x.to(device)), in_torch(x)
    pairs = (found.values, expected.values), (found.scales, expected.scales)
    if all(torch.equal(a.view(torch.uint8).cpu(), b.view(torch.uint8)) for a, b in pairs):
        return kernel
    logger.warning("ckq drops its MX quantizer: it is wrong on %s", problem.target.arch)
    return in_torch
