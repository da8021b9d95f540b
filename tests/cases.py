"""Random weights, and the measure of a right answer."""

import torch

from vllm_ckq import QuantizedWeight

TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
FP8_UNIT_TOLERANCE = 2e-3  # Hopper keeps about 14 bits while it sums 128 products.
E2M1, E2M1_VALUES = torch.float4_e2m1fn_x2, (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
TOP_EXPONENTS = {E2M1: 2, torch.float8_e4m3fn: 8, torch.float8_e5m2: 15}


def random_weight(
    n, k, group=128, zeros=False, scale_dtype=torch.bfloat16, device="cpu", scale=0.01
):
    """Uses every code and zero point, and scales of both signs. A group of None is per channel."""
    group = group or k
    groups = (n, -(-k // group))

    def codes(shape):
        return torch.randint(16, shape, dtype=torch.uint8, device=device)

    signs = torch.randint(2, groups, device=device) * 2 - 1
    scales = signs * scale * (0.5 + torch.rand(groups, device=device))
    return QuantizedWeight(
        codes((n, k)), scales.to(scale_dtype), (1, group), codes(groups) if zeros else None
    )


def random_fp8(n, k, block=(128, 128), dtype=torch.float8_e4m3fn, device="cpu", scale=1e-3):
    """Bell-shaped values over the type's range. Scales differ widely, so a misplaced one shows."""
    rows, columns = block[0] or n, block[1] or k
    blocks, largest = (-(-n // rows), -(-k // columns)), torch.finfo(dtype).max
    values = (torch.randn(n, k, device=device) * largest / 4).clamp(-largest, largest).to(dtype)
    signs = torch.randint(2, blocks, device=device) * 2 - 1
    scales = signs * scale * 448 / largest * 4 ** -torch.rand(blocks, device=device)
    return QuantizedWeight(values, scales, (rows, columns))


def random_mx(n, k, element=E2M1, device="cpu", size=-4):
    """Values reach about 2^size. Scales differ widely, so a misplaced one shows."""
    if element == E2M1:
        values = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    else:
        values = random_fp8(n, k, dtype=element, device=device).values
    top = 127 + size - TOP_EXPONENTS[element]
    scales = torch.randint(top - 3, top + 1, (n, -(-k // 32)), dtype=torch.uint8, device=device)
    return QuantizedWeight.mx(values, scales)


def _exact_mx(weight):
    if weight.values.dtype == E2M1:
        table = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)])
        pairs = weight.values.view(torch.uint8).long()
        values = table.to(pairs.device)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1)]
    else:
        values = weight.values
    powers = values.new_tensor([2.0 ** (byte - 127) for byte in range(256)], dtype=torch.float64)
    scales = powers[weight.scales.view(torch.uint8).long()]
    return values.double() * scales.repeat_interleave(32, 1)[:, : values.shape[1]]


def exact(weight):
    """The float64 weight, from its definition and with none of the product's code."""
    if weight.scales.dtype == torch.float8_e8m0fnu:
        return _exact_mx(weight)
    n, k = weight.shape
    rows = (torch.arange(n) // weight.block[0])[:, None]
    columns = torch.arange(k) // weight.block[1]
    symmetric = 8 if weight.values.dtype == torch.uint8 else 0
    zeros = symmetric if weight.zeros is None else weight.zeros[rows, columns].double()
    return (weight.values.double() - zeros) * weight.scales[rows, columns].double()


def assert_right(y, x, dense, bias=None, fp8_unit=False, roundings=1):
    """Each row must be close to the float64 product. A NaN fails."""
    tolerance = roundings * max(TOLERANCE[y.dtype], FP8_UNIT_TOLERANCE if fp8_unit else 0)
    expected = x.double() @ dense.T + (0 if bias is None else bias.double())
    assert y.shape == expected.shape
    assert x.dtype in (y.dtype, torch.float64)
    error, size = (y.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= tolerance * size).all(), f"worst row: {(error / size).max():.2e}"
