"""Launches a kernel of each NVIDIA family, off its tile's edges. See tests/test_sanitizer.py."""

import sys
from dataclasses import replace

import torch

import vllm_ckq
import vllm_ckq.ops.fused
from tests.cases import E2M1, random_fp8, random_mx, random_weight
from tests.moe_cases import Block, hopper_kernels, random_routes
from vllm_ckq import Glu, preshuffle
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.grouped import Grouped, Product
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.expanding import Expanding
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma, Wgmma
from vllm_ckq.backends.moe import MoeProblem, Routes
from vllm_ckq.backends.triton.dense import Dense
from vllm_ckq.backends.triton.gemm import TritonGemm
from vllm_ckq.backends.triton.norm import load_norm
from vllm_ckq.layouts import WHOLE_ROW
from vllm_ckq.ops import moe_plan, router
from vllm_ckq.ops.bind import bind
from vllm_ckq.ops.choice import mx_tiles
from vllm_ckq.ops.gather import gatherer
from vllm_ckq.target import Target

BF16, E4M3, N, K = torch.bfloat16, torch.float8_e4m3fn, 264, 1000
DECODE, TRITON = Decode(8, 2, 8, 1, 2, 4), TritonGemm(64, 64, 4, 3)


def int4(n, k):
    return random_weight(n, k, 128, True, device="cuda")


def fp8(n, k):
    return random_fp8(n, k, device="cuda")


def mxfp4(n, k):
    return random_mx(n, k, E2M1, "cuda")


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=BF16)


def finite(y):
    assert y.isfinite().all()


def linear(*cases, x_group=128, glu=None):
    for kernel, make in cases:
        n = 2 * N if glu else N
        weight, form = preshuffle(make(n, K)), Fp8Tokens(E4M3, x_group, "dynamic")
        m = kernel.tokens - 1 if isinstance(kernel, Decode) else getattr(kernel, "tokens", 0) + 5
        y = randn(m, N).fill_(torch.nan)
        problem = Problem.of(weight, BF16, "auto", form if kernel.takes_fp8 else None)
        bind(kernel, replace(problem, glu=glu))(randn(m, K), None, weight, randn(n), y)
        finite(y)


def decode():
    linear((DECODE, int4), (DECODE, mxfp4), (Decode(2, 1, 16, 1, 2, 2), fp8))


def wgmma():
    kernels = Wgmma(16, 1, 1, 4, 3), Wgmma(128, 2, 1, 2, 1), Wgmma(256, 2, 1, 1, 1, sharers=2)
    linear(*((kernel, int4) for kernel in (*kernels, replace(kernels[0], splits=2))))


def wgmma_fp8():
    token_rows = Fp8Wgmma(128, 2, 2, 2, 1, sharers=2, panels=4)
    linear((Fp8Wgmma(64, 2, 1, 4, 1), fp8), (token_rows, fp8))
    kernel = Expanding(128, 2, 1, 2, 1, sharers=2)
    linear((kernel, int4), (kernel, mxfp4), x_group=WHOLE_ROW)


def triton():
    linear((TRITON, int4), (replace(TRITON, takes_fp8=True), fp8), (Dense(), int4))
    columns = torch.randperm(K, device="cuda").int()
    finite(gatherer(K, columns)(randn(3, K), columns))


def fused():
    split = Wgmma(16, 1, 1, 4, 3, splits=2)
    linear(*((kernel, int4) for kernel in (DECODE, split, Wgmma(128, 2, 1, 2, 1))), glu=Glu())
    for form in None, Fp8Tokens(E4M3, 128, "dynamic"):
        norm = load_norm(Target.of(torch.device("cuda")), BF16, K, 1e-5, form)
        finite(norm(randn(3, K), randn(3, K), randn(K), None)[1])
    norm = load_norm(Target.of(torch.device("cuda")), BF16, K, 1e-5, None, gathers=True)
    finite(norm(randn(3, K), randn(3, K), randn(K), torch.randperm(K, device="cuda").int())[0])
    positions, gain = torch.arange(3, device="cuda"), randn(80)
    heads = randn(3, 400), randn(3, 80), gain, gain, 1e-5
    finite(torch.ops.ckq.rotate(*heads, positions, randn(3, 80))[0])
    finite(router.top_k(router.logits(randn(3, K), randn(60, K), randn(60)), 4, True, None)[0])


def grouped():
    weights = [preshuffle(int4(n, k)) for n, k in [(N, K), (72, 200)]]
    problem = replace(Problem.of(weights[0], BF16), n=0, k=8)
    for tile in DECODE, TRITON:
        products = [Product(randn(9, w.k), w, None, randn(9, w.n) * torch.nan) for w in weights]
        Grouped(tile).load_group(problem)(products)
        finite(torch.cat([product.y for product in products], 1))


def experts():
    for make in int4, fp8:
        block = Block.random(make, 4, 520, 256, BF16).preshuffled()
        forms = [Fp8Tokens(E4M3, 128, "dynamic") if make is fp8 else None] * 2
        problem = MoeProblem.of(block, BF16, "auto", 2, Glu(), False, forms)
        kernels = [k for k in hopper_kernels(make is fp8)[1] if k.takes_fp8 or make is int4]
        kernels += [moe_plan.candidates(problem, "triton", m)[0] for m in (1, 16) if make is int4]
        for kernel in kernels:
            m = 2 * kernel.tile.tokens + 5 if kernel.sorted else 3
            (ids, weights), y = random_routes(m, 5, 2, "cuda"), randn(m, 520).fill_(torch.nan)
            kernel.load(problem)(randn(m, 520), Routes(ids, weights, None), block, y)
            finite(y)


def mx_matmul():
    b, form = mxfp4(N, 992), Fp8Tokens(E4M3, 32, "given")
    problem = replace(Problem.of(preshuffle(b), BF16, "auto", form), n=0, k=0)
    for tile in (tile for m in (16, 64, 4096) for tile in mx_tiles(problem, "auto", m)):
        a, c = vllm_ckq.quantize_mx(randn(21, 992), E4M3), randn(21, N).fill_(torch.nan)
        tile.load(problem)(a, b, None, c, 2)
        finite(c)


def overrun():
    """y is narrower than the weight."""
    weight = preshuffle(int4(N, K))
    DECODE.load(Problem.of(weight, BF16))(randn(2, K), weight, None, randn(2, N - 8))
    torch.cuda.synchronize()


FAMILIES = "decode", "wgmma", "wgmma_fp8", "triton", "fused", "grouped", "experts", "mx_matmul"

if __name__ == "__main__":
    globals()[sys.argv[1]]()
