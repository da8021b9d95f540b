"""Stands in for Triton's active driver, so that the product's own launch code runs.

Triton's Python launcher for AMD is the real one. Only its C module, driver.c, is replaced.
"""

import contextlib
import functools
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from triton import knobs
from triton.backends.amd import driver as amd
from triton.backends.compiler import GPUTarget
from triton.compiler import compiler
from triton.runtime import driver

from tests.amd.dispatch import dispatch, most_lds
from tests.amd.fault import Fault
from tests.amd.program import Program

_STRUCT_CODES = {
    **{"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q"},
    **{"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"},
    **{"fp16": "e", "fp32": "f", "f32": "f", "fp64": "d"},
}
_program = functools.lru_cache(maxsize=32)(Program)


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    threads: int
    dynamic_lds: int
    stream: int


class InterpretedGpu:
    """Both the driver and its `utils`. Tests may set `device` and `stream`, and read `launches`."""

    launcher_cls = amd.HIPLauncher

    def __init__(self, arch, processors):
        self.arch, self.processors = arch, processors
        self.lanes = 64 if arch.startswith("gfx9") else 32
        self.device = self.stream = 0
        self.launches = []
        self.utils = self
        self._assemblies, self._allowed = {}, []

    def register(self, binary, assembly):
        """Say which text a binary was assembled from."""
        self._assemblies[bytes(binary)] = assembly

    def allow(self, *tensors):
        """Make tensors valid memory. One that is itself an argument needs no such call."""
        self._allowed += [tensor for tensor in tensors if tensor is not None]

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device=None):
        return self.stream

    def get_current_target(self):
        return GPUTarget("hip", self.arch, self.lanes)

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_device_properties(self, device):
        return {
            "arch": self.arch,
            "warpSize": self.lanes,
            "max_shared_mem": most_lds(self.arch),
            "multiprocessor_count": self.processors,
        }

    def load_binary(self, name, binary, shared_bytes, device):
        """Return (module, function, registers, spills, most threads).

        There is no module to unload, and None makes Triton load again under the next stand-in.
        """
        if binary not in self._assemblies:
            raise Fault(f"no assembly is registered for the binary of {name}")
        program = _program(self._assemblies[binary], name)
        descriptor = program.listing.descriptor
        spills = descriptor["private_segment_fixed_size"] // 4
        return None, program, descriptor["next_free_vgpr"], spills, program.listing.most_threads

    @staticmethod
    def build_signature_metadata(types):
        return types

    @staticmethod
    def launch(*arguments):
        # Launchers and functions are cached, and outlive the stand-in that made them.
        driver.active._launch(*arguments)

    def _launch(self, cooperative, x, y, z, stream, program, *rest):
        *scratch, shape, _, _, _, warp_size, annotations, types, values = rest
        warps, cluster, dynamic_lds = shape
        if program.listing.arch != self.arch:
            raise Fault(f"a binary for {program.listing.arch} is launched on {self.arch}")
        if cooperative or cluster != 1:
            raise Fault("clusters and cooperative launches are not modelled")
        if len(values) != len(annotations):
            raise Fault(f"{len(values)} arguments are given to a signature of {len(annotations)}")
        pairs = zip(values, annotations, strict=True)
        values = [value for value, note in pairs if note.type != amd.ARG_CONSTEXPR]
        # driver.c appends the global and the profiling scratch pointer to every launch.
        arguments = list(map(_pack, [*types, "*i8", "*i8"], [*values, *scratch]))
        tensors = [value for value in [*values, *scratch] if isinstance(value, torch.Tensor)]
        threads = warps * warp_size
        self.launches.append(Launch(program.name, (x, y, z), threads, dynamic_lds, stream))
        dispatch(program, (x, y, z), threads, dynamic_lds, arguments, tensors + self._allowed)

    def _register_triton(self, module, function, name, files, digest):
        paths = {Path(path).suffix: Path(path) for path in files.values()}
        self.register(paths[".hsaco"].read_bytes(), paths[".amdgcn"].read_text())


def _pack(kind, value):
    if kind.startswith("*"):
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value or 0
        return True, struct.pack("<Q", address)
    try:
        return False, struct.pack(f"<{_STRUCT_CODES[kind]}", value)
    except struct.error:
        raise Fault(f"{value!r} does not fit an argument of type {kind}") from None


@contextlib.contextmanager
def interpreted_gpu(arch, processors=40):
    """Within this context, launches through Triton's driver run in the interpreter."""
    gpu = InterpretedGpu(arch, processors)
    c_names = {"PyKernelArg": SimpleNamespace, "ARG_CONSTEXPR": 0, "ARG_KERNEL": 1, "ARG_TUPLE": 2}
    with (
        mock.patch.object(driver, "_active", gpu),
        mock.patch.multiple(amd, **c_names),
        # The original remembers its answer for each device number.
        mock.patch.object(compiler, "max_shared_mem", return_value=most_lds(arch)),
        mock.patch.object(knobs.runtime, "kernel_load_start_hook", gpu._register_triton),
        mock.patch.object(torch.cuda, "current_device", gpu.get_current_device),
    ):
        yield gpu
