"""Turns a kernel's source into a library for this CPU."""

import ctypes
import functools
import platform
import re
import tempfile
from pathlib import Path

from vllm_ckq.backends.hip.clang import _zig
from vllm_ckq.backends.hip.compiler import SOURCES

HERE = Path(__file__).parent
_BULK = r"cp.async.bulk"
_TO_SHARED = r".shared::cluster.global.mbarrier::complete_tx::bytes(?:.L2::cache_hint)?"
_HINT = r"(?:, %\d)?;"

# Each `@` stands for an operand. The C++ runs in the namespace gpu.
INSTRUCTIONS = {
    r"|griddepcontrol.\w+;|fence.*|wgmma.fence.*|setmaxnreg.*|prefetch.*": "",
    r"createpolicy\S+ @;|mov.u32 @, %%cluster_ctarank;": "{0} = 0",
    r"\{ .reg .pred p; elect.sync _\|p, 0xFFFFFFFF; selp.u32 @, 1, 0, p; }": (
        "exchange(0), {0} = threadIdx.x % 32 == 0"
    ),
    r"bar.sync @, @;": "meet(named[{0}], {1})",
    r"lop3.b32 @, @, @, @, @;": "{0} = lop3({1}, {2}, {3}, {4})",
    r"shf.l.wrap.b32 @, @, @, @;": "{0} = (Long({2}) << 32 | {1}) << {3} % 32 >> 32",
    r"\{ .reg .b16 a, b; mov.b32 \{a, b}, @; mov.b32 @, \{(a|b), \3}; }": (
        "{1} = ({0} >> 16 * ('{2}' - 'a') & 0xFFFF) * 0x10001"
    ),
    r"prmt.b32 @, @, @, @;": "{0} = prmt({1}, {2}, {3})",
    r"fma.rn.(\w+)x2 @, @, @, @;": ("{1} = each_half(gpu::{0}, {2}, {3}, {4}, fmal)"),
    r"max.(\w+)x2 @, @, @;": (
        "{1} = each_half(gpu::{0}, {2}, {3}, 0, [](auto a, auto b, auto) {{ return fmax(a, b); }})"
    ),
    r"cvt.rn.(\w+)x2.f32 @, @, @;": "{1} = encode(gpu::{0}, {2}) << 16 | encode(gpu::{0}, {3})",
    r"cvt.rn.f16x2.e4m3x2 @, @;": (
        "{0} = encode(gpu::f16, decode(gpu::e4m3, {1} >> 8)) << 16"
        " | encode(gpu::f16, decode(gpu::e4m3, {1} & 255))"
    ),
    r"\{ .reg .b16 a, b; mov.b32 \{a, b}, @; cvt.f32.f16 @, a; cvt.f32.f16 @, b; }": (
        "{1} = decode(gpu::f16, {0} & 0xFFFF), {2} = decode(gpu::f16, {0} >> 16)"
    ),
    r"cvt.rn.satfinite.e4m3x2.f16x2 @, @;": "{0} = to_e4m3({1} >> 16) << 8 | to_e4m3({1} & 0xFFFF)",
    r"ex2.approx.ftz.f32 @, @;": "{0} = exp2f({1})",
    r"rcp.approx.ftz.f32 @, @;": "{0} = 1 / {1}",
    r"ld.global\S*\.[uf](\d+) \{?([%\d, ]+?)}?, \[@]" + _HINT: "load({2}, {0} / 8, {1})",
    r"ldmatrix.sync.aligned.m8n8.x4.shared.b16 \{(.*)}, \[@];": "gpu::load_matrices({1}, {0})",
    r"cp.async.cg.shared.global \[@], \[@], 16, @;": "push(self().copies, copy({0}, {1}, 16, {2}))",
    r"cp.async.ca.shared.global \[@], \[@], 4;": "push(self().copies, copy({0}, {1}, 4, 4))",
    r"cp.async.commit_group;": "close(self().copies)",
    r"cp.async.wait_group @;": "gpu::finish(self().copies, {0})",
    r"cp.async.mbarrier.arrive.noinc.shared.b64 \[@];": "gpu::arrive_after_copies({0})",
    _BULK + _TO_SHARED + r" \[@], \[@], @, \[@]" + _HINT: "copy_bulk({0}, {1}, {2}, {3})",
    _BULK + ".tensor.2d" + _TO_SHARED + r" \[@], \[@, \{(.*)}], \[@]" + _HINT: (
        "gpu::load_box({0}, {1}, {2}, {3})"
    ),
    _BULK + r".tensor.[23]d.global.shared::cta.bulk_group\S* \[@, \{(.*)}], \[@]" + _HINT: (
        "gpu::store_box({0}, {2}, {1})"
    ),
    _BULK + ".commit_group;": "close(self().stores)",
    _BULK + ".wait_group.read @;": "gpu::finish(self().stores, {0})",
    r"mbarrier.init.shared.b64 \[@], @;": "barrier({0}) = {{short({1}), short({1})}}",
    r"mbarrier.arrive.shared.b64 _, \[@];": "barrier({0}).count(1, 0)",
    r"mbarrier.arrive.expect_tx.shared.b64 _, \[@], @;": "barrier({0}).count(1, {1})",
    r".*mbarrier.test_wait.parity.shared.b64 done, \[@], @; +selp.u32 @, 1, 0, done; }": (
        "{2} = barrier({0}).phase != {1}"
    ),
    r".*mbarrier.try_wait.parity.shared.b64 done, \[@], @; +.!done bra again; }": (
        "wait_until([at = {0}, parity = {1}] {{ return barrier(at).phase != parity; }})"
    ),
    r"mma.sync.aligned.m16n8k16.row.col.f32.(\w+).\w+.f32 \{@, .*?}, (\{.*?}), (\{.*?}), .*": (
        "mma(gpu::{0}, &{1}, {2}, {3})"
    ),
    r".*add, @, 0; wgmma.mma_async.sync.aligned.m64n(\d+)k\d+.f32.(\w+).(\w+) \{@,.*?}, "
    r"(\{.*}), @, add, 1, 1(?:, 0)?; }": (
        "gpu::wgmma({1}, gpu::{2}, gpu::{3}, &{4}, rows_in({5}), {6}, {0})"
    ),
    r".*add, @, 0; wgmma.mma_async.sync.aligned.m64n(\d+)k32.f32.(\w+).(\w+) \{@,.*?}, "
    r"@, @, add, 1, 1; }": "gpu::wgmma({1}, gpu::{2}, gpu::{3}, &{4}, {5}, {6}, {0})",
    r"wgmma.commit_group.sync.aligned;": "close(self().products)",
    r"wgmma.wait_group.sync.aligned @;": "gpu::finish(self().products, {0}), exchange(0)",
}

_ASM = re.compile(r'\basm\s*(?:volatile)?\s*\(((?:\s*"[^"]*")+)(.*?)\)\s*;', re.DOTALL)
_LAUNCH = """
extern "C" const char* launch(void** given, unsigned blocks, unsigned warps, unsigned bytes) {{
  static void** arguments;
  arguments = given;
  return gpu::launch([] {{ gpu::call({name}, arguments); }}, blocks, warps, bytes);
}}
"""


def _operands(text):
    pieces = re.split(r'"[=+]?[a-z]"|"memory"', text)[1:]
    return [piece.strip(" \n:,") for piece in pieces]


def _statement(found):
    text, operands = "".join(re.findall(r'"([^"]*)"', found[1])), _operands(found[2])
    for pattern, code in INSTRUCTIONS.items():
        if parts := re.fullmatch(pattern.replace("@", r"(%\d+|\d\w*)"), text):
            named = (
                re.sub(r"%(\d+)", lambda number: operands[int(number[1])], part)
                for part in parts.groups()
                if part
            )
            return f"{{ using namespace gpu; {code.format(*named)}; }}"
    return f'gpu::fault("unknown instruction: {text}");'


@functools.cache
def library(source, name):
    """Return the function that launches the kernel `name`, and gives None or a fault's cause."""
    flags = ("-std=c++20", "-w")
    with tempfile.TemporaryDirectory() as folder:
        path, built = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        path.write_text(source)
        listing = path.with_suffix(".ii")
        _zig("clang", *flags, "-E", "-P", "-D__CUDA_ARCH__=900", "-I", SOURCES, path, "-o", listing)
        code = _ASM.sub(_statement, listing.read_text()) + _LAUNCH.format(name=name)
        path.write_text(f'#include "{HERE}/instructions.h"\n{code}')
        unlinked, own_headers = built.with_suffix(".o"), f"--target={platform.machine()}-linux-gnu"
        options = (
            "-O2",
            "-g0",
            "-fPIC",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-Wno-narrowing",
            "-fno-threadsafe-statics",
        )
        _zig("cc", own_headers, *flags, *options, "-nostdinc++", "-c", path, "-o", unlinked)
        _zig("ld.lld", "-shared", "-Bsymbolic", unlinked, "-o", built)
        launch = ctypes.CDLL(str(built)).launch
    launch.restype = ctypes.c_char_p
    return launch
