"""Host side of `mx_kernel.py`."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT, Problem
from vllm_ckq.backends.triton.compiler import POINTERS, build, on_device
from vllm_ckq.backends.triton.dense import row_stride
from vllm_ckq.backends.triton.gemm import TritonTile
from vllm_ckq.backends.triton.mx_kernel import expand, mx_gemm, sum_parts
from vllm_ckq.backends.triton.spec import Spec
from vllm_ckq.weight import E2M1, MX_GROUP, QuantizedWeight

Operand = Tensor | QuantizedWeight
MxLaunch = Callable[[Operand, Operand, Tensor | None, Tensor, int | None], None]
"""Called with A, B, the bias, C and the parts of K if the caller sets them, it fills C.

Rows of values start on 16 bytes, and scales are contiguous. C and the bias are padded to 8 values.
"""

_Slabs = Callable[[Operand], Iterator[tuple[int, Operand]]]
"""Yields each slab's first row, and its values in bf16, which the next slab overwrites."""

_ELEMENTS = {E2M1: "e2m1", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_PIECE_BYTES, _SUM_STEP = 16, 1024
_LEAST_PART, _MOST_PARTS = 512, 16
_TEMPORARY_BYTES = 2**27


@dataclass(frozen=True)
class MxSpec:
    """The kernel's compile-time argument. Fields that `Spec` has too mean the same.

    Attributes:
        a_element, b_element: "e2m1", "e4m3" or "e5m2". A 16-bit operand has "".
        groups: groups in a step along K.
        ways: waves that share a step, each with one group and its own sums.
        scaled_unit: whether the matrix unit applies the scales.
    """

    a_element: str
    b_element: str
    tokens: int
    features: int
    groups: int
    ways: int
    scaled_unit: bool
    converts_fp8: bool
    matrix_unit: bool
    fnuz: bool = False
    two_terms: bool = False


def _converts_fp8(problem: Problem) -> bool:
    """A checkpoint may hold negative zero, which a fnuz instruction would read as NaN."""
    return Spec.of(problem).converts_fp8 and not problem.target.fnuz


def _stored(matrix: Operand) -> tuple[Tensor, Tensor]:
    """Return the bytes of its values and scales. A tensor stands in for the scales it lacks."""
    values, scales = (matrix,) * 2 if isinstance(matrix, Tensor) else (matrix.values, matrix.scales)
    return values.view(torch.uint8), scales.view(torch.uint8)


def _pieces(rows: Tensor) -> int:
    return rows.stride(0) * rows.element_size() // _PIECE_BYTES


@dataclass(frozen=True)
class MxGemm(TritonTile):
    """A tile of A * B^T. Its problem's weight is B, and its `fp8_tokens` describe an MX A.

    With `split`, each wave takes its own group of a step. With `scaled_groups`, a step has that
    many, and they go to a scaled matrix unit.
    """

    scaled_groups: int = 0

    def spec(self, problem: Problem) -> MxSpec:
        """Return the kernel's compile-time argument."""
        form, ways = problem.fp8_tokens, self.warps if self.split else 1
        return MxSpec(
            _ELEMENTS[form.element] if form else "",
            _ELEMENTS[problem.element],
            self.tokens,
            self.features,
            self.scaled_groups or ways,
            ways,
            self.scaled_groups > 0,
            _converts_fp8(problem),
            Spec.of(problem).matrix_unit,
        )

    def compile(self, problem: Problem) -> Any:
        """Build the product."""
        out = POINTERS[problem.dtype]
        types = ("*u8",) * 4 + (out, out, "*fp32") + ("i64",) * 3 + ("i32",) * 5
        multiples = (16, 1, 16, 1, 16, 16, 16, 1, 1, ALIGNMENT) + (1,) * 5
        return self.build(mx_gemm, problem, types, multiples)

    def parts(self, processors: int, m: int, n: int, k: int) -> int:
        """Return how many parts of K give each processor two programs, if K is long enough."""
        tiles = -(-m // self.tokens) * -(-n // self.features)
        return max(1, min(2 * processors // tiles, k // _LEAST_PART, _MOST_PARTS))

    def load(self, problem: Problem) -> MxLaunch:
        """Put the binaries on the current device."""
        product, spec = on_device(self.compile(problem)), self.spec(problem)
        out = POINTERS[problem.dtype]
        types = ("*fp32", out, out, "i64", "i64", "i32", "i32", "i32")
        multiples = (16, 16, 16, ALIGNMENT, ALIGNMENT, ALIGNMENT, 1, 1)
        summer = on_device(build(sum_parts, problem, types, multiples, (_SUM_STEP,), 4, 1))

        def launch(
            a: Operand, b: Operand, bias: Tensor | None, c: Tensor, splits: int | None
        ) -> None:
            (m, width), (n, k), groups = c.shape, b.shape, b.shape[1] // MX_GROUP
            splits = splits or self.parts(problem.target.processors, m, n, k)
            splits = min(splits, -(-groups // spec.groups))
            left, right = _stored(a), _stored(b)
            # A tensor that is never read has another in its place.
            parts = c.new_empty(splits, m, width, dtype=torch.float32) if splits > 1 else c
            output, last = (c if bias is None else bias, c), (splits, int(bias is not None))
            sizes = _pieces(left[0]), _pieces(right[0]), c.stride(0), m, n, groups
            tiles = -(-m // self.tokens) * -(-n // self.features)
            product[tiles, splits, 1](*left, *right, *output, parts, *sizes, *last, spec)
            if splits > 1:
                grid = m, -(-width // _SUM_STEP), 1
                summer[grid](parts, *output, c.stride(0), m * width, width, *last, _SUM_STEP)

        return launch


def bf16_terms(problem: Problem) -> int:
    """Return how many bf16 values add up to one of A's. Each takes its own product."""
    return 2 if problem.exceeds_dtype and not problem.fp8_tokens else 1


@dataclass(frozen=True)
class Expander:
    """Writes an operand of `element` in bf16. A program takes `rows` rows of `groups` groups."""

    element: str
    rows: int = 8
    groups: int = 16

    def _constants(self, problem: Problem) -> tuple[Hashable, ...]:
        converts, two_terms = _converts_fp8(problem), bf16_terms(problem) == 2
        spec = MxSpec("", "", 0, 0, 1, 1, False, converts, False, two_terms=two_terms)
        return self.element, self.rows, self.groups, spec

    def compile(self, problem: Problem) -> Any:
        """Build the binary."""
        types, multiples = ("*u8", "*u8", "*bf16", "i64", "i64", "i32", "i32"), (16, 1, 16, 1, 1)
        return build(expand, problem, types, (*multiples, 1, 1), self._constants(problem), 4, 1)

    def load(self, problem: Problem, tile: int) -> _Slabs:
        """Put the binary on the current device. Slabs are whole tiles of `tile` rows."""
        kernel, constants = on_device(self.compile(problem)), self._constants(problem)

        def slabs(matrix: Operand) -> Iterator[tuple[int, Tensor]]:
            (values, scales), (rows, k) = _stored(matrix), matrix.shape
            width, groups = bf16_terms(problem) * k, k // MX_GROUP
            stride = row_stride(width)
            tiles, most = -(-rows // tile), max(1, _TEMPORARY_BYTES // (2 * stride * tile))
            count = -(-tiles // most)
            height = min(rows, -(-tiles // count) * tile)
            dense = values.new_empty(height, stride, dtype=torch.bfloat16)
            for first in range(0, rows, height):
                slab = dense[: rows - first, :width]
                programs = -(-len(slab) // self.rows) * -(-groups // self.groups)
                sizes = _pieces(values), _pieces(dense), len(slab), groups
                kernel[programs, 1, 1](values[first:], scales[first:], dense, *sizes, *constants)
                yield first, slab

        return slabs


def _in_place(matrix: Operand) -> Iterator[tuple[int, Operand]]:
    yield 0, matrix


@dataclass(frozen=True)
class ExpandedMxGemm(MxGemm):
    """Expands the operands into bf16 temporaries, and multiplies those, `groups` groups a step.

    A bf16 A is read in place. An operand that would pass `_TEMPORARY_BYTES` goes in slabs of rows.
    """

    groups: int = 1

    def spec(self, problem: Problem) -> MxSpec:
        """Return the product's compile-time argument."""
        return replace(super().spec(problem), a_element="", b_element="", groups=self.groups)

    def parts(self, processors: int, m: int, n: int, k: int) -> int:
        """One such program keeps a processor busy."""
        return super().parts(processors // 2, m, n, k)

    def expanders(self, problem: Problem) -> tuple[Expander | None, Expander]:
        """Return A's, if it needs one, and B's."""
        stored = super().spec(problem)
        in_place = not stored.a_element and problem.dtype == torch.bfloat16
        return None if in_place else Expander(stored.a_element), Expander(stored.b_element)

    def load(self, problem: Problem) -> MxLaunch:
        """Put the binaries on the current device."""
        multiply, (of_a, of_b) = super().load(problem), self.expanders(problem)
        a_slabs = of_a.load(problem, self.tokens) if of_a else _in_place
        b_slabs = of_b.load(problem, self.features)

        def launch(
            a: Operand, b: Operand, bias: Tensor | None, c: Tensor, splits: int | None
        ) -> None:
            for top, left in a_slabs(a):
                for first, right in b_slabs(b):
                    n = right.shape[0]
                    columns = slice(first, first + n + -n % ALIGNMENT)
                    block = c[top : top + left.shape[0], columns]
                    multiply(left, right, None if bias is None else bias[columns], block, splits)
                del right  # The next pass over B takes this memory again.

        return launch
