"""MX weights that span the whole range of scales."""

import torch

from tests.cases import E2M1, E2M1_VALUES, TOLERANCE, TOP_EXPONENTS, assert_right, exact
from vllm_ckq import QuantizedWeight

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ELEMENTS = (E2M1, E4M3, E5M2)
NAMES = {E2M1: "e2m1", E4M3: "e4m3", E5M2: "e5m2", torch.bfloat16: "bf16", torch.float16: "fp16"}


def name_of(value):
    return NAMES.get(value, str(value))


def with_every_code(element, scales):
    """Every finite code takes its turn, and a group of fp4 codes has them all."""
    n, k = len(scales), 32 * scales.shape[1]
    turns = torch.arange(n)[:, None] * 37 + torch.arange(k)
    if element == E2M1:
        values = (turns[:, 0::2] % 16 + turns[:, 1::2] % 16 * 16).to(torch.uint8)
    else:
        codes = torch.arange(256, dtype=torch.uint8)
        finite = codes[codes.view(element).float().isfinite()]
        values = finite[turns * 9 % len(finite)].view(element)
    return QuantizedWeight.mx(values.to(scales.device), scales.to(torch.uint8))


def every_scale(element, dtype, device="cpu"):
    """Return a [64, 128] weight with all 255 scales, far apart in each row.

    With bf16, a weight beyond fp32's range is outside the contract, so it becomes zero.
    """
    scales = (torch.arange(256, device=device) * 67 % 255).view(64, 4)
    weight = with_every_code(element, scales)
    if dtype == torch.bfloat16:
        fits, values = exact(weight).abs() < 2.0**128, weight.values.view(torch.uint8)
        if element == E2M1:
            values &= (15 * fits[:, 0::2] + 240 * fits[:, 1::2]).to(torch.uint8)
        else:
            values *= fits
    return weight


def assert_every_scale_is_right(multiply, element, dtype, device="cpu", tokens=128):
    """A diagonal x reads the weights back, exactly wherever y holds them as normal numbers.

    In fp16, its values bring weights into y's range that are far outside it themselves.
    """
    weight, limits = every_scale(element, dtype, device), torch.finfo(dtype)
    dense, columns = exact(weight), torch.arange(tokens, device=device) * 33 % 128
    sizes = (1, 2.0**15, 2.0**-14) if dtype == torch.float16 else (1,)
    x = torch.cat([size * torch.eye(128, device=device)[columns] for size in sizes]).to(dtype)
    y, expected = multiply(x, weight).double(), x.double() @ dense.T
    normal = (expected.abs() >= limits.tiny) & (expected.abs() <= limits.max)
    assert torch.equal(y[normal], expected[normal])
    assert (y[expected.abs() < limits.tiny].abs() <= limits.tiny).all()
    assert torch.equal(y.isinf(), expected.abs() > limits.max)


def assert_right_around_small_scales(multiply, element, device="cpu"):
    """Hopper has one kernel for MXFP8 whose scale bytes end at 134, and another for the rest."""
    x = torch.eye(256, device=device)[::4].bfloat16()
    for largest in 134, 135:
        weight = with_every_code(
            element, (torch.arange(192, device=device) % (largest + 1)).view(24, 8)
        )
        y, expected = multiply(x, weight).double(), x.double() @ exact(weight).T
        normal = expected.abs() >= torch.finfo(x.dtype).tiny
        assert torch.equal(y[normal], expected[normal])
        assert (y[~normal].abs() <= torch.finfo(x.dtype).tiny).all()


def assert_right_around_moderate_scales(multiply, element, device="cpu"):
    """In fp16, Hopper's rule serves scale bytes of 0, and from 105 until a code would overflow."""
    x, top = torch.eye(256, device=device)[::4].half(), 127 if element == E5M2 else 134
    for least, largest in (105, top), (104, top), (105, top + 1):
        scales = least + torch.arange(192, device=device).view(24, 8) % (largest + 1 - least)
        scales[5] = 0
        weight = with_every_code(element, scales)
        assert torch.equal(multiply(x, weight), (x.double() @ exact(weight).T).half())


def assert_groups_far_apart_add_up(multiply, element, device="cpu", tokens=5):
    """Weights run from 2^-26 to 2^24 within a row, and an fp16 x makes up for that."""
    sizes = torch.tensor([-20, 18, -14, 0, 22, -24], device=device)
    spread = torch.randint(-2, 3, (72, len(sizes)), device=device)
    weight = with_every_code(element, 127 - TOP_EXPONENTS[element] + sizes + spread)
    factors = (2.0 ** (2 - sizes)).clamp(2**-13, 2**13).repeat_interleave(32)
    x = (torch.randn(tokens, len(factors), device=device).clamp(-4, 4) * factors).half()
    x[::2, 32:160] = 0  # Then only the smallest weights count.
    y, expected = multiply(x, weight).double(), x.double() @ exact(weight).T
    assert ((y - expected).norm(dim=1) <= TOLERANCE[x.dtype] * expected.norm(dim=1)).all()


def assert_opposite_scales_cancel(multiply, a_element, b_element, device="cpu", in_bf16=False):
    """Each group has its own scale in A, and about the inverse in B.

    They are all 255, or with `in_bf16` they span those under which bf16 holds every code.
    """
    scales = torch.arange(*((17, 234, 12) if in_bf16 else (255,)), device=device)
    a = with_every_code(a_element, scales.expand(3, -1))
    b = with_every_code(b_element, (250 - scales).clamp_min(0).expand(8, -1))
    assert_right(multiply(a, b), exact(a), exact(b))


def by_the_specification(x, element):
    """Return the scales' bytes and the values of a finite x, by a search in float64."""
    if element == E2M1:
        sizes = torch.tensor(E2M1_VALUES).double()
    else:
        sizes = torch.arange(128, dtype=torch.uint8).view(element).double()
        sizes = sizes[sizes.isfinite()]
    groups = x.double().cpu().unflatten(1, (-1, 32))
    peaks = groups.abs().amax(2, keepdim=True)
    exponents = (peaks.log2().floor() - TOP_EXPONENTS[element]).clamp(-127, 127)
    distances = ((groups.abs() / 2**exponents)[..., None] - sizes).abs()
    nearest = distances == distances.amin(3, keepdim=True)
    codes = (nearest * (2 - torch.arange(len(sizes)) % 2)).argmax(3)  # An even code wins a tie.
    values = sizes[codes] * groups.sign() * 2**exponents
    return (exponents[..., 0] + 127).byte(), values.flatten(1)


def assert_quantized_by_the_specification(quantize, element, dtype, device="cpu"):
    """Rows have ties, zeros, subnormal numbers and the dtype's extremes."""
    limits, x = torch.finfo(dtype), torch.randn(9, 288, dtype=torch.float64).clamp(-4, 4)
    x[0], x[1], x[2] = 0, x[1] * limits.tiny / 4, x[2] / 4 * limits.max
    x[3:6] = torch.randint(-63, 64, (3, 288)) / 8
    x[6] *= 2.0 ** torch.randint(-20, 4, (288,))
    x = x.to(device, dtype)
    found, (scales, values) = quantize(x, element), by_the_specification(x, element)
    assert (found.values.dtype, found.shape) == (element, x.shape)
    assert torch.equal(found.scales.view(torch.uint8).cpu(), scales)
    assert torch.equal(exact(found).cpu(), values)
