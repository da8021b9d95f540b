"""The MX quantizer and the product of MX matrices that are not preshuffled."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.cases import E2M1, assert_right, exact, random_mx, random_weight
from tests.mx_cases import (
    E4M3,
    E5M2,
    ELEMENTS,
    assert_every_scale_is_right,
    assert_groups_far_apart_add_up,
    assert_opposite_scales_cancel,
    assert_quantized_by_the_specification,
    name_of,
)
from tests.runners import BF16, FP16, RUNNERS, on_cpu
from vllm_ckq import QuantizedWeight, mx_matmul, preshuffle, quantize_mx
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hazards import overwritten_operands
from vllm_ckq.backends.triton import mx_gemm
from vllm_ckq.ops import mx, mx_plan
from vllm_ckq.ops.choice import mx_tiles
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0

PAIRS = [(E2M1, E2M1), (E4M3, E4M3), (E4M3, E2M1), (E2M1, E5M2), (None, E2M1), (None, E4M3)]


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=name_of)
@pytest.mark.parametrize("element", ELEMENTS, ids=name_of)
def test_the_quantizer_follows_the_specification(element, dtype):
    assert_quantized_by_the_specification(quantize_mx, element, dtype)


@on_cpu
@pytest.mark.parametrize(("a_element", "b_element"), PAIRS, ids=name_of)
@pytest.mark.parametrize(("m", "n", "k", "splits"), [(3, 21, 352, 2), (19, 72, 96, None)])
def test_each_pair_of_formats(run, a_element, b_element, m, n, k, splits):
    x, b, bias = run.randn(m, k), random_mx(n, k, b_element), run.randn(n)
    a = quantize_mx(x, a_element) if a_element else x
    c = mx_matmul(a, b, bias, dtype=run.dtype, splits=splits, backend=run.backend)
    assert c.is_contiguous()
    assert_right(c, exact(a) if a_element else x, exact(b), bias)


@on_cpu
def test_views_of_wider_matrices(run):
    wide, x = random_mx(16, 256), run.randn(3, 200)[:, 3:99]
    for first in (32, 8):  # Only the first leaves rows aligned.
        b = QuantizedWeight.mx(wide.values[::2, first : first + 48], wide.scales[::2, 2:5])
        assert_right(mx_matmul(x, b, backend=run.backend), x, exact(b))
    assert mx_matmul(x[:0], b, backend=run.backend).shape == (0, 8)


@on_cpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_stays_in_its_row(run, poison):
    x, b = run.randn(3, 64), random_mx(8, 64)
    x[2, 40] = poison
    c = mx_matmul(quantize_mx(x), b, dtype=run.dtype, backend=run.backend)
    assert_right(c[:2], exact(quantize_mx(x[:2])), exact(b))
    assert c[2].isnan().all()


@on_cpu
def test_the_whole_range_of_scales(run):
    multiply = functools.partial(mx_matmul, dtype=run.dtype, backend=run.backend)
    assert_every_scale_is_right(multiply, E2M1, FP16, tokens=32)
    assert_opposite_scales_cancel(multiply, E2M1, E2M1)


@pytest.fixture
def expanding(monkeypatch):
    """The first tile for many rows serves any number, in slabs of one tile. A CPU's is small."""

    def tiles(problem, *rest):
        tile = mx_tiles(problem, *rest)[0]
        return [tile if problem.target.is_gpu else replace(tile, tokens=16, features=16)]

    monkeypatch.setattr(mx, "_plans", {})
    monkeypatch.setattr(mx_plan, "TIMED_TOKENS", (1024,))
    monkeypatch.setattr(mx_plan, "mx_tiles", tiles)
    monkeypatch.setattr(mx_gemm, "_TEMPORARY_BYTES", 1)


@pytest.mark.parametrize("run", RUNNERS[:2])
@pytest.mark.parametrize(
    ("a_element", "b_element", "splits"), [(E4M3, E2M1, 1), (None, E5M2, 2)], ids=name_of
)
def test_operands_expanded_in_slabs(expanding, run, a_element, b_element, splits):
    m, n = (19, 21) if run.device == "cpu" else (259, 133)
    x, b, bias = run.randn(m, 96), random_mx(n, 96, b_element, run.device), run.randn(n)
    x[-1, 40] = torch.nan
    a = quantize_mx(x, a_element) if a_element else x
    c = mx_matmul(a, b, bias, dtype=run.dtype, splits=splits, backend=run.backend)
    assert_right(c[:-1], (exact(a) if a_element else x)[:-1], exact(b), bias)
    assert c[-1].isnan().all()


@pytest.mark.parametrize("run", RUNNERS[:2])
def test_an_expanded_fp16_a_keeps_its_bits_and_the_range_of_b(expanding, run):
    multiply = functools.partial(mx_matmul, backend=run.backend)
    assert_every_scale_is_right(
        multiply, E2M1, FP16, run.device, tokens=4 if run.device == "cpu" else 128
    )
    assert_groups_far_apart_add_up(multiply, E2M1, run.device)
    x, b = run.randn(2, 64, dtype=FP16), random_mx(8, 64, device=run.device)
    b.scales.view(torch.uint8)[3, 1] = 255
    assert multiply(x, b).isnan().sum(0).tolist() == [0, 0, 0, 2, 0, 0, 0, 0]


X, B = torch.ones(2, 64, dtype=BF16), random_mx(8, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx_matmul(X, preshuffle(B)), "b must come from"),
        (lambda: mx_matmul(X, random_weight(8, 64)), "b must come from"),
        (lambda: mx_matmul(random_weight(2, 64), B), "a must be a tensor"),
        (lambda: mx_matmul(X.float(), B), "fp16 or bf16"),
        (lambda: mx_matmul(B, B, dtype=torch.float32), "fp16 or bf16"),
        (lambda: mx_matmul(X[:, :32], B), r"shape \[\.\.\., 64\]"),
        (lambda: mx_matmul(X[None], B), "a must be a matrix"),
        (lambda: mx_matmul(X[:, :40], random_mx(8, 40)), "multiple of 32"),
        (lambda: mx_matmul(X.to("meta"), B), "is on meta"),
        (lambda: mx_matmul(X, B, torch.ones(8)), "bias must be"),
        (lambda: mx_matmul(X, B, splits=0), "splits must be"),
        (lambda: mx_matmul(X, B, backend="hip"), "no hip kernel"),
        (lambda: mx_matmul(X, B, backend="fast"), "backend must be one of"),
        (lambda: quantize_mx(X[:, :40]), "multiple of 32"),
        (lambda: quantize_mx(X[:0]), "non-empty"),
        (lambda: quantize_mx(X.double()), "fp16, bf16 or fp32"),
        (lambda: quantize_mx(X, torch.uint8), "an MX element is one of"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("m", "form"), [(16, None), (64, Fp8Tokens(E4M3, 32, "given")), (1024, None)]
)
def test_hopper_loads_ahead_and_has_no_atomics(m, form):
    problem = Problem(Target("sm90"), BF16, E8M0, False, 32, 0, 0, element=E2M1, fp8_tokens=form)
    built = mx_tiles(problem, "auto", m)[0].compile(problem)
    assert "cp.async" in built.asm["ptx"]
    assert "atom." not in built.asm["ptx"]
    assert overwritten_operands(built.kernel) == []


@pytest.mark.gpu
@pytest.mark.parametrize("element", ELEMENTS, ids=name_of)
def test_the_quantizer_on_the_gpu(caplog, element):
    assert_quantized_by_the_specification(quantize_mx, element, BF16, "cuda")
    assert "drops" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("a_element", [E4M3, None], ids=name_of)
def test_the_product_on_the_gpu(monkeypatch, caplog, a_element):
    monkeypatch.setattr(mx, "_plans", {})
    monkeypatch.setattr(mx_plan, "TIMED_TOKENS", (16, 256, 1024))
    b = random_mx(523, 2880, device="cuda")
    for m in (3, 200, 300):
        x = torch.randn(m, 2880, device="cuda").to(BF16)
        a = quantize_mx(x, a_element) if a_element else x
        c = mx_matmul(a, b)
        assert_right(c, exact(a) if a_element else x, exact(b))
        assert all(torch.equal(mx_matmul(a, b), c) for _ in range(20))
    assert "drops" not in caplog.text


@pytest.mark.gpu
def test_expanded_operands_span_bf16s_range_on_the_gpu(expanding):
    assert_every_scale_is_right(mx_matmul, E4M3, BF16, "cuda")
    assert_opposite_scales_cancel(mx_matmul, E2M1, E2M1, "cuda", in_bf16=True)


@pytest.mark.gpu
def test_expanded_operands_in_a_graph(expanding):
    x, b = torch.randn(300, 2880, device="cuda").to(BF16), random_mx(523, 2880, device="cuda")

    def product():
        return mx_matmul(quantize_mx(x), b, splits=2)

    product()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = product()
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(c, product())
    assert_right(c, exact(quantize_mx(x)), exact(b))
