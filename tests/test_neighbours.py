"""The rotary embedding and the MoE router, on Hopper and in Triton's interpreter."""

import pytest
import torch

from tests.cases import assert_right
from tests.fused_cases import EPSILON, assert_close, rotary_table, rotated
from tests.runners import BF16, FP16, INTERPRETING, assert_pass_interpreted
from vllm_ckq.ops import fused, router  # noqa: F401  The first defines operators.

DEVICE = "cpu" if INTERPRETING else "cuda"
DTYPES = [FP16] if INTERPRETING else [FP16, BF16]
each_dtype = pytest.mark.parametrize(
    "dtype",
    [pytest.param(dtype, marks=[] if INTERPRETING else pytest.mark.gpu) for dtype in DTYPES],
)


def randn(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_all_pass_interpreted():
    assert_pass_interpreted(__file__)


@each_dtype
@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize(("heads", "size"), [((32, 8), 128), ((9, 3), 64), ((5, 1), 80)])
def test_the_rotation_is_right(dtype, norms, heads, size):
    table, widths = rotary_table(size, dtype, DEVICE), [count * size for count in (*heads, 1)]
    gains = [randn(dtype, size) if norms else None for _ in heads]
    for m in 1, 5:
        both = randn(dtype, m, sum(widths)).split(widths, 1)[:2]
        positions = torch.randint(len(table), (m + 2,), device=DEVICE)
        found = torch.ops.ckq.rotate(*both, *gains, EPSILON, positions, table)
        for y, x, gain in zip(found, both, gains, strict=True):
            assert_close(y, rotated(x, gain, positions[:m], table))


@each_dtype
def test_a_position_beyond_the_table_shows(dtype):
    table, x = rotary_table(64, dtype, DEVICE), randn(dtype, 3, 64)
    positions = torch.tensor([-1, len(table), len(table) - 1], device=DEVICE)
    y, _ = torch.ops.ckq.rotate(x, x, None, None, 0.0, positions, table)
    assert y.isnan().sum(1).tolist() == [64, 64, 0]
    with pytest.raises(ValueError, match="3 tokens have only 2 positions"):
        torch.ops.ckq.rotate(x, x, None, None, 0.0, positions[:2], table)


@each_dtype
@pytest.mark.parametrize(("count", "k", "has_bias"), [(12, 2880, True), (16, 2048, False)])
def test_the_logits_are_right(dtype, count, k, has_bias):
    weight, bias = randn(dtype, count, k), 50 * randn(dtype, count) if has_bias else None
    for m in 0, 1, 3, 100:
        x = randn(dtype, m, k + 8)[:, 8:]
        assert router.has_logits_kernel(x, weight)
        assert_right(torch.ops.ckq.router_logits(x, weight, bias), x, weight.double(), bias)
    assert not router.has_logits_kernel(x.float(), weight.float())


@each_dtype
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("count", "k", "renormalize"), [(128, 8, True), (60, 4, False), (2, 2, True), (512, 10, True)]
)
def test_the_top_k_is_a_stable_sort(dtype, wide, count, k, renormalize):
    """Logits are coarse, so that many tie. One row is negative, and one has zeros of both signs."""
    scores = (2 * randn(torch.float32 if wide else dtype, 6, count)).round()
    scores[0], scores[1], scores[2, 0] = -9 - scores[0].abs(), 0 * scores[1], -torch.inf
    ids = (scores.double() + 0.0).argsort(dim=1, descending=True, stable=True)[:, :k].int()
    weights = scores.float().softmax(1).gather(1, ids.long())
    weights /= weights.sum(1, keepdim=True) if renormalize else 1
    torch.testing.assert_close(router.top_k(scores, k, renormalize, None), (weights, ids))
    padding = torch.arange(6, device=DEVICE) > 3
    weights[padding], ids[padding] = 0, -1
    torch.testing.assert_close(router.top_k(scores, k, renormalize, padding), (weights, ids))


@each_dtype
def test_nan_logits_still_give_distinct_experts(dtype):
    scores = torch.full((2, 6), -1, device=DEVICE, dtype=torch.int16).view(dtype).clone()
    scores[1] = torch.nan
    weights, ids = router.top_k(scores, 6, True, None)
    assert weights.isnan().all()
    assert ids.sort(1).values.tolist() == [list(range(6))] * 2
