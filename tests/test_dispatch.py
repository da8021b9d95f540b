"""Every kernel in the table of every kind of layer and MoE block, at each of its edges."""

import functools
import itertools

import pytest
import torch

import vllm_ckq
from tests.cases import assert_right, exact, random_fp8, random_mx, random_weight
from tests.moe_cases import Block, random_routes
from tests.runners import BF16, Runner, poisoned_scratch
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
    def __init__(self, run, kind, n, k):
        make, self.activations = KINDS[kind]
        self.run, self.k = run, k
        self.options = {"activations": self.activations, "backend": run.backend}
        self.build(functools.partial(make, device=run.device), n)

    def build(self, make, n):
        weight = make(n, self.k)
        self.weight, self.dense = preshuffle(weight), exact(weight)
        vllm_ckq.warm_up(self.weight, BF16, **self.options)

    def inputs(self, m):
        x = self.run.randn(m, self.k)
        return (on_fp8_grid(x) if self.activations else x,)

    def __call__(self, x):
        return self.run.linear(x, self.weight, None, self.activations)

    def assert_right(self, y, x):
        assert_right(y, x, self.dense)


class Experts(Layer):
    def build(self, make, n):
        self.block = Block.random(make, COUNT, self.k, n)
        self.experts = self.block.preshuffled()
        vllm_ckq.warm_up_moe(self.experts, BF16, TOP_K, **self.options)

    def inputs(self, m):
        return *super().inputs(m), *random_routes(m, COUNT, TOP_K, self.run.device)

    def __call__(self, x, ids, weights):
        return vllm_ckq.moe(x, self.experts, ids, weights, **self.options)

    def assert_right(self, y, *inputs):
        self.block.assert_right(y, *inputs, fp8=self.activations is not None)


def _cases(made, run, kinds, *shapes):
    marks = [pytest.mark.gpu] * (run.device == "cuda")
    for kind, (n, k) in itertools.product(kinds, shapes):
        name = f"{made.__name__}-{run.device}-{run.backend}-{kind}-{n}x{k}"
        yield pytest.param((made, run, kind, n, k), id=name, marks=marks)


CPU, GPU, TRITON = Runner("cpu", "auto"), Runner("cuda", "auto"), Runner("cuda", "triton")
SHAPES = (264, 1024), (1000, 512), (1096, 1024), (6144, 4096)
CASES = [
    *_cases(Layer, CPU, ["int4", "mxfp4-by-fp8"], (72, 128)),
    *_cases(Experts, CPU, ["fp8"], (256, 256)),
    *_cases(Layer, GPU, KINDS, *SHAPES),
    *_cases(Layer, TRITON, ["int4", "fp8", "fp8-weights"], *SHAPES),
    *_cases(Experts, GPU, ["int4", "fp8", "fp8-weights", "mxfp4", "mxfp8"], (768, 1024)),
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
    if layer.run.device == "cuda":
        monkeypatch.setattr("triton.runtime.driver.active.utils.load_binary", None)
    sizes = {0, 1, 3, 17, 1999, 2125, 5908, 20000, *edges, *(most + 1 for most in edges)}
    for m in sorted(sizes, reverse=True):
        inputs = layer.inputs(m)
        layer.assert_right(layer(*inputs), *inputs)


def test_nan_in_a_padding_row_and_in_scratch_changes_no_bit(warm):
    layer, edges = warm
    for m in {4, *(most - 1 for most in edges if most > 2)}:
        x, *routes = layer.inputs(m)
        clean, x[-1] = layer(x, *routes), torch.nan
        with poisoned_scratch():
            padded = layer(x, *routes)
        assert torch.equal(padded[:-1], clean[:-1])
        assert padded[-1].isnan().all()
