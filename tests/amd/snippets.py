"""Builds and launches tiny kernels, written in assembly or in HIP C++, to test the interpreter."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.amd.driver import interpreted_gpu
from vllm_ckq.backends.hip import clang

_KERNEL = """
.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
snippet:
{code}
.amdhsa_kernel snippet
  .amdhsa_group_segment_fixed_size 0
  .amdhsa_private_segment_fixed_size 16
  .amdhsa_kernarg_size 8
  .amdhsa_user_sgpr_count 2
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_wavefront_size32 {wave32}
  .amdhsa_next_free_vgpr 64
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.kernels:
  - .args:
      - .offset: 0
        .size: 8
        .value_kind: global_buffer
    .max_flat_workgroup_size: 256
    .symbol: snippet.kd
"""


def lanes_of(arch):
    return 64 if arch.startswith("gfx9") else 32


def launch(arch, assembly, tensor, waves=1, lds=0, grid=(1, 1, 1), extra=()):
    """Run the kernel `snippet` on the tensor's address, then on (type, value) pairs."""
    types, values = zip(("*i8", tensor.data_ptr()), *extra, strict=True)
    options = SimpleNamespace(
        global_scratch_size=0,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
        launch_cooperative_grid=False,
        warp_size=lanes_of(arch),
    )
    with interpreted_gpu(arch) as gpu:
        gpu.register(b"snippet", assembly)
        gpu.allow(tensor)
        function = gpu.load_binary("snippet", b"snippet", lds, 0)[1]
        launcher = gpu.launcher_cls(SimpleNamespace(signature=dict(enumerate(types))), options)
        launcher(*grid, 0, function, (waves, 1, lds), None, None, None, *values)


def run(arch, code, *inputs, waves=1, lds=1024, **options):
    """Run instructions that are separated by `;`, and return each thread's v4.

    They find the thread's number in v0, the inputs in v1 to v3, the address of the data in s[2:3],
    and 16 times the thread's number, which is the offset of its data, in v5.
    """
    data = np.zeros((waves * lanes_of(arch), 4), np.uint32)
    for at, values in enumerate(inputs):
        data[:, at] = values
    gfx12 = arch.startswith("gfx12")
    lines = [
        "s_load_b64 s[2:3], s[0:1], 0x0",
        "v_lshlrev_b32 v5, 4, v0",
        "s_wait_kmcnt 0x0" if gfx12 else "s_waitcnt lgkmcnt(0)",
        "global_load_b128 v[1:4], v5, s[2:3]",
        "s_wait_loadcnt 0x0" if gfx12 else "s_waitcnt vmcnt(0)",
        *code.split(";"),
        "s_mov_b32 exec_lo, -1" if lanes_of(arch) == 32 else "s_mov_b64 exec, -1",
        "global_store_b32 v5, v4, s[2:3] offset:12",
        "s_endpgm",
    ]
    assembly = _KERNEL.format(arch=arch, code="\n".join(lines), wave32=int(lanes_of(arch) == 32))
    launch(arch, assembly, torch.from_numpy(data.view(np.int32)), waves, lds, **options)
    return data[:, 3]


def compile_hip(arch, source):
    """Return clang's assembly."""
    return clang.build(source, arch, Path(__file__).parent, key=source).assembly
