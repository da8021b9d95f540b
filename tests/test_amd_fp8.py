"""fp8 on each interpreted AMD target: the kernels, the quantizer and the layer API."""

import dataclasses
import re

import pytest
import torch

import vllm_ckq
from bench import isa
from tests.amd import ARCHITECTURES
from tests.amd.card import interpreted_card, run_kernel
from tests.cases import TOLERANCE, assert_right, exact, random_fp8
from vllm_ckq import ActivationFormat, QuantizedWeight, preshuffle, unshuffle
from vllm_ckq.backends import reference
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.wmma import Wmma
from vllm_ckq.backends.triton.dense import Dense
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.layouts.preshuffled import shuffle
from vllm_ckq.ops import plan, tuning
from vllm_ckq.ops.choice import candidates
from vllm_ckq.ops.product import token_form
from vllm_ckq.target import Target

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
WITH_FP8_UNIT = ("gfx1201", "gfx942", "gfx950")
TWINS = {"gfx1100": 0, "gfx1151": 1, "gfx942": 0, "gfx950": 1}

# (dtype, the weight's block and element, the block and element of an fp8 x); None spans an axis.
VARIANTS = [
    (BF16, (128, 128), E4M3, (1, 128), E4M3),
    (FP16, (1, 128), E4M3, (1, 64), E5M2),
    (BF16, (32, 128), E5M2, (1, 128), E4M3),
    (BF16, (1, None), E4M3, (1, None), E4M3),
    (FP16, (64, 128), E5M2, (1, None), E5M2),
    (FP16, (None, None), E4M3, (1, 128), E4M3),
    (BF16, (1, 128), E4M3, (1, 192), E4M3),
]


def problem_for(arch, source="dynamic", group=128, scale_rows=64):
    target, form = Target(arch, 40), source and Fp8Tokens(E4M3, 128, source)
    sizes = (group, 4096, 4096, target.default_dequant)
    return Problem(target, BF16, torch.float32, False, *sizes, E4M3, scale_rows, form)


def shipped(arch, scale_rows):
    problems = (problem_for(arch, source, 128, scale_rows) for source in ("dynamic", "given"))
    return dict.fromkeys(kernel for problem in problems for kernel in isa.shipped(problem))


def label(kernel):
    return f"{kernel.name}-{'-'.join(str(int(value)) for value in vars(kernel).values())}"


def cases():
    """The variants take turns. Two targets with nearly the same code share out their kernels."""
    for shift, arch in enumerate(ARCHITECTURES):
        by_row, by_tile = shipped(arch, 1), shipped(arch, 64)
        for at, kernel in enumerate(by_tile | by_row):
            if TWINS.get(arch) == at % 2 and not kernel.takes_fp8:
                continue
            served = [v for v in VARIANTS if kernel in (by_row if v[1][0] == 1 else by_tile)]
            variant = served[(at + 2 * shift) % len(served)]
            name = f"{arch}-{label(kernel)}-{VARIANTS.index(variant)}"
            yield pytest.param(arch, kernel, variant, id=name)


def with_poisoned_padding(x):
    """The quantizer leaves the rows past M undefined."""
    (m, k), shuffled = x.shape, shuffle(x)
    values = torch.full((m + -m % 64, k), 0xFF, dtype=torch.uint8).view(x.values.dtype)
    scales = torch.full((len(values), x.scales.shape[1]), torch.nan)
    values[:m], scales[:m] = x.values, x.scales
    padded = shuffle(QuantizedWeight(values, scales, x.block, scan=False))
    return dataclasses.replace(shuffled, words=padded.words, scales=padded.scales)


def assert_close(y, x, weight, bias=None):
    """As `assert_right`, for a float64 x."""
    expected = x @ exact(weight).T + (0 if bias is None else bias.double())
    error = (y.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (error <= TOLERANCE[y.dtype]).all(), f"worst row: {error.max():.2e}"


@pytest.mark.parametrize(("arch", "kernel", "variant"), list(cases()))
def test_each_kernel_is_right_off_the_tile_and_does_not_spill(arch, kernel, variant):
    """N and K both end inside a scale block, and K takes each wave round its loop again."""
    dtype, block, element, x_block, x_element = variant
    tokens, splits = getattr(kernel, "tokens", 6), getattr(kernel, "split", False)
    m = max(1, tokens - 1) if isinstance(kernel, Decode) else tokens + 3
    k = 200 + 64 * kernel.warps if splits or isinstance(kernel, Decode) else 328
    weight, bias = random_fp8(136, k, block, element), torch.randn(136).to(dtype)
    if kernel.takes_fp8:
        x = random_fp8(m, k, x_block, x_element, scale=1e-2)
        given, wide = with_poisoned_padding(x), exact(x)
    else:
        given = torch.full((m, k + 8), torch.nan, dtype=dtype)[:, :k].normal_()
        wide = given.double()
    y, problem = run_kernel(arch, kernel, given, weight, bias, dtype=dtype)
    assert_close(y, wide, weight, bias)
    assert isa.report(problem, kernel)["spills"] == 0


@pytest.mark.parametrize(
    ("arch", "kernel", "block"),
    [
        ("gfx1151", Wmma(64), (16, 16)),
        ("gfx1100", Decode(2, 4, 8, 1, 1, 1), (1, 32)),
        ("gfx1201", Decode(16, 2, 4, 1, 1, 1), (32, 32)),
        ("gfx942", TritonGemm(16, 32, 8, 2, split=True), (1, 16)),
        ("gfx950", TritonGemm(64, 64, 4, 2), (32, 32)),
    ],
)
def test_groups_narrower_than_a_chunk(arch, kernel, block):
    x, weight = torch.randn(2, 168).to(BF16), random_fp8(72, 168, block)
    assert_right(run_kernel(arch, kernel, x, weight)[0], x, exact(weight))


def every_code(element):
    """Return 64 x 64 codes. Each tile of 16 rows has all the finite ones, and negative zero."""
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes[codes.view(element).float().isfinite()]
    assert len(finite) == {E4M3: 254, E5M2: 248}[element]
    return finite.repeat(17)[:4096].view(64, 64).view(element)


@pytest.mark.parametrize(
    ("arch", "kernel", "dtype", "element", "dequant"),
    [
        ("gfx1151", Wmma(64), BF16, E4M3, "unbiased"),
        ("gfx1100", Wmma(64), BF16, E5M2, "truncate"),
        ("gfx1100", Wmma(64), FP16, E4M3, None),
        ("gfx1201", Wmma(64), BF16, E4M3, "nearest"),
        ("gfx1151", Decode(64, 2, 4, 1, 1, 1), BF16, E4M3, None),
        ("gfx1201", Decode(64, 2, 4, 1, 1, 1), BF16, E5M2, None),
        ("gfx1100", TritonGemm(64, 64, 4, 2), BF16, E4M3, None),
        ("gfx1151", TritonGemm(64, 64, 8, 2, takes_fp8=True), BF16, E4M3, None),
        ("gfx1201", TritonGemm(64, 64, 4, 2, takes_fp8=True), FP16, E5M2, None),
        ("gfx942", TritonGemm(64, 32, 4, 2, split=True), BF16, E4M3, None),
        ("gfx942", TritonGemm(64, 64, 4, 2), FP16, E4M3, None),
        ("gfx942", TritonGemm(64, 64, 4, 2, takes_fp8=True), BF16, E4M3, None),
        ("gfx942", TritonGemm(64, 64, 4, 2, takes_fp8=True), BF16, E5M2, None),
        ("gfx950", Dense(), BF16, E4M3, None),
    ],
)
def test_every_finite_code_is_exact_at_extreme_scales(arch, kernel, dtype, element, dequant):
    """An identity x reads the weights back, wherever `dtype` holds them as normal numbers."""
    codes, limits = every_code(element), torch.finfo(dtype)
    # Two tiles fit as they are. In the others, only the small or the large codes do.
    extremes = [2.0**127 if dtype == BF16 else 2**20, 2 * limits.tiny]
    scales = torch.tensor([1, 1, *extremes]).repeat_interleave(16)
    values = codes.float()
    fits = (values.double() * scales[:, None]).abs() <= limits.max
    weight = QuantizedWeight(values.where(fits, 0).to(element), scales[:, None], (1, 64))
    x = torch.eye(64, dtype=dtype)
    if kernel.takes_fp8:
        x = shuffle(QuantizedWeight(x.to(element), torch.ones(64, 1), (1, 64)))
    read, dense = run_kernel(arch, kernel, x, weight, None, dequant, dtype)[0].T, exact(weight)
    judged = (dense.abs() >= limits.tiny) | (scales == 1)[:, None]
    assert torch.equal(read.double()[judged], dense[judged])


def test_the_rounding_modes():
    values = (torch.randn(512, 256) * 100).clamp(-448, 448).to(E4M3)
    weight = QuantizedWeight(values, 1e-3 * torch.randn(512, 2).mul(0.5).exp(), (1, 128))
    dense, x = exact(weight).T, torch.eye(256, dtype=BF16)
    read = {
        mode: run_kernel("gfx1151", Wmma(256), x, weight, dequant=mode)[0].double()
        for mode in ("nearest", "truncate", "unbiased")
    }
    rms = {mode: float((w - dense).norm() / dense.norm()) for mode, w in read.items()}
    bias = {mode: float((w * dense).sum() / dense.square().sum() - 1) for mode, w in read.items()}
    assert torch.equal(read["nearest"], dense.float().to(BF16).double())
    assert rms["unbiased"] < 1.1 * rms["nearest"]
    assert abs(bias["unbiased"]) < 2e-4 < -bias["truncate"]


@pytest.mark.parametrize("scale_rows", [1, 64])
def test_the_rdna_main_loops_suit_their_jobs(scale_rows):
    problem = problem_for("gfx1151", scale_rows=scale_rows)
    assert isa.report(problem, Wmma(256))["alu_ceiling"] >= 0.90
    loop = isa.main_loop(isa.assembly_of(candidates(problem, "hip", 1)[0].compile(problem)))
    # Two rows of 64 weights, the token's 64 values, and one cell of scales.
    loads = [name for name in loop if name.startswith("global_load")]
    assert (loads.count("global_load_b128"), len(loads)) == (16, 17)


def test_few_tokens_reach_mfma_without_lds_or_shuffles():
    problem = problem_for("gfx942")
    loop = isa.main_loop(isa.assembly_of(candidates(problem, "auto", 1)[0].compile(problem)))
    assert "global_load_dwordx4" in loop
    assert [name for name in loop if re.search("^ds_|lane|dpp|barrier", name)] == []


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx1201", "v_wmma_f32_16x16x16_fp8_fp8"),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_fp8"),
        ("gfx950", "v_mfma_f32_32x32x64_f8f6f4"),
    ],
)
def test_many_tokens_use_the_fp8_unit(arch, instruction):
    problem = problem_for(arch)
    loop = isa.main_loop(isa.assembly_of(candidates(problem, "auto", 2048)[0].compile(problem)))
    assert {name for name in loop if re.match("v_(wmma|mfma)", name)} == {instruction}


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gfx90a", "gfx1030", "sm80", "sm89", "sm120"])
def test_which_kernels_quantize(arch):
    def takes_fp8(m, *form):
        return [kernel.takes_fp8 for kernel in candidates(problem_for(arch, *form), "auto", m)]

    for m in tuning.TIMED_TOKENS:
        quantizes = arch in (*WITH_FP8_UNIT, "sm89", "sm120") and m > 32
        assert takes_fp8(m)[0] == any(takes_fp8(m)) == quantizes
        assert not all(takes_fp8(m)), "the tuner may need a kernel without a temporary"
        assert all(takes_fp8(m, "given"))
        assert not any(takes_fp8(m, None) + takes_fp8(m, "dynamic", 32))
    for backend in ("hip", "dense"):
        with pytest.raises(ValueError, match=f"no {backend} kernel for 8 fp8 tokens on {arch}"):
            candidates(problem_for(arch, "given"), backend, 8)


FORMATS = {
    "1x128": ActivationFormat((1, 128)),
    "1x64": ActivationFormat((1, 64), E5M2),
    "token": ActivationFormat(),
    "static": ActivationFormat(scale=torch.tensor([0.005])),
}


def quantized(x, activations):
    form = token_form(activations, x)
    return unshuffle(reference.quantize(form, x.shape[1], x, activations.scale))


@pytest.mark.parametrize("arch", WITH_FP8_UNIT)
@pytest.mark.parametrize("name", FORMATS)
def test_the_quantizer_agrees_with_the_reference(arch, name):
    m = 70 if name == "1x128" else 9
    x = (torch.randn(m, 328) * torch.randn(m, 1).exp()).to(BF16)
    x[3], x[5, :128] = 0, 0
    with interpreted_card(arch) as gpu:
        found = unshuffle(vllm_ckq.quantize(x, FORMATS[name]))
    assert [launch.name for launch in gpu.launches] == ["quantize"]
    expected = quantized(x, FORMATS[name])
    assert torch.equal(found.values.float(), expected.values.float())
    assert torch.equal(found.scales, expected.scales)


@pytest.fixture
def first_candidates(monkeypatch):
    monkeypatch.setattr(plan, "needs_timing", lambda *_: False)
    monkeypatch.setattr(plan, "_PLANNED_TOKENS", (4, 64))


@pytest.mark.parametrize(
    ("arch", "name", "block"),
    [
        ("gfx1100", "1x128", (128, 128)),
        ("gfx1151", "static", (None, None)),
        ("gfx1201", "1x64", (1, 128)),
        ("gfx1201", "static", (1, None)),
        ("gfx942", "1x128", (128, 128)),
        ("gfx942", "static", (None, None)),
        ("gfx950", "token", (64, 128)),
    ],
    ids=str,
)
def test_linear_keeps_a_nan_in_its_row(first_candidates, arch, name, block):
    weight, bias = random_fp8(139, 328, block), torch.randn(139).to(BF16)
    for m in (3, 40):
        x = torch.randn(m, 328).to(BF16)
        x[-1, 130] = torch.nan
        with interpreted_card(arch) as gpu:
            y = vllm_ckq.linear(x, preshuffle(weight), bias, activations=FORMATS[name])
        quantizes = m > 32 and arch in WITH_FP8_UNIT
        assert len(gpu.launches) == 1 + quantizes
        seen = exact(quantized(x[:-1], FORMATS[name])) if quantizes else x[:-1].double()
        assert_close(y[:-1], seen, weight, bias)
        assert y[-1].isnan().all()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_scaled_matmul(monkeypatch, first_candidates, arch):
    monkeypatch.setattr(plan, "_PLANNED_TOKENS", (16,))
    weight, x = random_fp8(72, 328, (32, 128)), torch.randn(19, 328).to(BF16)
    x[-1, 7] = torch.nan
    by_tile = random_fp8(40, 328, (32, 128), scale=1e-2)
    with interpreted_card(arch):
        shuffled = preshuffle(weight)
        y = vllm_ckq.scaled_matmul(vllm_ckq.quantize(x, FORMATS["1x128"]), shuffled)
        assert_close(vllm_ckq.scaled_matmul(preshuffle(by_tile), shuffled), exact(by_tile), weight)
    assert_close(y[:-1], exact(quantized(x[:-1], FORMATS["1x128"])), weight)
    assert y[-1].isnan().all()


def test_the_check_at_load_accepts_every_candidate(untimed_trials, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "TIMED_TOKENS", (64,))
    with interpreted_card("gfx942"):
        weight = preshuffle(random_fp8(72, 328))
        summary = vllm_ckq.warm_up(weight, BF16, activations=FORMATS["1x128"])
    assert summary == "triton for any number of tokens"
    assert "drops" not in caplog.text
