"""AMD's side of the compiler: the clang and lld of one pinned `ziglang` wheel.

hiprtc varies with the ROCm release. With this one, users run the code that the tests interpret.
"""

import functools
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_ckq.cache import cached

_HIP_FLAGS = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    *("-mcode-object-version=5", "-std=c++17", "-O3", "-S"),
)


class CodeObject(bytes):
    """A binary, with the assembly text that it was made from."""

    assembly: str


@functools.cache
def _version() -> str:
    return importlib.metadata.version("ziglang")


def _zig(*arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "ziglang", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stderr}")


def build(text: str, arch: str, includes: Path, key: str) -> CodeObject:
    """Compile HIP source text. `key` must cover the text and all that it includes."""
    key = f"{arch} {_version()} {_HIP_FLAGS} {key}"
    with tempfile.TemporaryDirectory() as folder:
        source, listing, unlinked, linked = (
            Path(folder, f"kernel.{end}") for end in ("hip", "s", "o", "hsaco")
        )

        def to_assembly() -> bytes:
            source.write_text(text)
            _zig(
                "clang",
                *_HIP_FLAGS,
                f"--offload-arch={arch}",
                "-I",
                includes,
                source,
                "-o",
                listing,
            )
            return listing.read_bytes()

        def to_binary() -> bytes:
            listing.write_bytes(assembly)
            _zig(
                "clang",
                "-target",
                "amdgcn-amd-amdhsa",
                f"-mcpu={arch}",
                "-mcode-object-version=5",
                "-c",
                listing,
                "-o",
                unlinked,
            )
            _zig("ld.lld", "-shared", unlinked, "-o", linked)
            return linked.read_bytes()

        assembly = cached("assembly", key, to_assembly)
        binary = CodeObject(cached("kernels", key, to_binary))
    binary.assembly = assembly.decode()
    return binary
