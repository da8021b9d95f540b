"""The layer API with fp8 weights and activations, through every backend that runs here."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vllm_ckq
from tests.cases import assert_right, exact, random_fp8
from tests.runners import BF16, FP16, everywhere, on_gpu, poisoned_scratch
from vllm_ckq import ActivationFormat, QuantizedWeight, preshuffle, quantize, unshuffle
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.target import Target

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GROUPS = ActivationFormat((1, 128))
ROW, TENSOR = (1, None), (None, None)
TOKENS = (1, 16, 70, 300)


def static(value, device, dtype=E4M3):
    return ActivationFormat(dtype=dtype, scale=torch.tensor([value], device=device))


def tokens(run, m, k, dtype=None):
    return on_fp8_grid(run.randn(m, k, dtype=dtype))


@given(
    n=st.integers(1, 300),
    k=st.integers(1, 600),
    rows=st.sampled_from([1, 3, 16, 32, 48, 64, 128, None]),
    columns=st.sampled_from([16, 32, 64, 96, 128, None]),
    dtype=st.sampled_from([E4M3, E5M2]),
)
def test_the_layout_round_trips_exactly(n, k, rows, columns, dtype):
    weight = random_fp8(n, k, (rows, columns), dtype)
    back = unshuffle(preshuffle(weight))
    assert back.values.dtype == dtype
    assert torch.equal(exact(back), exact(weight))
    assert torch.equal(weight.dequantize(torch.float64), exact(weight))


@pytest.mark.parametrize("block", [(128, 128), (32, 128), (1, 128), ROW, TENSOR])
def test_one_copy_is_hardly_larger_than_the_checkpoint(block):
    weight = random_fp8(2112, 1024, block)
    assert preshuffle(weight).nbytes <= 1.01 * (weight.values.nbytes + weight.scales.nbytes)


@everywhere
@pytest.mark.parametrize(
    ("block", "element", "x_format", "dtype"),
    [
        ((128, 128), E4M3, GROUPS, BF16),
        ((128, 128), E4M3, None, BF16),
        ((128, 128), E5M2, ActivationFormat((1, 64)), FP16),
        ((64, 128), E4M3, ActivationFormat((1, 256), E5M2), FP16),
        ((32, 128), E4M3, ActivationFormat((1, 192)), BF16),
        ((1, 128), E4M3, GROUPS, FP16),
        ((1, 32), E5M2, GROUPS, BF16),
        (ROW, E4M3, ActivationFormat(), FP16),
        (ROW, E4M3, None, FP16),
        (TENSOR, E4M3, "static", FP16),
    ],
)
def test_scale_modes_with_ragged_last_blocks(run, block, element, x_format, dtype):
    bias, weight = run.randn(328, dtype=dtype), random_fp8(328, 760, block, element, run.device)
    x_format = static(2**-5, run.device) if x_format == "static" else x_format
    for m in TOKENS:
        run.check(tokens(run, m, 760, dtype), weight, bias, x_format)


@everywhere
@pytest.mark.parametrize(("n", "k"), [(101, 77), (32, 2880), (2736, 192)])
def test_sizes_off_the_tile(run, n, k):
    weight = random_fp8(n, k, device=run.device)
    for m in (0, 3, 70):
        run.check(tokens(run, m, k), weight, run.randn(n), GROUPS)


@everywhere
@pytest.mark.parametrize(
    ("x_block", "block", "elements", "dtype"),
    [
        ((1, 128), (128, 128), (E4M3, E4M3), BF16),
        ((1, 64), (32, 128), (E5M2, E4M3), FP16),
        ((128, 128), (1, 64), (E4M3, E5M2), FP16),
        ((1, 128), "unscaled", (E4M3, E4M3), BF16),
        ("unscaled", (64, 128), (E5M2, E5M2), BF16),
        (ROW, ROW, (E4M3, E4M3), FP16),
        (TENSOR, TENSOR, (E4M3, E4M3), BF16),
    ],
)
def test_both_operands_come_quantized(run, x_block, block, elements, dtype):
    def operand(rows, block, element):
        if block == "unscaled":
            return QuantizedWeight.unscaled(random_fp8(rows, 440, ROW, element, run.device).values)
        return random_fp8(rows, 440, block, element, run.device)

    bias, weight = run.randn(203, dtype=dtype), operand(203, block, elements[1])
    for m in TOKENS:
        x = operand(m, x_block, elements[0])
        operands = preshuffle(x), preshuffle(weight), bias
        y = vllm_ckq.scaled_matmul(*operands, dtype=dtype, backend=run.backend)
        assert y.dtype == dtype
        assert_right(y, exact(x), exact(weight), bias, fp8_unit=True)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("columns", [64, 128, 192, None])
@pytest.mark.parametrize(("m", "k"), [(5, 201), (231, 5000), (9001, 128), (1501, 760)])
def test_each_block_fills_the_range_and_rounds_to_nearest(device, element, columns, m, k):
    x = (torch.randn(m, k + 64) * torch.randn(m, 1).mul(4).exp()).to(device, BF16)[:, :k]
    x[1] = 0
    got = unshuffle(quantize(x, ActivationFormat(columns and (1, columns), element)))
    blocks = x.double().split(columns or k, 1)
    peaks = torch.stack([block.abs().amax(1) for block in blocks], 1)
    limits = torch.finfo(element)
    assert torch.allclose(got.scales.double() * limits.max, peaks, rtol=1e-6, atol=1e-30)
    scales = got.scales.repeat_interleave(columns or k, 1)[:, :k]
    half_step = limits.eps / 2 * x.double().abs().maximum(limits.tiny * scales)
    assert ((exact(got) - x).abs() <= 1.00001 * half_step).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_static_scale_saturates_and_is_read_at_each_call(device):
    x = torch.tensor([[1.0, -3.0, 1e4, -torch.inf]], dtype=FP16, device=device)
    x_format = static(0.5, device)
    assert exact(unshuffle(quantize(x, x_format))).tolist() == [[1, -3, 224, -224]]
    x_format.scale.fill_(0.25)
    assert exact(unshuffle(quantize(x, x_format))).tolist() == [[1, -3, 112, -112]]


@everywhere
def test_a_long_prompt_is_quantized_as_declared(run):
    if run.device == "cuda" and Target.of(torch.device("cuda")).sm < 89:
        pytest.skip("this GPU may keep x in 16 bits")
    weight, x = random_fp8(256, 512, device=run.device), run.randn(200, 512)
    y = run.linear(x, preshuffle(weight), None, GROUPS)
    assert_right(y, exact(unshuffle(quantize(x, GROUPS))), exact(weight), fp8_unit=True)


@everywhere
@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("m", "x_format"), [(2, None), (64, None), (64, GROUPS)])
def test_every_finite_code_is_read_exactly(run, element, dtype, m, x_format):
    codes = torch.arange(256, dtype=torch.uint8, device=run.device).view(element)
    finite = codes.view(torch.uint8)[codes.float().isfinite()]
    values = torch.stack([finite.roll(column) for column in range(64)], 1).view(element)
    weight, x = QuantizedWeight.unscaled(values), run.randn(m, 64, dtype=dtype)
    y = run.linear(x.copy_(torch.eye(m, 64)), preshuffle(weight), None, x_format)
    assert torch.equal(y.double(), exact(weight).T[:m])


@everywhere
@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 2**17), (FP16, 2**7), (BF16, 2**-60)])
def test_large_and_small_activations_and_a_zero_row(run, m, dtype, size):
    x = tokens(run, m, 1024, dtype) * size
    x[1] = 0
    run.check(x, random_fp8(64, 1024, device=run.device, scale=1e-4), None, GROUPS)


@everywhere
@pytest.mark.parametrize("m", [4, 16, 72, 300])
@pytest.mark.parametrize("kind", ["groups", "static"])
def test_a_row_of_nan_stays_in_its_row(run, m, kind):
    x_format = GROUPS if kind == "groups" else static(0.01, run.device)
    weight, x = preshuffle(random_fp8(128, 512, device=run.device)), run.randn(m, 512)
    clean = run.linear(x, weight, None, x_format)
    x[-1], x[0, 200] = torch.nan, torch.nan
    with poisoned_scratch():
        padded = run.linear(x, weight, None, x_format)
    assert torch.equal(padded[1:-1], clean[1:-1])
    assert padded[[0, -1]].isnan().all()


@on_gpu
def test_offsets_past_2_to_the_31(run):
    rows = torch.empty(2049, 2**20, device="cuda", dtype=BF16)[:, :256]
    run.check(rows.copy_(tokens(run, 2049, 256)), random_fp8(64, 256, device="cuda"), None, GROUPS)
    weight, x = random_fp8(2**17, 128, device="cuda"), tokens(run, 2**14 + 40, 128)
    y = run.linear(x, preshuffle(weight), None, GROUPS)
    assert_right(y[-64:], x[-64:], exact(weight))


@on_gpu
@pytest.mark.parametrize("m", [1, 16, 64, 300, 2500])
def test_a_chain_in_a_graph_waits_for_each_input(run, m):
    """Quantizers and GEMMs start early, and torch reuses each freed temporary at once."""
    weights = [preshuffle(random_fp8(2048, 2048, device="cuda", scale=3e-4)) for _ in range(12)]
    run.check_chain_in_a_graph(run.randn(m, 2048), weights, GROUPS)


@everywhere
@pytest.mark.parametrize("kind", ["groups", "static"])
def test_torch_compile_passes_the_format_on(run, kind):
    x_format = GROUPS if kind == "groups" else static(0.002, run.device)
    weight, x = preshuffle(random_fp8(64, 256, device=run.device)), run.randn(100, 256)

    def layer(x):
        return vllm_ckq.linear(x, weight, activations=x_format, backend=run.backend)

    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


X = torch.ones(2, 256).half()


def codes(byte, element):
    return torch.full((2, 2), byte, dtype=torch.uint8).view(element)


def layer(x_format, weight=None):
    return vllm_ckq.linear(X, preshuffle(weight or random_fp8(64, 256)), activations=x_format)


def product(x, weight=None, **options):
    return vllm_ckq.scaled_matmul(x, weight or preshuffle(random_fp8(64, 256)), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantizedWeight.unscaled(codes(0xFF, E4M3)), "values hold a NaN"),
        (lambda: QuantizedWeight.unscaled(codes(0x7C, E5M2)), "or an infinity"),
        (lambda: QuantizedWeight.unscaled(codes(1, torch.float8_e4m3fnuz)), "values must be"),
        (lambda: QuantizedWeight(codes(1, E4M3), X[:1, :1], (2, 2), X), "no zeros"),
        (lambda: ActivationFormat((128, 128)), r"must be \(1, columns\)"),
        (lambda: ActivationFormat(dtype=torch.int8), "quantized to one of"),
        (lambda: ActivationFormat(scale=torch.ones(2)), "one fp32 value"),
        (lambda: ActivationFormat(scale=0.5), "must be a tensor"),
        (lambda: ActivationFormat((1, 128), scale=torch.ones(1)), "block must be None"),
        (lambda: layer(ActivationFormat((1, 32))), "multiple of 64"),
        (lambda: layer(static(1.0, "meta")), "static scale is on meta"),
        (lambda: quantize(X.float(), GROUPS), "fp16 or bf16"),
        (lambda: quantize(X[0], GROUPS), "non-empty matrix"),
        (lambda: product(X), "come from quantize"),
        (lambda: product(quantize(X, GROUPS), quantize(X, GROUPS)), "come from preshuffle"),
        (lambda: product(quantize(X[:, :128], GROUPS)), r"shape \[..., 256\]"),
        (lambda: product(preshuffle(random_fp8(2, 256, (1, 32)))), "multiple of 64"),
        (lambda: product(quantize(X, GROUPS), dtype=torch.float32), "fp16 or bf16"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
