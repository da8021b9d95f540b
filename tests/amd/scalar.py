"""The scalar ALU, on Python numbers.

An entry is (signature, function, rule for SCC). Among the sources of a signature, `dst` is the
destination's old value and `scc` the condition code; neither is an operand in the text.
"""

import math
import operator
from operator import add, and_, mul, or_, sub, xor

import numpy as np

from tests.amd.assembly import EXEC
from tests.amd.fault import Fault
from tests.amd.operands import DTYPES, constant_bits, width

# A rule for SCC sees the exact result, the result as stored, and the sources.
KEEP = None


def nonzero(exact, stored, *sources):
    return stored != 0


def overflow(exact, stored, *sources):
    """Carry or borrow for unsigned types, and overflow for signed ones."""
    return exact != stored


def _same(a):
    return a


def _field(value, where, bits, signed):
    size = min(where >> 16 & 127, bits)
    field = value >> (where & bits - 1) & (1 << size) - 1
    return field - (field >> size - 1 << size) if signed and size else field


def _truncate(value, low, high):
    return 0 if math.isnan(value) else int(min(max(value, low), high))


def _reciprocal(a):
    return np.float64(1) / a


_LOGIC = {
    "and": and_,
    "or": or_,
    "xor": xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "lg": lambda a, b: a < b or a > b
}

TABLE = {
    "s_movk_i32": ("i32 <- i16", _same, KEEP),
    "s_sext_i32_i16": ("i32 <- i16", _same, KEEP),
    "s_sext_i32_i8": ("i32 <- u32", lambda a: (a & 255 ^ 128) - 128, KEEP),
    "s_add_u32": ("u32 <- u32 u32", add, overflow),
    "s_add_i32": ("i32 <- i32 i32", add, overflow),
    "s_sub_u32": ("u32 <- u32 u32", sub, overflow),
    "s_sub_i32": ("i32 <- i32 i32", sub, overflow),
    "s_addc_u32": ("u32 <- u32 u32 scc", lambda a, b, c: a + b + c, overflow),
    "s_subb_u32": ("u32 <- u32 u32 scc", lambda a, b, c: a - b - c, overflow),
    "s_addk_i32": ("i32 <- dst i16", add, overflow),
    "s_mulk_i32": ("i32 <- dst i16", mul, KEEP),
    "s_add_nc_u64": ("u64 <- u64 u64", add, KEEP),
    "s_sub_nc_u64": ("u64 <- u64 u64", sub, KEEP),
    "s_mul_u64": ("u64 <- u64 u64", mul, KEEP),
    "s_mul_i32": ("i32 <- i32 i32", mul, KEEP),
    "s_mul_hi_u32": ("u32 <- u32 u32", lambda a, b: a * b >> 32, KEEP),
    "s_mul_hi_i32": ("i32 <- i32 i32", lambda a, b: a * b >> 32, KEEP),
    "s_abs_i32": ("i32 <- i32", abs, nonzero),
    "s_min_i32": ("i32 <- i32 i32", min, lambda _, __, a, b: a < b),
    "s_min_u32": ("u32 <- u32 u32", min, lambda _, __, a, b: a < b),
    "s_max_i32": ("i32 <- i32 i32", max, lambda _, __, a, b: a >= b),
    "s_max_u32": ("u32 <- u32 u32", max, lambda _, __, a, b: a >= b),
    "s_lshl1_add_u32": ("u32 <- u32 u32", lambda a, b: (a << 1) + b, overflow),
    "s_lshl2_add_u32": ("u32 <- u32 u32", lambda a, b: (a << 2) + b, overflow),
    "s_lshl3_add_u32": ("u32 <- u32 u32", lambda a, b: (a << 3) + b, overflow),
    "s_lshl4_add_u32": ("u32 <- u32 u32", lambda a, b: (a << 4) + b, overflow),
    "s_lshl_b32": ("u32 <- u32 u32", lambda a, b: a << (b & 31), nonzero),
    "s_lshl_b64": ("u64 <- u64 u32", lambda a, b: a << (b & 63), nonzero),
    "s_lshr_b32": ("u32 <- u32 u32", lambda a, b: a >> (b & 31), nonzero),
    "s_lshr_b64": ("u64 <- u64 u32", lambda a, b: a >> (b & 63), nonzero),
    "s_ashr_i32": ("i32 <- i32 u32", lambda a, b: a >> (b & 31), nonzero),
    "s_ashr_i64": ("i64 <- i64 u32", lambda a, b: a >> (b & 63), nonzero),
    "s_bfe_u32": ("u32 <- u32 u32", lambda a, b: _field(a, b, 32, False), nonzero),
    "s_bfe_i32": ("i32 <- i32 u32", lambda a, b: _field(a, b, 32, True), nonzero),
    "s_bfe_u64": ("u64 <- u64 u32", lambda a, b: _field(a, b, 64, False), nonzero),
    "s_bfe_i64": ("i64 <- i64 u32", lambda a, b: _field(a, b, 64, True), nonzero),
    "s_bfm_b32": ("u32 <- u32 u32", lambda a, b: (1 << (a & 31)) - 1 << (b & 31), KEEP),
    "s_brev_b32": ("u32 <- u32", lambda a: int(f"{a:032b}"[::-1], 2), KEEP),
    "s_bitset0_b32": ("u32 <- dst u32", lambda d, a: d & ~(1 << (a & 31)), KEEP),
    "s_bitset1_b32": ("u32 <- dst u32", lambda d, a: d | 1 << (a & 31), KEEP),
    "s_bitcmp0_b32": ("scc <- u32 u32", lambda a, b: not a >> (b & 31) & 1, KEEP),
    "s_bitcmp1_b32": ("scc <- u32 u32", lambda a, b: a >> (b & 31) & 1, KEEP),
    "s_clz_i32_u32": ("i32 <- u32", lambda a: 32 - a.bit_length() if a else -1, KEEP),
    "s_clz_i32_u64": ("i32 <- u64", lambda a: 64 - a.bit_length() if a else -1, KEEP),
    "s_ctz_i32_b32": ("i32 <- u32", lambda a: (a & -a).bit_length() - 1, KEEP),
    "s_pack_ll_b32_b16": ("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b << 16, KEEP),
    "s_pack_lh_b32_b16": ("u32 <- u32 u32", lambda a, b: a & 0xFFFF | b >> 16 << 16, KEEP),
    "s_pack_hl_b32_b16": ("u32 <- u32 u32", lambda a, b: a >> 16 | b << 16, KEEP),
    "s_pack_hh_b32_b16": ("u32 <- u32 u32", lambda a, b: a >> 16 | b >> 16 << 16, KEEP),
    "s_add_f32": ("f32 <- f32 f32", add, KEEP),
    "s_sub_f32": ("f32 <- f32 f32", sub, KEEP),
    "s_mul_f32": ("f32 <- f32 f32", mul, KEEP),
    "s_add_f16": ("f16 <- f16 f16", add, KEEP),
    "s_sub_f16": ("f16 <- f16 f16", sub, KEEP),
    "s_mul_f16": ("f16 <- f16 f16", mul, KEEP),
    "s_fmac_f32": ("f32 <- f32 f32 dst", lambda a, b, c: a * b + c, KEEP),
    "s_fmaak_f32": ("f32 <- f32 f32 f32", lambda a, b, c: a * b + c, KEEP),
    "s_fmamk_f32": ("f32 <- f32 f32 f32", lambda a, b, c: a * b + c, KEEP),
    "s_min_f32": ("f32 <- f32 f32", np.fmin, KEEP),
    "s_max_f32": ("f32 <- f32 f32", np.fmax, KEEP),
    "s_floor_f32": ("f32 <- f32", np.floor, KEEP),
    "s_trunc_f32": ("f32 <- f32", np.trunc, KEEP),
    "s_cvt_f32_u32": ("f32 <- u32", _same, KEEP),
    "s_cvt_f32_i32": ("f32 <- i32", _same, KEEP),
    "s_cvt_f32_f16": ("f32 <- f16", _same, KEEP),
    "s_cvt_f16_f32": ("f16 <- f32", _same, KEEP),
    "s_cvt_hi_f32_f16": ("f32 <- u32", lambda a: _from_bits(a >> 16, "f16"), KEEP),
    "s_cvt_u32_f32": ("u32 <- f32", lambda a: _truncate(a, 0, 2**32 - 1), KEEP),
    "s_cvt_i32_f32": ("i32 <- f32", lambda a: _truncate(a, -(2**31), 2**31 - 1), KEEP),
    "v_s_rcp_f32": ("f32 <- f32", _reciprocal, KEEP),
}
for _bits in (32, 64):
    _u = f"u{_bits}"
    TABLE[f"s_mov_b{_bits}"] = (f"{_u} <- {_u}", _same, KEEP)
    TABLE[f"s_not_b{_bits}"] = (f"{_u} <- {_u}", operator.invert, nonzero)
    TABLE[f"s_bcnt1_i32_b{_bits}"] = (f"i32 <- {_u}", int.bit_count, nonzero)
    TABLE[f"s_cselect_b{_bits}"] = (f"{_u} <- {_u} {_u} scc", lambda a, b, c: a if c else b, KEEP)
    for _name, _function in _LOGIC.items():
        TABLE[f"s_{_name}_b{_bits}"] = (f"{_u} <- {_u} {_u}", _function, nonzero)
for _name, _function in _ORDERS.items():
    for _kind in ("i32", "u32", "u64", "f32", "f16"):
        TABLE[f"s_cmp_{_name}_{_kind}"] = (f"scc <- {_kind} {_kind}", _function, KEEP)
    for _sign in "iu":
        TABLE[f"s_cmpk_{_name}_{_sign}32"] = (f"scc <- {_sign}32 {_sign}16", _function, KEEP)
TABLE["s_cmp_o_f32"] = ("scc <- f32 f32", lambda a, b: a <= b or a > b, KEEP)
TABLE["s_cmp_u_f32"] = ("scc <- f32 f32", lambda a, b: not (a <= b or a > b), KEEP)


def _from_bits(bits, kind):
    size = width(kind)
    bits &= (1 << size) - 1
    if kind[0] == "f":
        return float(np.array(bits, f"u{size // 8}").view(DTYPES[kind]))
    return bits - (bits >> size - 1 << size) if kind[0] == "i" else bits


def _to_bits(value, kind):
    return constant_bits(float(value), width(kind)) if kind[0] == "f" else value


def _reader(operand, kind):
    if operand.kind in ("constant", "null"):
        value = _from_bits(constant_bits(operand.value, width(kind)), kind)
        return lambda wave: value
    if operand.kind != "s" or operand.count != max(1, width(kind) // 32):
        raise Fault(f"expected a scalar operand of {width(kind)} bits")
    if operand.negate or operand.absolute:
        raise Fault("unknown modifier on a scalar operand")
    return lambda wave: _from_bits(wave.scalar(operand.index, operand.count), kind)


def _decode(instruction):
    signature, function, rule = TABLE[instruction.name]
    result, _, *kinds = signature.split()
    operands = list(instruction.operands)
    target = None if result == "scc" else operands.pop(0)
    sources = []
    for kind in kinds:
        if kind == "scc":
            sources.append(lambda wave: wave.scc)
        else:
            sources.append(
                _reader(target, result) if kind == "dst" else _reader(operands.pop(0), kind)
            )
    if operands:
        raise Fault("too many operands")

    def step(wave):
        values = [read(wave) for read in sources]
        exact = function(*values)
        if target is None:
            wave.scc = int(exact)
            return
        wave.set_scalar(target.index, target.count, _to_bits(exact, result))
        if rule:
            wave.scc = int(rule(exact, _from_bits(exact, result), *values))

    return step


def _save_exec(instruction):
    target, source = instruction.operands
    function = _LOGIC[instruction.name[2:].partition("_saveexec")[0]]
    read = _reader(source, f"u{instruction.lanes}")

    def step(wave):
        saved = wave.mask(EXEC)
        wave.set_scalar(EXEC, target.count, function(read(wave), saved))
        wave.set_scalar(target.index, target.count, saved)
        wave.scc = int(wave.mask(EXEC) != 0)

    return step


DECODERS = dict.fromkeys(TABLE, _decode) | {
    f"s_{name}_saveexec_b{bits}": _save_exec for name in _LOGIC for bits in (32, 64)
}
