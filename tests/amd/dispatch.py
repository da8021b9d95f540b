"""What the runtime and the hardware do at a launch, as LLVM's AMDGPUUsage lays it down."""

import itertools
import struct

import numpy as np
import torch

from tests.amd.assembly import TTMP
from tests.amd.fault import Fault
from tests.amd.lds import Lds
from tests.amd.memory import Memory
from tests.amd.wave import Wave

# The user SGPRs in their order, with their sizes. Only those that are enabled take up room.
_USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}


def most_lds(arch):
    return 163840 if arch == "gfx950" else 65536


def dispatch(program, grid, threads, dynamic_lds, arguments, tensors):
    """Run a grid. Each argument is (whether it is a pointer, its bytes)."""
    listing = program.listing
    lds_bytes = listing.descriptor["group_segment_fixed_size"] + dynamic_lds
    if lds_bytes > most_lds(listing.arch):
        raise Fault(f"{lds_bytes} bytes of LDS are more than {listing.arch} has")
    if threads > listing.most_threads or threads % program.lanes:
        raise Fault(f"{threads} threads do not suit a kernel built for {listing.most_threads}")
    kernarg = _tensor(_kernarg_segment(listing, grid, threads, dynamic_lds, arguments))
    # The start of an hsa_kernel_dispatch_packet_t.
    sizes = struct.pack("<4x3H2x3I", threads, 1, 1, grid[0] * threads, *grid[1:])
    packet = _tensor(sizes.ljust(64, b"\0"))
    memory = Memory([*tensors, kernarg, packet])
    for z, y, x in itertools.product(*map(range, reversed(grid))):
        count = threads // program.lanes
        lds, scratch = Lds(lds_bytes, count), listing.descriptor["private_segment_fixed_size"]
        waves = [Wave(index, program.lanes, memory, lds, scratch) for index in range(count)]
        for wave in waves:
            _set_up(program, wave, (x, y, z), kernarg, packet)
        try:
            with np.errstate(all="ignore"):
                _run_workgroup(program, waves)
        except Fault as fault:
            raise Fault(f"{program.name} on {listing.arch}, workgroup {x, y, z}, {fault}") from None


def _tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def _kernarg_segment(listing, grid, threads, dynamic_lds, arguments):
    # The compiler widens scalar loads up to the segment's alignment of 16.
    segment = bytearray(-(-listing.descriptor["kernarg_size"] // 16) * 16)
    declared = [each for each in listing.arguments if not each.kind.startswith("hidden_")]
    # HIP takes as many arguments as the kernel declares, so it may omit the two scratch pointers.
    if not len(arguments) - 2 <= len(declared) <= len(arguments):
        raise Fault(f"the kernel takes {len(declared)} arguments, not {len(arguments) - 2}")
    for at, (argument, (pointer, data)) in enumerate(zip(declared, arguments, strict=False)):
        if (argument.kind == "global_buffer", argument.size) != (pointer, len(data)):
            raise Fault(
                f"argument {at} is a {argument.kind} of {argument.size} bytes, but the launch"
                f" gives a {'pointer' if pointer else 'value'} of {len(data)}"
            )
        segment[argument.offset : argument.offset + argument.size] = data
    hidden = {"hidden_dynamic_lds_size": dynamic_lds, "hidden_grid_dims": 3}
    for axis, blocks, size in zip("xyz", grid, (threads, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
    for argument in listing.arguments:
        if argument.kind in hidden:
            data = hidden[argument.kind].to_bytes(argument.size, "little")
            segment[argument.offset : argument.offset + argument.size] = data
    return segment


def _set_up(program, wave, group, kernarg, packet):
    descriptor = program.listing.descriptor
    values = {"dispatch_ptr": packet.data_ptr(), "kernarg_segment_ptr": kernarg.data_ptr()}
    at = 0
    for name, count in _USER_SGPRS.items():
        if descriptor.get(f"user_sgpr_{name}"):
            wave.set_scalar(at, count, values.get(name, 0))
            at += count
    if length := descriptor.get("user_sgpr_kernarg_preload_length"):
        first = descriptor["user_sgpr_kernarg_preload_offset"]
        wave.s[at : at + length] = kernarg.numpy().view(np.uint32)[first : first + length].tolist()
        # Firmware that preloads skips the first 256 bytes, which do the same loads for older ones.
        wave.position = program.listing.aligned[0]
    if program.generation >= 12:
        x, y, z = group
        wave.s[TTMP + 7 : TTMP + 10] = y | z << 16, wave.index << 25, x
    else:
        at = descriptor["user_sgpr_count"]
        for axis, index in zip("xyz", group, strict=True):
            if descriptor.get(f"system_sgpr_workgroup_id_{axis}"):
                wave.s[at] = index
                at += 1
    # v0 packs x, y and z in ten bits each. Triton's launcher makes only flat workgroups.
    wave.v[0] = wave.index * wave.lanes + np.arange(wave.lanes)


def _run_workgroup(program, waves):
    while running := [wave for wave in waves if not wave.ended]:
        for wave in running:
            program.run(wave)
        blocked = [
            wave for wave in running if wave.blocked
        ]  # A wave that has ended is not awaited.
        for wave in blocked:
            if any(other.signalled <= wave.waited for other in blocked):
                raise Fault(f"wave {wave.index} waits for a barrier that is never signalled")
            wave.waited += 1
            wave.blocked = False
