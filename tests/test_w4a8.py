"""int4 and MXFP4 weights with fp8 activations."""

import functools

import pytest
import torch

import vllm_ckq
from bench import isa
from tests.amd.card import interpreted_card, orders_of, run_kernel
from tests.cases import E2M1, assert_right, exact, random_fp8, random_mx, random_weight
from tests.mx_cases import E4M3, E5M2, with_every_code
from tests.runners import BF16, FP16, Runner
from tests.test_kernels import dump
from vllm_ckq import ActivationFormat, QuantizedWeight, preshuffle, unshuffle
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hazards import overwritten_operands
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.layouts import WHOLE_ROW
from vllm_ckq.layouts.preshuffled import shuffle
from vllm_ckq.ops import trial, tuning
from vllm_ckq.ops.bind import bind
from vllm_ckq.ops.choice import candidates, choose, needs_timing
from vllm_ckq.ops.plan import kernel_table
from vllm_ckq.target import Target
from vllm_ckq.weight import E8M0, INT4

GROUPS, TILE = ActivationFormat((1, 128)), TritonGemm(64, 64, 4, 2, takes_fp8=True)
WITH_ZEROS = functools.partial(random_weight, zeros=True, scale_dtype=FP16)


def problem_for(arch, element=INT4, group=128, x_group=128):
    scales, group = (E8M0, 32) if element == E2M1 else (BF16, group)
    form = Fp8Tokens(E4M3, x_group, "dynamic")
    return Problem(
        Target(arch, 40), BF16, scales, False, group, 4096, 4096, "nearest", element, 1, form
    )


def on_fp8_unit(problem):
    return [kernel for kernel in candidates(problem, "auto", 2048) if kernel.takes_fp8]


@pytest.mark.parametrize(
    ("arch", "at", "make", "x_block", "x_element", "k"),
    [
        ("gfx1201", 0, WITH_ZEROS, (1, 128), E4M3, 248),
        ("gfx1201", 1, random_mx, (1, None), E5M2, 168),
        ("gfx942", 0, random_mx, (1, 64), E4M3, 168),
        ("gfx942", 1, functools.partial(WITH_ZEROS, group=64), (1, 128), E5M2, 168),
        ("gfx950", 0, functools.partial(random_weight, group=None), (1, None), E4M3, 248),
    ],
)
def test_each_tile_off_its_edges(arch, at, make, x_block, x_element, k):
    kernel = on_fp8_unit(problem_for(arch))[at]
    weight, bias = make(72, k), torch.randn(72).to(BF16)
    x = random_fp8(kernel.tokens + 3, k, x_block, x_element, scale=1e-2)
    y, problem = run_kernel(arch, kernel, shuffle(x), weight, bias, dtype=BF16)
    assert_right(y, exact(x), exact(weight), bias)
    assert isa.report(problem, kernel)["spills"] == 0
    loop = isa.main_loop(isa.assembly_of(kernel.compile(problem)))
    assert all("f8" in name or "fp8" in name for name in loop if "mfma" in name or "wmma" in name)


def read_back(weight):
    """gfx942 would read a negative zero as NaN."""
    x = shuffle(QuantizedWeight(torch.eye(64).to(E4M3), torch.ones(64, 1), (1, 64)))
    return run_kernel("gfx942", TILE, x, weight, dtype=BF16)[0].T.double()


def test_every_int4_code_meets_every_zero_point_exactly():
    codes = torch.arange(64, dtype=torch.uint8) % 16
    weight = QuantizedWeight(codes.repeat(16, 1), torch.ones(16, 1), (1, 64), codes[:16, None])
    assert torch.equal(read_back(weight), exact(weight))


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_fp4_codes_are_exact_unless_their_neighbours_dwarf_them(arch):
    rows = torch.arange(64)
    scales = torch.stack([50 + 2 * rows, 50 + 2 * rows + rows - 32], 1)
    weight, below = with_every_code(E2M1, scales), scales.amax(1, keepdim=True) - scales
    with orders_of(arch):
        found = read_back(weight)
    assert torch.equal(found, exact(weight) * (below <= 26).repeat_interleave(32, 1))


@pytest.mark.parametrize("arch", ["sm80", "sm89", "gfx1151", "gfx1201", "gfx942"])
def test_the_fp8_unit_is_an_option_that_never_serves_unchecked(arch):
    for element in (INT4, E2M1):
        problem = problem_for(arch, element)
        assert bool(on_fp8_unit(problem)) == problem.target.has_fp8_unit
        assert needs_timing(problem, "auto") or not on_fp8_unit(problem)
        assert not any(kernel.takes_fp8 for kernel in candidates(problem, "auto", 32))
        assert not all(kernel.takes_fp8 for kernel in candidates(problem, "auto", 2048))
    assert not on_fp8_unit(problem_for(arch, group=32))


@pytest.mark.parametrize("element", [INT4, E2M1], ids=["int4", "e2m1"])
@pytest.mark.parametrize("x_group", [128, WHOLE_ROW], ids=["groups", "tokens"])
def test_hoppers_rule_quantizes_long_prompts_alone(element, x_group, tmp_path):
    problem = problem_for("sm90", element, x_group=x_group)
    table = kernel_table(problem, "auto")
    assert all(kernel.takes_fp8 == (most > 512) for most, kernel in table)
    assert "STACK:0 " in dump(table[-1][1].compile(problem), "-res-usage", tmp_path)
    assert not choose(problem_for("sm90", group=32), "auto", 4096).takes_fp8


@pytest.mark.parametrize("element", [INT4, E2M1], ids=["int4", "e2m1"])
def test_triton_builds_it_for_hoppers_fp8_unit(element):
    problem = problem_for("sm90", element)
    built = on_fp8_unit(problem)[-1].compile(problem)
    assert f"k32.f32.{'e4m3' if element == INT4 else 'e5m2'}.e4m3" in built.asm["ptx"]
    assert overwritten_operands(built.kernel) == []


@pytest.mark.parametrize("make", [WITH_ZEROS, random_mx], ids=["int4", "e2m1"])
def test_the_reference_quantizes_x(make):
    weight, x = make(21, 200), torch.randn(3, 200).to(BF16)
    y = vllm_ckq.linear(x, preshuffle(weight), activations=GROUPS)
    assert_right(y, exact(unshuffle(vllm_ckq.quantize(x, GROUPS))), exact(weight))


def test_linear_passes_its_check_at_load(untimed_trials, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "TIMED_TOKENS", (33,))
    monkeypatch.setattr(tuning.Examiner, "trials", lambda self, m: [self.subject.trial(3)])
    weight, x = WITH_ZEROS(40, 128), torch.randn(35, 128).to(BF16)
    seen = exact(unshuffle(vllm_ckq.quantize(x, GROUPS)))
    with interpreted_card("gfx1201") as gpu:
        y = vllm_ckq.linear(x, preshuffle(weight), activations=GROUPS, backend="triton")
    assert [launch.name for launch in gpu.launches[-2:]] == ["quantize", "gemm"]
    assert_right(y, seen, exact(weight))
    assert "drops" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("make", [WITH_ZEROS, random_mx], ids=["int4", "e2m1"])
def test_each_tile_on_the_gpu(make):
    weight, x = make(520, 1024, device="cuda"), torch.randn(300, 1024, device="cuda").to(BF16)
    shuffled, seen = preshuffle(weight), exact(unshuffle(vllm_ckq.quantize(x, GROUPS)))
    problem = Problem.of(shuffled, BF16, fp8_tokens=Fp8Tokens(E4M3, 128, "dynamic"))
    if not problem.target.has_fp8_unit:
        pytest.skip("needs an fp8 unit")
    for kernel in on_fp8_unit(problem):
        y = x.new_full((300, 520), torch.nan)
        bind(kernel, problem)(x, None, shuffled, None, y)
        assert_right(y, seen, exact(weight), fp8_unit=True)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [WITH_ZEROS, random_mx], ids=["int4", "e2m1"])
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_a_chain_of_long_prompts_in_a_graph(make, element):
    """Each layer's fp8 copy takes the memory of the one before."""
    run, tokens = Runner("cuda", "auto"), ActivationFormat(dtype=element)
    weights = [make(2048, 2048, device="cuda") for _ in range(4)]
    shuffled = list(map(preshuffle, weights))
    for m in (600, 1536, 3000):
        x = trial.on_fp8_grid(run.randn(m, 2048))
        run.check(x, weights[0], run.randn(2048), tokens)
        run.check_chain_in_a_graph(x, shuffled, tokens)
