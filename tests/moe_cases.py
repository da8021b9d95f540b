"""Random experts and routes, and their float64 answer with none of the product's code."""

import math
from dataclasses import dataclass, replace

import torch

from tests import cases
from tests.cases import exact
from vllm_ckq import Glu, preshuffle_experts
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.experts import Experts
from vllm_ckq.backends.hip.gathering import Gathering
from vllm_ckq.backends.moe import MoeProblem
from vllm_ckq.ops import hopper_experts
from vllm_ckq.target import Target

TOLERANCE = {dtype: 2 * one for dtype, one in cases.TOLERANCE.items()}  # for two products
FP8_TOLERANCE = 4e-2  # Rounding the values between them to e4m3 costs 2.7e-2 on average.


def activate(glu, gate, up):
    gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit) + glu.beta
    share = {
        "silu": 1 / (1 + (-glu.alpha * gate).exp()),
        "gelu": (1 + (gate / math.sqrt(2)).erf()) / 2,
        "gelu_tanh": (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2,
    }[glu.function]
    return gate * share * up


@dataclass
class Block:
    gates: list
    ups: list
    downs: list
    biases: tuple | None

    @staticmethod
    def random(make, count, hidden, inner, bias_dtype=None):
        """`make(n, k)` returns a weight."""
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        weights = [[make(*shape) for _ in range(count)] for shape in shapes]
        device = weights[0][0].values.device
        biases = [0.3 * torch.randn(count, n, device=device) for n, _ in shapes]
        return Block(*weights, bias_dtype and tuple(bias.to(bias_dtype) for bias in biases))

    def preshuffled(self):
        return preshuffle_experts(self.gates, self.ups, self.downs, self.biases)

    def answer(self, x, ids, weights, glu=None, weight_on_input=False, expert_map=None):
        total = torch.zeros_like(x, dtype=torch.float64)
        known = range(len(self.gates)) if expert_map is None else expert_map.tolist()
        for name, e in enumerate(known):
            tokens, slots = torch.nonzero(ids == name, as_tuple=True)
            if e < 0 or not len(tokens):
                continue
            share = weights[tokens, slots, None].double()
            rows = x[tokens].double() * (share if weight_on_input else 1)
            biases = [bias[e].double() for bias in self.biases] if self.biases else (0, 0, 0)
            gate, up = (
                rows @ exact(w[e]).T + b
                for w, b in zip((self.gates, self.ups), biases, strict=False)
            )
            out = activate(glu or Glu(), gate, up) @ exact(self.downs[e]).T + biases[2]
            total.index_add_(0, tokens, out * (1 if weight_on_input else share))
        return total

    def assert_right(self, y, x, ids, weights, fp8=False, **options):
        """Each row must be close. A row with no expert must be zero, and a NaN fails."""
        expected = self.answer(x, ids, weights, **options)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        error, size = (y.double() - expected).norm(dim=1), expected.norm(dim=1)
        right = error <= (FP8_TOLERANCE if fp8 else TOLERANCE[x.dtype]) * size
        assert right.all(), f"wrong rows' errors: {(error / size)[~right]}"


def random_routes(m, count, top_k, device="cpu"):
    ids = torch.rand(m, count, device=device).argsort(1)[:, :top_k].int()
    return ids, 0.1 + torch.rand(m, top_k, device=device)


def hopper_kernels(fp8):
    """Return Qwen3-30B-A3B's block, and each C++ kernel that may serve it."""
    up = Problem(Target("sm90", 132), torch.bfloat16, torch.bfloat16, False, 128, 1536, 2048)
    if fp8:
        form = Fp8Tokens(torch.float8_e4m3fn, 128, "dynamic")
        up = replace(up, element=form.element, scale_dtype=torch.float32, fp8_tokens=form)
    down = replace(up, n=2048, k=768, scale_rows=64 if fp8 else 1)
    problem = MoeProblem(replace(up, alternating=fp8), down, 128, 8, Glu(), False)
    sets = {
        tiles for m in (2, 64, 256, 512, 1024, 4096) for tiles in hopper_experts.options(problem, m)
    }
    tiles = sorted({tile for tiles in sets for tile in tiles}, key=repr)
    kernels = [Experts(tile, isinstance(tile, Gathering)) for tile in tiles]
    many_scales = [hopper_experts.choose(replace(problem, up=up), 4096)] if fp8 else []
    return problem, kernels + many_scales
