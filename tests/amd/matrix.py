"""WMMA and MFMA: D = A * B + C on square tiles of 16 or 32.

Lane l holds part of row l % size of A, and of column l % size of B, C and D. Call l // size its
group. The groups share out K, in the same way for A and B, so its order does not matter; on gfx11
each group holds all of K. Register r of C and D is the row

    gfx11   2 r + group
    gfx12   8 group + r
    CDNA    4 (groups (r // 4) + group) + r % 4
"""

import numpy as np

from tests.amd.fault import Fault
from tests.amd.operands import constant_bits, from_bf16

# (size, K, element)
_SHAPES = {
    "v_wmma_f32_16x16x16_f16": (16, 16, "f16"),
    "v_wmma_f32_16x16x16_bf16": (16, 16, "bf16"),
    "v_mfma_f32_16x16x16_f16": (16, 16, "f16"),
    "v_mfma_f32_16x16x16_bf16": (16, 16, "bf16"),
    "v_mfma_f32_16x16x32_f16": (16, 32, "f16"),
    "v_mfma_f32_16x16x32_bf16": (16, 32, "bf16"),
    "v_mfma_f32_32x32x8_f16": (32, 8, "f16"),
    "v_mfma_f32_32x32x8_bf16": (32, 8, "bf16"),
    "v_mfma_f32_32x32x16_f16": (32, 16, "f16"),
    "v_mfma_f32_32x32x16_bf16": (32, 16, "bf16"),
}
_WIDEN = {"f16": lambda bits: bits.view(np.float16).astype(np.float64), "bf16": from_bf16}


def _decode(instruction):
    size, k, element = _SHAPES[instruction.name]
    d, a, b, c = instruction.operands
    groups, replicated = instruction.lanes // size, instruction.generation == 11
    if instruction.generation > 9 and instruction.lanes != 32:
        raise Fault("WMMA is modelled only in wave32")
    per_lane = k if replicated else k // groups
    if (a.count, b.count, d.count) != (per_lane // 2, per_lane // 2, size // groups):
        raise Fault("the operands have the wrong sizes for this architecture")
    group, column = np.divmod(np.arange(instruction.lanes), size)
    r = np.arange(d.count)[:, None]
    row = {
        11: 2 * r + group,
        12: 8 * group + r,
        9: 4 * (groups * (r // 4) + group) + r % 4,
    }[instruction.generation]
    constant = np.uint32(constant_bits(c.value, 32)).view(np.float32)

    def factor(wave, operand, name):
        bits = wave.halves[operand.index : operand.index + operand.count]
        bits = bits.reshape(operand.count, groups, size, 2)
        if replicated:
            if (bits[:, 0] != bits[:, 1]).any():
                raise Fault(f"the half-waves of WMMA operand {name} differ")
            bits = bits[:, :1]
        return _WIDEN[element](bits.transpose(2, 1, 0, 3).reshape(size, k))

    def step(wave):
        wave.require_all_lanes()
        floats = wave.v.view(np.float32)
        addend = floats[c.index : c.index + c.count] if c.kind == "v" else constant
        product = factor(wave, a, "A") @ factor(wave, b, "B").T
        floats[d.index : d.index + d.count] = product[row, column] + addend

    return step


DECODERS = dict.fromkeys(_SHAPES, _decode)
