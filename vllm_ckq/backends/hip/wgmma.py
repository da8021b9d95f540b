"""Host side of `kernels/wgmma.cu`."""

import functools
import hashlib
import logging
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import getsource
from typing import Any, ClassVar

from torch import Tensor
from triton.runtime import driver

from vllm_ckq.backends import hazards, paths
from vllm_ckq.backends.base import Launch, Problem
from vllm_ckq.backends.hip.compiler import CPP_TYPES, compile_kernel
from vllm_ckq.backends.hip.driver import POINTER, Function, address
from vllm_ckq.backends.hip.tile import Macros
from vllm_ckq.cache import cached
from vllm_ckq.layouts import CHUNK_K, PANEL_ROWS, TILE_ROWS, PreshuffledWeight

logger = logging.getLogger(__name__)

_ARGUMENTS = {
    "y_map": "nvTmaDesc",
    **dict.fromkeys(("words", "scales", "zeros", "bias", "y"), POINTER),
    **dict.fromkeys(("m", "n", "chunks", "splits", "band"), "i32"),
}
_SHARED_BYTES_PER_SM, _RESERVED_BYTES_PER_BLOCK = 228 * 1024, 1024
_LOADERS = 2  # warps: one for the weights and one for the tokens
_BAND_BYTES = 8 * 2**20  # of x, kept in L2 while all weights pass
_SWIZZLES, _MAP_TYPE_UINT16 = {64: 2, 128: 3}, 1  # CUtensorMapSwizzle, CUtensorMapDataType


@functools.cache
def _checker_source() -> str:
    return getsource(hazards) + getsource(paths)


@functools.cache
def _is_sound(binary: bytes) -> bool:
    def inspect() -> bytes:
        try:
            return "\n".join(hazards.overwritten_operands(binary)).encode()
        except subprocess.CalledProcessError:
            return b"newer than Triton's disassembler"

    if cached("hazards", hashlib.sha256(binary).hexdigest() + _checker_source(), inspect):
        logger.warning("ckq cannot prove this NVRTC's Hopper kernel right, so a slower one serves")
        return False
    return True


def tensor_map(
    start: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> object:
    """Describe 16-bit values to the copy engine. A box's rows are swizzled by their size."""
    layout = (_SWIZZLES[2 * box[-1]], 2, _MAP_TYPE_UINT16, box)
    return driver.active.utils.fill_tma_descriptor_tiled(start, *layout, shape, strides, 0)


def _matrix_map(matrix: Tensor, rows: int, columns: int) -> object:
    return tensor_map(matrix.data_ptr(), matrix.shape, matrix.stride(), (rows, columns))


@dataclass(frozen=True)
class Wgmma:
    """Hopper's kernel for 16-bit x. Its source explains the sizes; `blocks` share a processor."""

    name: ClassVar[str] = "hopper-wgmma"
    takes_fp8: ClassVar[bool] = False
    _x_arguments: ClassVar[dict[str, str]] = {"x_map": "nvTmaDesc"}

    tokens: int
    warpgroups: int
    own_panels: int
    chunks: int
    blocks: int = 1
    sharers: int = 1
    splits: int = 1

    @property
    def features(self) -> int:
        """Output features in a tile."""
        return self.warpgroups * self.own_panels * PANEL_ROWS

    @property
    def token_rows(self) -> bool:
        """Whether tokens, and not features, are the rows of the matrix instruction."""
        return False

    @property
    def can_split(self) -> bool:
        """Whether `splits` may exceed 1."""
        return self.sharers == 1 and not self.token_rows

    @property
    def columns(self) -> int:
        """Columns of the matrix instruction."""
        return self.features // self.own_panels if self.token_rows else self.tokens

    @property
    def _register_rows(self) -> bool:
        """Whether the instruction reads its rows from registers."""
        return not self.takes_fp8 or (self.token_rows and self.own_panels > 1)

    @property
    def staged(self) -> bool:
        """Whether results leave through shared memory, so that the next tile need not wait."""
        return self.tokens > 64

    @property
    def stored_rows(self) -> int:
        """Tokens that leave shared memory in one copy."""
        return TILE_ROWS if self.token_rows else self.tokens

    def clusters_across(self, n: int) -> int:
        """Return how many clusters of `sharers` blocks cover `n` features."""
        return -(-n // (self.features * self.sharers))

    def resident_clusters(self, processors: int) -> int:
        """Return how many such clusters run at once."""
        return processors * self.blocks // self.sharers

    def warps(self, loaders: int) -> int:
        """Return a block's warps. Many sums need the registers of a whole warpgroup of loaders."""
        held = self.columns * (self.own_panels + self.takes_fp8) * self.warpgroups
        return 4 * self.warpgroups + (4 if held > 384 else loaders)

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a block."""
        return _SHARED_BYTES_PER_SM // self.blocks - _RESERVED_BYTES_PER_BLOCK

    def _product(self, problem: Problem) -> str:
        """Return the instruction from its k on. `$i` is the i-th operand after the sums."""
        element = CPP_TYPES[problem.dtype]
        return f"k16.f32.{element}.{element} SUMS, {{$0, $1, $2, $3}}, $4, add, 1, 1, 0"

    def _instruction(self, problem: Problem, width: int) -> str:
        """Return an entry of the macro EACH_WIDTH: the width, the text, and the sums."""
        sums, product = range(width // 2), self._product(problem)
        text = (
            f"{{ .reg .pred add; setp.ne.u32 add, ${product.count('$')}, 0; "
            f"wgmma.mma_async.sync.aligned.m64n{width}{product}; }}"
        ).replace("SUMS", f"{{{','.join(f'%{i}' for i in sums)}}}")
        text = re.sub(r"\$(\d)", lambda operand: f"%{len(sums) + int(operand[1])}", text)
        registers = ",".join(f'"+f"(sum[{i}])' for i in sums)
        return f'X({width}, "{text}", {registers})'

    def macros(self, problem: Problem, loaders: int, narrower: Sequence[int] = ()) -> Macros:
        """Return the sizes, and the instruction for all columns and for each `narrower` width."""
        widths = (*narrower, self.columns)
        return {
            "TOKENS": self.tokens,
            "COLUMNS": self.columns,
            "TOKEN_ROWS": int(self.token_rows),
            "REGISTER_ROWS": int(self._register_rows),
            "FP8_TOKENS": int(self.takes_fp8),
            "WARPGROUPS": self.warpgroups,
            "OWN_PANELS": self.own_panels,
            "CHUNKS": problem.step_chunks(self.chunks),
            "BLOCKS": self.blocks,
            "SHARERS": self.sharers,
            "STAGED": int(self.staged),
            "THREADS": 32 * self.warps(loaders),
            "SHARED_BYTES": self.shared_bytes,
            "EACH_WIDTH(X)": " ".join(self._instruction(problem, width) for width in widths),
            "SMALL_SCALES": int(problem.small_scales and not problem.exceeds_dtype),
            "EXPANDED": 0,
            "GATED": int(problem.glu is not None),
            "ALTERNATING": int(problem.alternating),
        }

    def build(self, source: str, problem: Problem, macros: Macros) -> bytes:
        """Return the binary of a kernel around this tile."""
        binary = compile_kernel(source, problem, {**macros, "OVERLAP": 1})
        if _is_sound(binary):
            return binary
        return compile_kernel(source, problem, {**macros, "OVERLAP": 0})

    def compile(self, problem: Problem) -> bytes:
        """Build the linear layer's binary."""
        return self.build("wgmma.cu", problem, self.macros(problem, _LOADERS))

    def _band_tokens(self, problem: Problem) -> int:
        return _BAND_BYTES // (2 * problem.k)

    def _operands(self, x: Any, y: Tensor, results: int) -> tuple[object, ...]:
        """Return the arguments that describe x and y, in which a panel has `results` columns."""
        x_map = _matrix_map(x, self.tokens // self.sharers, CHUNK_K)
        return x_map, _matrix_map(y, self.tokens, results) if self.staged else x_map

    def load(self, problem: Problem) -> Launch:
        """Put the binary on the current device."""
        binary, target = self.compile(problem), problem.target
        arguments = self._x_arguments | _ARGUMENTS
        block = self.warps(_LOADERS), self.shared_bytes
        function = Function("wgmma", binary, target, arguments, *block)
        feature_tiles = self.clusters_across(problem.n)
        resident = self.resident_clusters(target.processors)
        band = max(1, self._band_tokens(problem) // self.tokens)
        splits = min(self.splits, problem.chunks // problem.step_chunks(self.chunks))
        results = PANEL_ROWS // 2 if problem.glu else PANEL_ROWS

        def launch(x: Any, weight: PreshuffledWeight, bias: Tensor | None, y: Tensor) -> None:
            m = y.shape[0]
            tiles = -(-m // self.tokens) * feature_tiles
            pointers = map(address, (weight.words, weight.scales, weight.zeros, bias, y))
            sizes = (m, weight.n, problem.chunks, splits, band)
            clusters = tiles if splits > 1 else min(tiles, resident)
            operands = self._operands(x, y, results)
            function(clusters, splits * self.sharers, *operands, *pointers, *sizes)

        return launch


@dataclass(frozen=True)
class Fp8Wgmma(Wgmma):
    """The same kernel for fp8 x. Given `panels` of features, the warpgroups own tokens instead."""

    name: ClassVar[str] = "hopper-fp8"
    takes_fp8: ClassVar[bool] = True
    _x_arguments: ClassVar[dict[str, str]] = dict.fromkeys(("x_words", "x_scales"), POINTER)

    panels: int = 0

    @property
    def features(self) -> int:
        """Output features in a tile."""
        return self.panels * PANEL_ROWS or super().features

    @property
    def token_rows(self) -> bool:
        """Whether tokens, and not features, are the rows of the matrix instruction."""
        return self.panels > 0

    def _product(self, problem: Problem) -> str:
        assert problem.fp8_tokens
        elements = [CPP_TYPES[problem.element], CPP_TYPES[problem.fp8_tokens.element]]
        rows, columns = reversed(elements) if self.token_rows else elements
        if self._register_rows:
            return f"k32.f32.{rows}.{columns} SUMS, {{$0, $1, $2, $3}}, $4, add, 1, 1"
        return f"k32.f32.{rows}.{columns} SUMS, $0, $1, add, 1, 1"

    def macros(self, problem: Problem, loaders: int, narrower: Sequence[int] = ()) -> Macros:
        """Add the form of x."""
        assert problem.fp8_tokens
        return {**super().macros(problem, loaders, narrower), "X_GROUP": problem.fp8_tokens.group}

    def build(self, source: str, problem: Problem, macros: Macros) -> bytes:
        """No product outlasts its step, which `hazards.py` is about."""
        return compile_kernel(source, problem, macros)

    def _band_tokens(self, problem: Problem) -> int:
        """A weight is as large as a token here, so one wave's tiles should be near a square."""
        return max(1024, 2 * _BAND_BYTES // problem.k)

    def _operands(self, x: Any, y: Tensor, results: int) -> tuple[object, ...]:
        return x.words.data_ptr(), x.scales.data_ptr(), _matrix_map(y, self.stored_rows, results)
