"""The float64 answers of linear layers with their neighbours."""

import torch
from torch.nn.functional import gelu, silu

from tests.cases import assert_right, exact
from vllm_ckq.layouts.experts import preshuffle_pairs

FUNCTIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": lambda x: gelu(x, approximate="tanh")}
EPSILON = 1e-5


def assert_close(y, expected, roundings=1, fp8_unit=False):
    """`expected` is float64, and the way to y may round to its dtype several times."""
    assert_right(y, expected, torch.eye(y.shape[-1]).to(expected), None, fp8_unit, roundings)


def activated(x, weight, function="silu"):
    """The weight has its gates above its ups."""
    gate, up = (x.double() @ exact(weight).T).chunk(2, -1)
    return FUNCTIONS[function](gate) * up


def normed(x, residual, gain):
    total = x.double() + residual.double()
    return total * (total.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * gain.double(), total


def rotary_table(size, dtype, device="cpu", positions=50):
    angles = 7 * torch.rand(positions, size // 2, device=device)
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def rotated(x, gain, positions, table):
    """As complex numbers, with each head's first half as the real parts."""
    heads = x.double().unflatten(1, (-1, table.shape[1]))
    heads = heads if gain is None else normed(heads, 0 * heads, gain)[0]
    turns = torch.complex(*table[positions].double().chunk(2, 1))
    y = torch.complex(*heads.chunk(2, 2)) * turns[:, None]
    return torch.cat([y.real, y.imag], 2).flatten(1)


def operands(shuffled, activations=None, backend="auto"):
    """Return the arguments of `torch.ops.ckq.linear` after x."""
    sizes = [shuffled.n, shuffled.k, shuffled.group, shuffled.scale_rows]
    stored = shuffled.words, shuffled.scales, shuffled.zeros, sizes, shuffled.order
    form = (activations.block, activations.dtype, activations.scale) if activations else ()
    return *stored, None, backend, "auto", *form


def gated(x, weight, function, activations=None):
    rest = operands(preshuffle_pairs(weight), activations)
    return torch.ops.ckq.fused_linear(x, None, None, 0.0, None, function, *rest)[0]
