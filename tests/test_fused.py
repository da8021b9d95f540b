"""Linear layers with the norm before them and the activation after them."""

import functools

import pytest
import torch

import vllm_ckq.ops.fused  # noqa: F401  It defines the operators.
from tests.cases import exact, random_fp8, random_mx, random_weight
from tests.fused_cases import EPSILON, FUNCTIONS, activated, assert_close, gated, normed, operands
from tests.runners import BF16, FP16
from vllm_ckq import ActivationFormat, preshuffle, unshuffle
from vllm_ckq.backends import reference
from vllm_ckq.backends.base import Fp8Tokens
from vllm_ckq.backends.triton.norm import load_norm
from vllm_ckq.layouts import WHOLE_ROW
from vllm_ckq.layouts.experts import can_pair, preshuffle_pairs
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.target import Target

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WEIGHTS = {
    "int4": (functools.partial(random_weight, zeros=True), None),
    "w4a8": (random_weight, ActivationFormat()),
    "mxfp4": (random_mx, None),
    "mxfp8": (functools.partial(random_mx, element=E4M3), None),
    "fp8-blocks": (functools.partial(random_fp8, scale=5e-4), ActivationFormat((1, 128))),
    "fp8-rows": (functools.partial(random_fp8, block=(1, None)), ActivationFormat()),
    "fp8-tensor": (functools.partial(random_fp8, block=(None, None)), None),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def need_hopper(device="cuda"):
    if device == "cuda" and Target.of(torch.device(device)).sm != 90:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("name", WEIGHTS)
def test_pairs_hold_the_same_weights(name):
    weight = WEIGHTS[name][0](256 if name == "fp8-blocks" else 208, 384)
    gates, ups = exact(weight).chunk(2)
    assert can_pair(weight)
    paired = exact(unshuffle(preshuffle_pairs(weight)))
    assert torch.equal(paired, torch.stack([gates, ups], 1).flatten(0, 1))


def test_a_block_with_both_gates_and_ups_is_not_paired():
    assert not can_pair(random_fp8(384, 128))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("turn", "name"), list(enumerate(WEIGHTS)))
def test_the_activation_is_right_at_any_size(turn, name, device):
    need_hopper(device)
    (make, activations), function = WEIGHTS[name], list(FUNCTIONS)[turn % 3]
    weight = make(2304 if name == "fp8-blocks" else 2320, 1024, device=device)
    for m in (0, 1, 7, 16, 45, 150, 700, 2500) if device == "cuda" else (0, 5):
        x = on_fp8_grid(torch.randn(max(m, 1), 1024, device=device).to(BF16))[:m]
        y = gated(x, weight, function, activations)
        assert_close(y, activated(x, weight, function), 2)


def test_no_kernel_ignores_the_activation():
    rest = operands(preshuffle_pairs(random_weight(32, 64)), backend="dense")
    with pytest.raises(ValueError, match="no dense kernel that activates"):
        torch.ops.ckq.fused_linear(
            torch.randn(1, 64).to(BF16), None, None, 0.0, None, "silu", *rest
        )


def norm_inputs(m, k, dtype):
    """The rows have gaps, the first is zero, and the second holds huge values."""
    x, residual = torch.randn(2, m, k + 8, device="cuda").to(dtype)[..., :k]
    x[0], residual[0], residual[1:2, ::97] = 0, 0, 3e4
    return x, residual, torch.randn(k, device="cuda").to(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "dtype"), [(8, BF16), (2880, FP16), (4096, BF16), (16384, FP16)])
def test_the_norm_is_right(k, dtype):
    need_hopper()
    inputs = norm_inputs(70, k, dtype)
    for y, expected in zip(torch.ops.ckq.add_norm(*inputs, EPSILON), normed(*inputs), strict=True):
        assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "form"),
    [
        (4096, Fp8Tokens(E4M3, 128, "dynamic")),
        (2880, Fp8Tokens(E4M3, 128, "dynamic")),
        (5120, Fp8Tokens(E4M3, WHOLE_ROW, "dynamic")),
        (200, Fp8Tokens(E5M2, WHOLE_ROW, "static")),
    ],
)
def test_the_norm_quantizes_as_the_reference_does(k, form):
    need_hopper()
    inputs = norm_inputs(70, k, BF16)
    scale = torch.full((1,), 0.01, device="cuda") if form.source == "static" else None
    tokens, _ = load_norm(Target.of(inputs[0].device), BF16, k, EPSILON, form)(*inputs, scale)
    expected = unshuffle(reference.quantize(form, k, normed(*inputs)[0].float(), scale))
    found = unshuffle(tokens)
    torch.testing.assert_close(found.scales, expected.scales, rtol=1e-5, atol=0)
    # fp32 and float64 may fall on different sides of a tie.
    assert (found.values.float() != expected.values.float()).float().mean() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", "w4a8", "fp8-blocks"])
@pytest.mark.parametrize("gathers", [False, True])
def test_a_layer_takes_its_norm_at_any_size(name, gathers):
    """The norm has one magnitude, so that any quantization keeps it."""
    need_hopper()
    make, activations = WEIGHTS[name]
    weight, gain = make(2304, 1024, device="cuda"), torch.randn(1024, device="cuda").sign().to(BF16)
    rest = operands(preshuffle(weight), activations)
    order = torch.randperm(1024, device="cuda").int() if gathers else None
    for m in 1, 16, 150, 2500:
        x = torch.randn(2, m, 1024, device="cuda").sign().to(BF16)
        y, total = torch.ops.ckq.fused_linear(x, 2 * x, gain, EPSILON, order, None, *rest)
        assert torch.equal(total, 3 * x)
        expected = normed(x, 2 * x, gain)[0]
        assert_close(y, (expected[..., order] if gathers else expected) @ exact(weight).T)
