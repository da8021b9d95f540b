"""MoE blocks and grouped products in the layer API, through every backend that runs here."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

import vllm_ckq
from tests.cases import assert_right, exact, random_fp8, random_weight
from tests.moe_cases import Block, hopper_kernels, random_routes
from tests.runners import BF16, FP16, everywhere, on_gpu
from vllm_ckq import ActivationFormat, Glu, preshuffle, preshuffle_experts
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.grouped import Grouped
from vllm_ckq.backends.hazards import overwritten_operands
from vllm_ckq.backends.moe import MoeProblem, Routes
from vllm_ckq.ops import moe_plan, tuning
from vllm_ckq.ops.choice import shared_tiles
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.target import Target

INT4 = functools.partial(random_weight, group=64, zeros=True, scale=0.015)
CHANNEL = functools.partial(random_weight, group=None, scale_dtype=FP16, scale=0.015)
GROUPS = ActivationFormat((1, 128))


def block_on(run, make=INT4, count=6, hidden=200, inner=100, bias_dtype=None):
    return Block.random(
        functools.partial(make, device=run.device), count, hidden, inner, bias_dtype
    )


def inputs(run, m, hidden=200, count=6, top_k=2, dtype=None):
    return run.randn(m, hidden, dtype=dtype), *random_routes(m, count, top_k, run.device)


def check(run, block, x, ids, weights, **options):
    experts = block.preshuffled()
    torch.full_like(x, torch.nan)  # The allocator hands this block out again.
    y = vllm_ckq.moe(x, experts, ids, weights, backend=run.backend, **options)
    block.assert_right(y, x, ids, weights, **options)


@everywhere
@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (INT4, BF16, {}),
        (CHANNEL, FP16, {"glu": Glu("gelu"), "weight_on_input": True}),
        (random_fp8, FP16, {"glu": Glu("silu", 1.702, 1, 1.5)}),
        (functools.partial(random_fp8, block=(None, None)), BF16, {"glu": Glu("gelu_tanh")}),
    ],
)
def test_formats_and_functions(run, make, dtype, options):
    block = block_on(run, make, bias_dtype=dtype)
    for m in (0, 1, 4, 5, 70) + (150, 700) * (run.device == "cuda"):
        check(run, block, *inputs(run, m, dtype=dtype), **options)


@everywhere
def test_fp8_activations(run):
    block = block_on(run, random_fp8, hidden=256, inner=256)
    for m in (1, 70) + (100, 700) * (run.device == "cuda"):
        x, ids, weights = inputs(run, m, 256)
        x, experts = on_fp8_grid(x), block.preshuffled()
        y = vllm_ckq.moe(x, experts, ids, weights, activations=GROUPS, backend=run.backend)
        block.assert_right(y, x, ids, weights, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_each_hopper_kernel_is_right_and_repeats_under_load(fp8):
    if Target.of(torch.device("cuda")).sm != 90:
        pytest.skip("needs a Hopper GPU")
    make = functools.partial(random_fp8 if fp8 else random_weight, device="cuda")
    block, (problem, kernels) = Block.random(make, 128, 2048, 768), hopper_kernels(fp8)
    experts = block.preshuffled()
    for kernel in kernels:
        m, launch = 12 * kernel.tile.tokens if kernel.sorted else 3, kernel.load(problem)
        x = on_fp8_grid(torch.randn(m, 2048, device="cuda").to(BF16))
        ids, weights = random_routes(m, 128, 8, "cuda")
        ids = ids * ids // 128  # from no slot to many spans
        ys = torch.full((20, m, 2048), torch.nan, dtype=BF16, device="cuda")
        for y in ys:
            launch(x, Routes(ids, weights, None), experts, y)
        block.assert_right(ys[0], x, ids, weights, fp8=kernel.takes_fp8)
        assert (ys == ys[0]).all(), kernel


@pytest.mark.gpu
@pytest.mark.parametrize("make", [random_weight, random_fp8])
def test_wide_experts_with_many_spans_are_right(make):
    block = Block.random(functools.partial(make, device="cuda"), 3, 5120, 2560)
    x = on_fp8_grid(torch.randn(1300, 5120, device="cuda").to(BF16))
    (ids, weights), fp8 = random_routes(1300, 3, 2, "cuda"), make is random_fp8
    activations = ActivationFormat((1, 128)) if fp8 else None
    y = vllm_ckq.moe(x, block.preshuffled(), ids, weights, activations=activations)
    block.assert_right(y, x, ids, weights, fp8=fp8)


@pytest.mark.gpu
def test_the_last_experts_offsets_pass_2_to_the_31():
    block = Block.random(functools.partial(random_fp8, device="cuda"), 1, 4096, 1024)

    def last_of_512(weight):
        words = pad(weight.words.view(torch.uint8), (0, 0, 0, 0, 511 * len(weight.words), 0))
        scales = weight.scales.repeat(512, 1, 1)
        return replace(weight, words=words.view(weight.element), scales=scales, n=512 * weight.n)

    one = block.preshuffled()
    experts = replace(one, gate_up=last_of_512(one.gate_up), down=last_of_512(one.down), count=512)
    problem = MoeProblem.of(experts, BF16, "auto", 1, Glu(), False)
    x, (ids, weights) = torch.randn(3, 4096, device="cuda").to(BF16), random_routes(3, 1, 1, "cuda")
    for kernel in [
        *moe_plan.candidates(problem, "timed", 1),
        *moe_plan.candidates(problem, "timed", 16),
    ]:
        y = torch.full_like(x, torch.nan)
        kernel.load(problem)(x, Routes(ids + 511, weights, None), experts, y)
        block.assert_right(y, x, ids, weights)


@everywhere
@pytest.mark.parametrize("m", [3, 40])
def test_hard_routes(run, m):
    block, (x, ids, weights) = block_on(run), inputs(run, m)
    ids[0], ids[1], ids[2, 0] = 4, -1, 6
    check(run, block, x, ids, weights)
    check(run, block, x, torch.full_like(ids, 5), weights)
    check(run, block, x, ids.long() + 2**32 * (ids == 4), weights)
    for local in ([3, -1, 0, -1, 5], [-1] * 6):
        check(run, block, x, ids, weights, expert_map=ids.new_tensor(local))


@everywhere
@pytest.mark.parametrize("m", [4, 40])
def test_a_row_of_nan_stays_in_its_row_and_runs_repeat(run, m):
    experts, (x, ids, weights) = block_on(run).preshuffled(), inputs(run, m)
    clean = vllm_ckq.moe(x, experts, ids, weights, backend=run.backend)
    x[-1] = torch.nan
    for _ in range(20 if run.device == "cuda" else 1):
        y = vllm_ckq.moe(x, experts, ids, weights, backend=run.backend)
        assert torch.equal(y[:-1], clean[:-1])
        assert y[-1].isnan().all()


@everywhere
def test_a_long_strided_input_goes_in_parts(run, monkeypatch):
    monkeypatch.setattr("vllm_ckq.ops.moe._MOST_TOKENS", 8)
    x, ids, weights = inputs(run, 19, 204, top_k=3)
    check(run, block_on(run), x[:, 4:], ids[:, :2], weights[:, 1:])


@on_gpu
@pytest.mark.parametrize("m", [1, 64])
def test_a_graph_follows_new_routes(run, m):
    block, (x, ids, weights) = block_on(run), inputs(run, m)
    experts, graph = block.preshuffled(), torch.cuda.CUDAGraph()
    vllm_ckq.warm_up_moe(experts, BF16, 2, backend=run.backend)
    with torch.cuda.graph(graph):
        y = vllm_ckq.moe(x, experts, ids, weights, backend=run.backend)
    for _ in range(5):
        ids.copy_(random_routes(m, 6, 2, "cuda")[0])
        graph.replay()
        block.assert_right(y, x, ids, weights)


@everywhere
def test_torch_compile_passes_everything_on(run):
    experts, (x, ids, weights) = (
        block_on(run, random_fp8, bias_dtype=run.dtype).preshuffled(),
        inputs(run, 9),
    )
    options = {"glu": Glu("silu", 2, 1, 3), "weight_on_input": True, "backend": run.backend}
    options["activations"] = GROUPS
    block = functools.partial(vllm_ckq.moe, expert_map=ids.new_tensor([5, 4, 3]), **options)
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, experts, ids, weights), block(x, experts, ids, weights))


@pytest.mark.parametrize("make", [functools.partial(INT4, group=128), random_fp8])
def test_one_copy_is_hardly_larger_than_the_checkpoint(make):
    block = Block.random(make, 4, 512, 384)
    stored = sum(preshuffle(weight).nbytes for weight in block.gates + block.ups + block.downs)
    assert block.preshuffled().nbytes <= 1.03 * stored


@everywhere
@pytest.mark.parametrize("most", [5, 90])
def test_a_group_of_mixed_shapes_and_formats(run, most):
    shapes = [(most, 72, 64), (0, 64, 128), (3, 21, 192), (most, 136, 333), (2, 64, 256)]
    makers = [INT4] * 4 + [random_fp8]
    plain = [make(n, k, device=run.device) for make, (_, n, k) in zip(makers, shapes, strict=True)]
    xs = [run.randn(m, k) for m, _, k in shapes]
    biases = [None if m == 3 else run.randn(n) for m, n, _ in shapes]
    ys = vllm_ckq.grouped_gemm(xs, list(map(preshuffle, plain)), biases, backend=run.backend)
    for y, x, weight, bias in zip(ys, xs, plain, biases, strict=True):
        assert_right(y, x, exact(weight), bias)
    assert vllm_ckq.grouped_gemm([], []) == []


@on_gpu
def test_graphs_of_groups_keep_their_own_lists(run):
    plain = [INT4(n, k, device="cuda") for n, k in [(72, 64), (136, 333), (64, 256)]]
    weights, recorded = list(map(preshuffle, plain)), []
    for m in (3, 40):
        xs, graph = [run.randn(m, weight.k) for weight in weights], torch.cuda.CUDAGraph()
        multiply = functools.partial(vllm_ckq.grouped_gemm, xs, weights, backend=run.backend)
        multiply()
        with torch.cuda.graph(graph):
            multiply()
            recorded.append((graph, xs, multiply()))
    for graph, xs, ys in recorded * 2:
        vllm_ckq.grouped_gemm([x.normal_() for x in xs], weights, backend=run.backend)
        graph.replay()
        for y, x, weight in zip(ys, xs, plain, strict=True):
            assert_right(y, x, exact(weight))


@pytest.mark.parametrize(("arch", "backend"), [("sm80", "auto"), ("sm90", "triton")])
def test_kernels_build_for_nvidia_and_overwrite_no_operand(arch, backend):
    up = Problem(Target(arch, 132), BF16, BF16, False, 128, 1536, 2048)
    problem = MoeProblem(up, up, 128, 8, Glu(), False)
    options = {m: moe_plan.candidates(problem, backend, m) for m in (1, 16, 2048)}
    built = [binary for kernel in tuning.distinct(options) for binary in kernel.compile(problem)]
    built += [Grouped(tile).compile(up) for tile in shared_tiles(up, "auto", 16)]
    for binary in (getattr(kernel, "kernel", kernel) for kernel in built):
        assert overwritten_operands(binary) == []


W, X = INT4(64, 64), torch.ones(2, 64).half()
IDS, WEIGHTS = torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1)


@everywhere
def test_autocast_changes_nothing(run):
    block, (x, ids, weights) = block_on(run), inputs(run, 5, dtype=FP16)
    experts = block.preshuffled()
    with torch.autocast(run.device, BF16):
        y = vllm_ckq.moe(x, experts, ids, weights, backend=run.backend)
    block.assert_right(y, x, ids, weights)


def call(x=X, ids=IDS, weights=WEIGHTS, biases=None, **options):
    return vllm_ckq.moe(x, preshuffle_experts([W], [W], [W], biases), ids, weights, **options)


def test_an_activation_block_may_be_a_list():
    as_list, as_tuple = (call(activations=ActivationFormat(b)) for b in ([1, 64], (1, 64)))
    assert torch.equal(as_list, as_tuple)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: preshuffle_experts([W], [W], []), "as many gates"),
        (lambda: preshuffle_experts([W], [INT4(32, 64)], [W]), r"must be \[64, 64\]"),
        (lambda: preshuffle_experts([W], [CHANNEL(64, 64)], [W]), "must share"),
        (lambda: call(biases=(X[:1],) * 4), "three tensors"),
        (lambda: call(biases=(X[:1], X[:1], None)), "three tensors"),
        (lambda: call(biases=(X, X, X)), r"bias must be \[1, 64\]"),
        (lambda: call(biases=(torch.ones(1, 64),) * 3), "biases must be torch.float16"),
        (lambda: call(x=X[:, :8]), r"shape \[M, 64\]"),
        (lambda: call(x=X.float()), "fp16 or bf16"),
        (lambda: call(ids=IDS[:1]), "top k"),
        (lambda: call(ids=WEIGHTS), "ids must be"),
        (lambda: call(weights=WEIGHTS.half()), "weights must be torch.float32"),
        (lambda: call(expert_map=IDS), "non-empty vector"),
        (lambda: call(backend="dense"), "no dense kernel"),
        (lambda: call(activations=ActivationFormat(scale=WEIGHTS[0])), "no static scale"),
        (lambda: Glu("relu"), "must be one of"),
        (lambda: Glu(limit=0), "limit positive"),
        (lambda: vllm_ckq.grouped_gemm([X], []), "1 xs, 0 weights"),
        (lambda: vllm_ckq.grouped_gemm([X[0]], [preshuffle(W)]), "must be a matrix"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
