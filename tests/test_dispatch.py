"""Every kernel in the table of every kind of layer and MoE block, at each of its edges."""

import functools

import pytest
import torch

import vllm_ckq
from tests.cases import assert_right, exact, random_fp8, random_mx, random_weight
from tests.moe_cases import Block, random_routes
from tests.runners import BF16
from vllm_ckq import ActivationFormat, preshuffle
from vllm_ckq.ops import moe, product
from vllm_ckq.ops.trial import on_fp8_grid

GROUPS, TOKENS = ActivationFormat((1, 128)), ActivationFormat()
KINDS = {
    "int4": (random_weight, None),
    "fp8": (random_fp8, GROUPS),
    "fp8-weights": (random_fp8, None),
    "mxfp4": (random_mx, None),
    "mxfp8": (functools.partial(random_mx, element=torch.float8_e4m3fn), None),
    "int4-by-fp8": (random_weight, TOKENS),
    "mxfp4-by-fp8": (random_mx, TOKENS),
}
COUNT, TOP_K = 6, 2


class Layer:
    def __init__(self, device, backend, kind, n, k):
        make, activations = KINDS[kind]
        self.device, self.k = device, k
        self.options = {"activations": activations, "backend": backend}
        self.build(functools.partial(make, device=device), n)

    def build(self, make, n):
        weight = make(n, self.k)
        self.weight, self.dense = preshuffle(weight), exact(weight)
        vllm_ckq.warm_up(self.weight, BF16, **self.options)

    def inputs(self, m):
        return (on_fp8_grid(torch.randn(m, self.k, device=self.device).to(BF16)),)

    def __call__(self, x):
        return vllm_ckq.linear(x, self.weight, **self.options)

    def assert_right(self, y, x):
        assert_right(y, x, self.dense)


class Experts(Layer):
    def build(self, make, n):
        self.block = Block.random(make, COUNT, self.k, n)
        self.experts = self.block.preshuffled()
        vllm_ckq.warm_up_moe(self.experts, BF16, TOP_K, **self.options)

    def inputs(self, m):
        return *super().inputs(m), *random_routes(m, COUNT, TOP_K, self.device)

    def __call__(self, x, ids, weights):
        return vllm_ckq.moe(x, self.experts, ids, weights, **self.options)

    def assert_right(self, y, *inputs):
        self.block.assert_right(y, *inputs, fp8=self.options["activations"] is not None)


def _case(made, device, backend, kind, n, k):
    name = f"{made.__name__}-{device}-{backend}-{kind}-{n}x{k}"
    marks = [pytest.mark.gpu] * (device == "cuda")
    return pytest.param((made, device, backend, kind, n, k), id=name, marks=marks)


_KINDS = list(KINDS)
CASES = [
    _case(Layer, "cpu", "auto", "mxfp4-by-fp8", 72, 128),
    _case(Experts, "cpu", "auto", "fp8", 256, 256),
    _case(Layer, "cuda", "auto", "int4", 1000, 512),
    *(_case(Layer, "cuda", "auto", kind, 1096, 1024) for kind in KINDS),
    *(_case(Layer, "cuda", "auto", kind, 6144, 4096) for kind in KINDS),
    *(_case(Layer, "cuda", "triton", kind, 1096, 1024) for kind in _KINDS[:3]),
    *(_case(Experts, "cuda", "auto", kind, 768, 1024) for kind in _KINDS[:5]),
]


@pytest.fixture(params=CASES)
def warm(request, monkeypatch):
    """A layer after its warm-up, with the most tokens of each of its kernels."""
    plans = {}
    for module in (product, moe):
        monkeypatch.setattr(module, "_plans", plans)
    made, *description = request.param
    layer = made(*description)
    (plan,) = plans.values()
    return layer, [most for most, _ in plan.table]


def test_both_sides_of_every_edge_are_right_and_compile_nothing(warm, monkeypatch):
    layer, edges = warm
    monkeypatch.delattr("triton.compile")
    monkeypatch.delattr("vllm_ckq.backends.hip.compiler._build")
    if layer.device == "cuda":
        monkeypatch.setattr("triton.runtime.driver.active.utils.load_binary", None)
    for m in sorted({0, 1999, 2125, 5908, *edges, *(most + 1 for most in edges)}, reverse=True):
        inputs = layer.inputs(m)
        layer.assert_right(layer(*inputs), *inputs)


def test_nan_in_a_padding_row_and_in_scratch_changes_no_bit(warm, monkeypatch):
    layer, edges = warm
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        """All ones are NaN in every float type."""
        tensor = new_empty(*arguments, **options)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    for m in {4, *(most - 1 for most in edges if most > 2)}:
        x, *routes = layer.inputs(m)
        clean, x[-1] = layer(x, *routes), torch.nan
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", poisoned)
            padded = layer(x, *routes)
        assert torch.equal(padded[:-1], clean[:-1])
        assert padded[-1].isnan().all()
