"""Makes the product take CPU tensors for an AMD card's, with the interpreter behind them."""

import contextlib
from unittest import mock

import torch

from tests.amd.driver import interpreted_gpu
from vllm_ckq import grouped_gemm, preshuffle
from vllm_ckq.backends import experts, grouped
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hip import driver, tile
from vllm_ckq.backends.triton import spec
from vllm_ckq.layouts import Preshuffled, orders, preshuffled
from vllm_ckq.ops import scaled
from vllm_ckq.target import Target


@contextlib.contextmanager
def interpreted_card(arch):
    """C++ kernels may touch just the tensors that the host code names as their arguments."""
    real_load = driver._load.__wrapped__

    def load(name, binary, *where):
        gpu.register(binary, binary.assembly)
        return real_load(name, binary, *where)

    def address(tensor):
        gpu.allow(tensor)
        return driver.address(tensor)

    with (
        interpreted_gpu(arch) as gpu,
        mock.patch.object(Target, "of", return_value=Target(arch, 40)),
        mock.patch.object(driver, "_load", load),
        mock.patch.object(tile, "address", address),
        mock.patch.object(experts, "address", address),
        mock.patch.object(grouped, "address", address),
        mock.patch.dict("vllm_ckq.ops.moe._plans", clear=True),
        mock.patch.dict("vllm_ckq.ops.grouped._plans", clear=True),
        mock.patch.dict("vllm_ckq.ops.mx._plans", clear=True),
        mock.patch.dict("vllm_ckq.ops.mx._quantizers", clear=True),
        mock.patch.dict("vllm_ckq.ops.product._plans", clear=True),
        mock.patch.object(scaled, "_quantizer", scaled._quantizer.__wrapped__),
    ):
        yield gpu


@contextlib.contextmanager
def orders_of(arch):
    """Lay weights out for another target, so that Triton's code for that order runs too."""

    def order_for(element, _):
        return orders.order_for(element, Target(arch))

    with (
        mock.patch.object(preshuffled, "order_for", order_for),
        mock.patch.object(spec, "order_for", order_for),
    ):
        yield


def run_kernel(arch, kernel, x, weight, bias=None, dequant=None, dtype=None):
    """Return one kernel's output, which starts as NaN, and the problem that it was built for."""
    form = Fp8Tokens(x.element, x.group, "given") if isinstance(x, Preshuffled) else None
    y = torch.full((x.shape[0], weight.shape[0]), torch.nan, dtype=dtype or x.dtype)
    with interpreted_card(arch):
        shuffled = preshuffle(weight)
        problem = Problem.of(shuffled, y.dtype, dequant or "auto", form)
        kernel.load(problem)(x, shuffled, bias, y)
    return y, problem


def grouped_in_one_launch(gpu, xs, weights, biases=None, backend="auto"):
    """Return the outputs of a second call, since the first also launches the check at load."""
    shuffled = list(map(preshuffle, weights))
    for _ in range(2):
        gpu.launches.clear()
        ys = grouped_gemm(xs, shuffled, biases, backend=backend)
    assert len(gpu.launches) == 1
    return ys
