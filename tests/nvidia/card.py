"""Makes the product take CPU tensors for a Hopper GPU's. Triton's kernels need its interpreter."""

import contextlib
import ctypes
import struct
from types import SimpleNamespace
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.nvidia.translate import library
from vllm_ckq.backends.hip import compiler, wgmma
from vllm_ckq.backends.hip.driver import Function
from vllm_ckq.backends.triton import compiler as triton_compiler
from vllm_ckq.backends.triton import overlap
from vllm_ckq.target import Target

PROCESSORS = 3
"""Few, so that a resident block takes many tiles."""
_PACKED = {"*i8": "Q", "i64": "q", "i32": "i", "nvTmaDesc": "128s"}


class Fault(Exception):
    pass


def _tensor_map(start, swizzle, size, kind, box, shape, strides, padding):
    """Asserts what cuTensorMapEncodeTiled demands."""
    line = 16 << swizzle
    assert (size, strides[-1], box[-1] * size) == (2, 1, line)
    assert not any(value % 16 for value in (start, *(size * stride for stride in strides[:-1])))
    assert max(box) <= 256
    axes = [[*reversed(sizes), 1][:3] for sizes in (shape, strides, box)]
    return struct.pack("11q", start, line, *axes[0], *axes[1], *axes[2])


def _load(function, name, source, target, arguments, warps, shared_bytes):
    function.parts = library(source, name), arguments, warps, shared_bytes


def _launch(function, clusters, cluster_blocks, *values):
    launch, arguments, warps, shared_bytes = function.parts
    assert cluster_blocks == 1
    kinds = arguments.values()
    packed = [struct.pack(_PACKED[kind], value) for kind, value in zip(kinds, values, strict=True)]
    if cause := launch((ctypes.c_char_p * len(packed))(*packed), clusters, warps, shared_bytes):
        raise Fault(cause.decode())


def _converted(values, source, target, rounding, convert=interpreter._convert_float):
    """Triton's interpreter rounds wrongly to bf16 and to fp8. A GPU takes the nearest."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.float32, tl.float8e4nv):
        saturated = torch.tensor(values).clamp(-448, 448)
        return saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return convert(values, source, target, rounding)


@contextlib.contextmanager
def emulated_hopper():
    utils = SimpleNamespace(fill_tma_descriptor_tiled=_tensor_map)
    in_order = {"gdc_wait": lambda: None, "gdc_launch_dependents": lambda: None}
    with (
        mock.patch.object(Target, "of", return_value=Target("sm90", PROCESSORS)),
        mock.patch.object(compiler, "_build", lambda source, target: source),
        mock.patch.multiple(Function, __init__=_load, __call__=_launch),
        mock.patch.object(wgmma, "_is_sound", return_value=True),
        mock.patch.object(wgmma, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils))),
        mock.patch.object(triton_compiler, "_compile", lambda kernel, *rest, **options: kernel),
        mock.patch.object(interpreter, "_convert_float", _converted),
        mock.patch.multiple(overlap, **in_order),
    ):
        yield
