"""The layer API on hard inputs, through every backend that this machine can run."""

import pytest
import torch

import vllm_ckq
from tests.cases import assert_right, exact, random_weight
from tests.runners import BF16, FP16, INTERPRETING, assert_pass_interpreted, everywhere, on_gpu
from vllm_ckq import QuantizedWeight, preshuffle
from vllm_ckq.target import Target

TOKENS = (1, 7, 16, 70)


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_the_triton_kernel_passes_the_layer_tests_in_its_interpreter():
    files = [__file__, "tests/test_fp8.py::test_every_finite_code_is_read_exactly"]
    files += ["tests/test_mx.py", "tests/test_mx_matmul.py"]
    files += ["tests/test_moe.py::test_hard_routes"]
    files += ["tests/test_moe.py::test_a_group_of_mixed_shapes_and_formats"]
    assert_pass_interpreted("-k", "interpreted", *files)


@everywhere
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_formats(run, dtype, zeros, group):
    bias, weight = (
        run.randn(200, dtype=dtype),
        run.weight(200, 512, group, zeros, scale_dtype=dtype),
    )
    for m in TOKENS:
        run.check(run.randn(m, 512, dtype=dtype), weight, bias)


@everywhere
@pytest.mark.parametrize(
    ("n", "k", "group"),
    [
        (128, 192, 64),
        (64, 2080, 32),
        (32, 4096, 128),
        (2736, 128, 128),
        (72, 1368, None),
        (101, 77, None),
        (99, 256, 128),
        (64, 200, 128),
        (64, 384, 96),
        (64, 768, 192),
        (64, 768, 256),
        (64, 80, 16),
    ],
)
def test_sizes_off_the_tile(run, n, k, group):
    weight = run.weight(n, k, group, True)
    for m in TOKENS:
        run.check(run.randn(m, k), weight, run.randn(n))


@everywhere
@pytest.mark.parametrize("shape", [(0,), (3, 0), (), (2, 3)])
def test_any_leading_dimensions(run, shape):
    run.check(run.randn(*shape, 128), run.weight(64, 128))


@everywhere
@pytest.mark.parametrize("m", [1, 5, 40])
def test_strided_input_is_as_if_contiguous(run, m):
    weight = preshuffle(run.weight(64, 512))
    wide = run.randn(m, 576)
    views = [
        wide[:, :512],
        wide[:, 3:515],
        run.randn(m, 515)[:, :512],
        run.randn(m, 1024)[:, ::2],
        run.randn(512, m).T,
        run.randn(1, 512).expand(m, 512),
        run.randn(m, 2, 576)[..., :512].transpose(0, 1),
    ]
    bias = run.randn(129)
    for x in views:
        for strided_bias in (bias[1:65], bias[:128:2]):
            plain = run.linear(x.contiguous(), weight, strided_bias.clone())
            assert torch.equal(run.linear(x, weight, strided_bias), plain)


@everywhere
@pytest.mark.parametrize("m", [2, 40])
def test_columns_beside_the_input_are_not_read(run, m):
    wide = run.randn(m, 256)
    wide[:, 200:] = torch.nan
    run.check(wide[:, :200], run.weight(64, 200))


@everywhere
@pytest.mark.parametrize("m", [2, 128])
@pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [(BF16, FP16), (BF16, torch.float32), (FP16, BF16), (FP16, torch.float32)],
)
def test_scales_are_used_as_stored(run, m, dtype, scale_dtype):
    """One-hot rows read out single weights. Each must be its exact value, rounded once."""
    x = run.randn(m, 128, dtype=dtype).copy_(torch.eye(m, 128))
    weight = run.weight(64, 128, 32, True, scale_dtype=scale_dtype)
    y, rounded = run.linear(x, preshuffle(weight)), exact(weight).T[:m].to(dtype)
    # Hopper's kernel keeps 16 bits of an fp32 scale for bf16, which can tip a near tie.
    assert (y != rounded).float().mean() <= (0.01 if scale_dtype == torch.float32 else 0)


@everywhere
@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 1e5), (FP16, 200)])
def test_large_activations_and_a_zero_row(run, m, dtype, size):
    x = run.randn(m, 4096, dtype=dtype).sign() * size
    x[0], x[1] = size, 0
    run.check(x, run.weight(64, 4096, scale_dtype=dtype, scale=1e-3))


@everywhere
@pytest.mark.parametrize("m", [4, 16, 72])
def test_a_padding_row_of_nan_stays_in_its_row(run, m):
    weight, x = preshuffle(run.weight(128, 1024)), run.randn(m, 1024)
    clean = run.linear(x, weight)
    x[-1] = torch.nan
    padded = run.linear(x, weight)
    assert torch.equal(padded[:-1], clean[:-1])
    assert padded[-1].isnan().all()


@on_gpu
def test_input_offsets_past_2_to_the_31(run):
    weight = run.weight(64, 256)
    rows = torch.empty(2049, 2**20, device="cuda", dtype=run.dtype)[:, :256]
    rows.copy_(run.randn(2049, 256))
    run.check(rows, weight)
    run.check(rows[::2048], weight)


@on_gpu
def test_output_offsets_past_2_to_the_31(run):
    weight, x = run.weight(2**17, 64), run.randn(2**14 + 40, 64)
    assert_right(run.linear(x, preshuffle(weight))[-64:], x[-64:], exact(weight))


@on_gpu
@pytest.mark.parametrize("m", [1, 16, 64, 200, 3968])
@pytest.mark.parametrize(("n", "k"), [(512, 8192), (4096, 12288)])
def test_fifty_runs_give_the_same_bits(run, m, n, k):
    weight, x = preshuffle(run.weight(n, k)), run.randn(m, k)
    first = run.linear(x, weight)
    assert all(torch.equal(run.linear(x, weight), first) for _ in range(50))


@on_gpu
@pytest.mark.parametrize("m", [1, 16, 64, 300, 2500])
def test_a_chain_in_a_graph_waits_for_each_input(run, m):
    """Kernels start before the one ahead has ended, and torch reuses each freed input at once."""
    weights = [preshuffle(run.weight(2048, 2048, scale=0.005)) for _ in range(12)]
    run.check_chain_in_a_graph(run.randn(m, 2048), weights)


@everywhere
def test_torch_compile_keeps_one_graph_for_all_sizes(run):
    weight, bias = run.weight(64, 128, 64, True), run.randn(64)
    shuffled, graphs = preshuffle(weight), []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: vllm_ckq.linear(x, shuffled, bias, backend=run.backend),
        backend=keep,
        fullgraph=True,
    )
    for m in (2, 9, 100):
        x = run.randn(m, 128)
        torch._dynamo.mark_dynamic(x, 0)
        assert_right(compiled(x), x, exact(weight), bias)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 128)}, "fp16 or bf16"),
        ({"x": torch.ones(2, 64).half()}, r"shape \[..., 128\]"),
        ({"x": torch.ones(2, 128, device="meta").half()}, "x is on meta"),
        ({"bias": torch.ones(64)}, "bias must be torch.float16"),
        ({"bias": torch.ones(63).half()}, r"bias must be torch.float16 \[64\]"),
        ({"weight": random_weight(64, 128)}, "must come from preshuffle"),
        ({"backend": "fast"}, "backend must be one of"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    call = {"x": torch.ones(2, 128).half(), "weight": preshuffle(random_weight(64, 128))}
    with pytest.raises(ValueError, match=message):
        vllm_ckq.linear(**call | change)


def test_warm_up_refuses_a_weight_that_is_not_preshuffled():
    with pytest.raises(ValueError, match="must come from preshuffle"):
        vllm_ckq.warm_up(random_weight(16, 64), torch.bfloat16)


@everywhere
def test_autocast_changes_no_bit(run):
    x, weight = run.randn(3, 128, dtype=FP16), preshuffle(run.weight(64, 128))
    with torch.autocast(run.device, BF16):
        y = run.linear(x, weight)
    assert torch.equal(y, run.linear(x, weight))


def test_a_product_worked_by_hand():
    values = torch.tensor([[9, 6, 15], [0, 3, 4]], dtype=torch.uint8)
    zeros = torch.tensor([[8], [3]], dtype=torch.uint8)
    weight = preshuffle(QuantizedWeight(values, torch.tensor([[0.5], [-2.0]]), (1, 3), zeros))
    y = vllm_ckq.linear(
        torch.tensor([1.0, 2.0, 3.0]).half(), weight, torch.tensor([1.0, 0.5]).half()
    )
    assert y.tolist() == [10.0, 0.5]
    assert vllm_ckq.warm_up(weight, FP16) == "reference for any number of tokens"
    assert Target.of(weight.device) == Target("cpu")
