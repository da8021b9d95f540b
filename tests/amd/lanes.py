"""Instructions that move values between lanes. A row is 16 lanes, and a bank 4."""

import numpy as np

from tests.amd.counters import Request
from tests.amd.operands import reader, writer


def _in_row(lane, position):
    """Return the lane at `position` of the same row, or -1 where there is none."""
    return np.where((position >= 0) & (position < 16), (lane & ~15) + position, -1)


def _row_broadcast(lane, last):
    return {15: (lane & ~15) - 1, 31: np.where(lane >= 32, 31, -1)}[last]


# The lane that each lane reads, given the modifier's numbers.
_DPP = {
    "quad_perm": lambda lane, n: lane & ~3 | np.array(n)[lane & 3],
    "dpp8": lambda lane, n: lane & ~7 | np.array(n)[lane & 7],
    "row_shl": lambda lane, n: _in_row(lane, lane % 16 + n[0]),
    "row_shr": lambda lane, n: _in_row(lane, lane % 16 - n[0]),
    "row_ror": lambda lane, n: _in_row(lane, (lane - n[0]) % 16),
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n[0],
    "row_share": lambda lane, n: lane & ~15 | n[0],
    "row_newbcast": lambda lane, n: lane & ~15 | n[0],
    "row_bcast": lambda lane, n: _row_broadcast(lane, n[0]),
}


def dpp(instruction):
    """Return shuffle(first source, active) -> (first source, lanes that write), or None."""
    control = next((name for name in instruction.modifiers if name in _DPP), None)
    if control is None:
        return None
    lane = np.arange(instruction.lanes)
    source = _DPP[control](lane, instruction.numbers(control))
    rows, banks = instruction.number("row_mask", 15), instruction.number("bank_mask", 15)
    enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(bool)
    # Both bound_ctrl:0 and bound_ctrl:1 set the bit: a lane with no source then reads zero.
    reads_zero = instruction.flag("bound_ctrl") or control == "dpp8"
    reads_inactive = bool(instruction.number("fi"))

    def shuffle(values, active):
        valid = (source >= 0) & (active[source] | reads_inactive)
        return np.where(valid, values[source], 0), active & enabled & (valid | reads_zero)

    return shuffle


def _sources(instruction):
    return [reader(operand, "u32", instruction.lanes) for operand in instruction.operands[1:]]


def _read_lane(instruction):
    target, (values, *chosen) = instruction.operands[0], _sources(instruction)

    def step(wave):
        lane = chosen[0](wave)[0] % wave.lanes if chosen else wave.active.argmax()
        wave.set_scalar(target.index, 1, int(values(wave)[lane]))

    return step


def _write_lane(instruction):
    target, (value, lane) = instruction.operands[0], _sources(instruction)

    def step(wave):
        wave.v[target.index, lane(wave)[0] % wave.lanes] = value(wave)[0]

    return step


def _permute_row(instruction):
    """Sixteen nibbles choose within the lane's own row or, for permlanex16, the other row."""
    write, (values, low, high) = writer(instruction.operands[0], "u32"), _sources(instruction)
    reads_inactive, reads_zero = map(bool, instruction.numbers("op_sel")[:2])
    lane = np.arange(instruction.lanes)
    row = lane & ~15 ^ (16 if "x16" in instruction.name else 0)

    def step(wave):
        source = row | np.where(lane & 8, high(wave), low(wave)) >> 4 * (lane & 7) & 15
        valid = wave.active[source] | reads_inactive
        write(wave, np.where(valid, values(wave)[source], 0), wave.active & (valid | reads_zero))

    return step


def _swap_rows(instruction):
    """The odd blocks of the first register change places with the even blocks of the second."""
    block = 32 if "32_swap" in instruction.name else 16
    first, second = (operand.index for operand in instruction.operands)
    odd = np.flatnonzero(np.arange(instruction.lanes) & block)

    def step(wave):
        wave.require_all_lanes()
        v = wave.v
        v[first, odd], v[second, odd - block] = v[second, odd - block], v[first, odd]

    return step


def _through_lds(instruction, values, source):
    """These use the LDS crossbar and its counter, but no LDS memory. Inactive lanes give zero."""
    target = instruction.operands[0]
    write = writer(target, "u32")

    def step(wave):
        write(wave, np.where(wave.active, values(wave), 0)[source(wave)], wave.active)
        wave.counters.issue("lds", Request(target.bits))

    return step


def _backward_permute(instruction):
    (address, values), offset = _sources(instruction), instruction.number("offset")
    return _through_lds(instruction, values, lambda w: (address(w) + offset) // 4 % w.lanes)


def _bitmask(lane, pattern):
    keep, force, flip = (
        int("".join("01"[letter in letters] for letter in pattern.strip('"')), 2)
        for letters in ("pi", "1", "i")
    )
    return (lane & (keep | 32) | force) ^ flip


_SWIZZLES = {
    "SWAP": lambda lane, size: lane ^ int(size),
    "REVERSE": lambda lane, size: lane ^ int(size) - 1,
    "BROADCAST": lambda lane, size, source: lane & -int(size) | int(source),
    "QUAD_PERM": lambda lane, *sources: lane & ~3 | np.array(sources, int)[lane & 3],
    "BITMASK_PERM": _bitmask,
}


def _swizzle(instruction):
    mode, *arguments = instruction.text("offset").removeprefix("swizzle(")[:-1].split(",")
    source = _SWIZZLES[mode](np.arange(instruction.lanes), *arguments)
    return _through_lds(instruction, *_sources(instruction), lambda wave: source)


DECODERS = {
    "v_readfirstlane_b32": _read_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_b32": _permute_row,
    "v_permlanex16_b32": _permute_row,
    "v_permlane16_swap_b32": _swap_rows,
    "v_permlane32_swap_b32": _swap_rows,
    "ds_bpermute_b32": _backward_permute,
    "ds_swizzle_b32": _swizzle,
}
