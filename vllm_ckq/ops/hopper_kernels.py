"""The kernels that ship for Hopper. After any change here, run `bench/tune.py`."""

from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.expanding import Expanding
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma, Wgmma
from vllm_ckq.layouts import CHUNK_K

HopperKernel = Decode | Wgmma

# Decode: tokens, tiles, warps, depth, chunks, blocks
# Wgmma: tokens, warpgroups, own panels, chunks, blocks
INT4_KERNELS: tuple[HopperKernel, ...] = (
    Decode(2, 1, 16, 1, 4, 2),
    Decode(2, 1, 32, 1, 2, 1),
    Decode(2, 2, 4, 1, 2, 8),
    Decode(2, 2, 8, 1, 2, 4),
    Decode(2, 2, 16, 1, 2, 2),
    Decode(2, 4, 8, 1, 1, 3),
    Decode(4, 1, 16, 1, 4, 2),
    Decode(4, 2, 8, 1, 2, 4),
    Decode(4, 2, 16, 1, 2, 2),
    Decode(8, 1, 16, 1, 4, 1),
    Decode(8, 2, 4, 1, 2, 8),
    Decode(8, 2, 8, 1, 2, 4),
    Decode(8, 2, 16, 1, 2, 2),
    Decode(8, 2, 16, 1, 4, 1),
    Decode(16, 2, 8, 1, 2, 2),
    Decode(16, 2, 16, 2, 2, 1),
    Wgmma(16, 1, 1, 4, 3),
    Wgmma(16, 1, 1, 4, 4),
    Wgmma(16, 2, 1, 4, 2),
    Wgmma(16, 3, 1, 4, 2),
    Wgmma(24, 1, 1, 4, 3),
    Wgmma(24, 2, 1, 4, 2),
    Wgmma(32, 1, 1, 2, 4),
    Wgmma(32, 2, 1, 2, 2),
    Wgmma(32, 3, 1, 4, 1),
    Wgmma(48, 1, 1, 2, 3),
    Wgmma(48, 2, 1, 2, 2),
    Wgmma(48, 3, 1, 4, 1),
    Wgmma(64, 1, 1, 2, 2),
    Wgmma(64, 2, 1, 4, 1),
    Wgmma(64, 3, 1, 4, 1),
    Wgmma(64, 4, 1, 2, 1),
    Wgmma(80, 1, 1, 2, 2),
    Wgmma(96, 2, 1, 2, 1),
    Wgmma(96, 3, 1, 2, 1),
    Wgmma(112, 2, 1, 2, 1),
    Wgmma(112, 3, 1, 2, 1),
    Wgmma(128, 1, 1, 2, 1),
    Wgmma(128, 2, 1, 2, 1),
    Wgmma(128, 2, 2, 2, 1),
    Wgmma(128, 3, 1, 2, 1),
    Wgmma(144, 2, 1, 2, 1),
    Wgmma(144, 3, 1, 2, 1),
    Wgmma(160, 1, 1, 2, 1, sharers=2),
    Wgmma(160, 2, 1, 2, 1),
    Wgmma(160, 3, 1, 1, 1),
    Wgmma(176, 2, 1, 1, 1),
    Wgmma(192, 2, 1, 1, 1),
    Wgmma(192, 3, 1, 1, 1),
    Wgmma(208, 2, 1, 1, 1),
    Wgmma(256, 2, 1, 1, 1, sharers=2),
)
FP8_WEIGHT_KERNELS: tuple[HopperKernel, ...] = (
    Decode(2, 1, 8, 1, 4, 3),
    Decode(2, 1, 16, 1, 2, 2),
    Decode(4, 1, 8, 1, 4, 3),
    Decode(4, 1, 16, 1, 2, 2),
    Decode(8, 1, 16, 1, 2, 2),
    Decode(8, 2, 4, 1, 2, 6),
    Decode(8, 2, 8, 1, 2, 3),
    Decode(16, 2, 8, 1, 2, 2),
    Wgmma(16, 1, 1, 4, 3),
    Wgmma(32, 1, 1, 2, 3),
    Wgmma(64, 2, 1, 4, 1),
    Wgmma(64, 3, 1, 2, 1),
    Wgmma(128, 2, 1, 2, 1),
    Wgmma(192, 2, 1, 1, 1),
    Wgmma(256, 2, 1, 1, 1, sharers=2),
)
MXFP8_KERNELS = (
    *FP8_WEIGHT_KERNELS,
    Wgmma(16, 1, 1, 2, 4),
    Wgmma(16, 3, 1, 2, 2),
    Wgmma(24, 1, 1, 4, 2),
    Wgmma(32, 1, 1, 4, 2),
    Wgmma(32, 2, 1, 2, 2),
    Wgmma(40, 1, 1, 2, 2),
    Wgmma(48, 1, 1, 2, 2),
    Wgmma(48, 2, 1, 2, 2),
    Wgmma(48, 3, 1, 2, 1),
    Wgmma(56, 2, 1, 4, 1),
    Wgmma(64, 1, 1, 2, 2),
    Wgmma(72, 2, 1, 2, 1),
    Wgmma(80, 1, 1, 2, 2),
    Wgmma(80, 2, 1, 2, 1),
    Wgmma(96, 1, 1, 2, 1),
    Wgmma(96, 2, 1, 2, 1),
    Wgmma(96, 3, 1, 2, 1),
    Wgmma(104, 2, 1, 2, 1),
    Wgmma(112, 2, 1, 2, 1),
    Wgmma(112, 3, 1, 2, 1),
    Wgmma(128, 1, 1, 2, 1),
    Wgmma(128, 3, 1, 2, 1),
    Wgmma(136, 2, 1, 2, 1),
    Wgmma(144, 2, 1, 2, 1),
    Wgmma(144, 2, 2, 1, 1),
    Wgmma(144, 3, 1, 1, 1),
    Wgmma(160, 2, 1, 2, 1),
    Wgmma(160, 3, 1, 1, 1),
    Wgmma(176, 2, 1, 1, 1),
    Wgmma(176, 3, 1, 1, 1),
    Wgmma(192, 3, 1, 1, 1),
    Wgmma(208, 2, 1, 1, 1),
    Wgmma(224, 2, 1, 1, 1),
    Wgmma(256, 2, 1, 1, 1),
)
FP8_BY_FP8_KERNELS = (
    Fp8Wgmma(16, 1, 1, 4, 2),
    Fp8Wgmma(16, 1, 1, 4, 3),
    Fp8Wgmma(32, 1, 1, 4, 1),
    Fp8Wgmma(32, 1, 1, 4, 2),
    Fp8Wgmma(32, 2, 1, 2, 2),
    Fp8Wgmma(64, 1, 1, 4, 1),
    Fp8Wgmma(64, 1, 1, 4, 2),
    Fp8Wgmma(64, 2, 1, 4, 1),
    Fp8Wgmma(64, 3, 1, 2, 1),
    Fp8Wgmma(128, 2, 1, 2, 1),
    Fp8Wgmma(128, 2, 1, 2, 1, panels=1),
    Fp8Wgmma(128, 2, 1, 2, 1, panels=2),
    Fp8Wgmma(128, 2, 1, 2, 1, sharers=2, panels=1),
    Fp8Wgmma(128, 2, 1, 2, 1, sharers=2, panels=2),
    Fp8Wgmma(128, 2, 1, 2, 1, sharers=2, panels=3),
    Fp8Wgmma(128, 2, 2, 2, 1, sharers=2, panels=4),
    Fp8Wgmma(192, 3, 1, 2, 1, sharers=2, panels=1),
)
# Features are the instruction's rows, so that a thread needs two of int4's many scales at a time.
# The second has no registers for scales of x as well.
INT4_BY_FP8_KERNELS = (Expanding(128, 2, 1, 2, 1, sharers=2), Expanding(192, 2, 1, 2, 1, sharers=2))
_MOST_UNQUANTIZED_TOKENS = 16  # Above this, the fp8 unit always repays the quantizer.


def kernels_for(problem: Problem) -> tuple[HopperKernel, ...]:
    """Return the kernels that can compute the problem."""
    if problem.four_bits:
        return INT4_KERNELS
    if problem.is_mx:
        return MXFP8_KERNELS
    if not problem.fp8_tokens or problem.group % CHUNK_K:
        return FP8_WEIGHT_KERNELS
    # With a scale for each feature in each group, the largest tiles have no registers for them.
    quantized = tuple(k for k in FP8_BY_FP8_KERNELS if not (problem.many_scales and k.panels > 2))
    if problem.fp8_tokens.source == "given":
        return quantized
    return (*(k for k in FP8_WEIGHT_KERNELS if k.tokens <= _MOST_UNQUANTIZED_TOKENS), *quantized)
