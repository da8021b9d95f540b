"""What each of the two fp8 preshuffles gains on Hopper: that of the values, and that of the scales.

It times the fp8 x fp8 kernel on Qwen3-8B's four layers, with either one undone.
"""

import argparse
import ctypes
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch import Tensor
from torch.nn.functional import pad

from bench import timing
from vllm_ckq import Preshuffled, PreshuffledWeight, preshuffle, quantize, unshuffle
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hip.tile import Macros
from vllm_ckq.backends.hip.wgmma import Fp8Wgmma
from vllm_ckq.layouts import PANEL_ROWS
from vllm_ckq.layouts.orders import ORDERS
from vllm_ckq.ops import hopper
from vllm_ckq.synthetic import MODELS, Fp8Format

SOURCE = Path(__file__).with_suffix(".cu").resolve()
TOKENS = (1, 16, 64, 256, 3968)
SIDES = {"both": (0, 0), "plain values": (1, 0), "plain scales": (0, 1), "neither": (1, 1)}
_COPIES, _ROUNDS = 2, 3


@dataclasses.dataclass(frozen=True)
class Undone(Fp8Wgmma):
    """The kernel, reading (values, scales) in plain order where `plain` says so."""

    plain: tuple[int, int] = (0, 0)
    block_rows: int = 1

    def build(self, source: str, problem: Problem, macros: Macros) -> bytes:
        """Build the binary."""
        if not any(self.plain):
            return super().build(source, problem, macros)
        own = {"PLAIN_VALUES": self.plain[0], "PLAIN_SCALES": self.plain[1]}
        own |= {"BLOCK_ROWS": self.block_rows, "CHECKSUM": zlib.crc32(SOURCE.read_bytes())}
        return super().build(str(SOURCE), problem, {**macros, **own})


def row_major(weight: PreshuffledWeight) -> Tensor:
    """Return a tensor map of a row-major copy, which follows it in memory.

    Inside each 64 x 64, rows and columns keep the kernel's order. That changes no address pattern,
    and lets the kernel's result be checked.
    """
    (n, k), header = weight.shape, 1024
    chunks = unshuffle(weight).values.view(torch.uint8).view(n // 64, 64, k // 64, 64)
    lines = dataclasses.replace(ORDERS["fp8"], swizzled=False).arrange(chunks.transpose(1, 2))
    memory = pad(lines.unflatten(2, (64, 64)).transpose(1, 2).flatten(), (header, 0))
    status, descriptor = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2,
        memory.data_ptr() + header,
        [cuda.cuuint64_t(k), cuda.cuuint64_t(n)],
        [cuda.cuuint64_t(k)],
        [cuda.cuuint32_t(128), cuda.cuuint32_t(PANEL_ROWS)],
        [cuda.cuuint32_t(1)] * 2,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"no tensor map: {status}")
    encoded = bytearray(ctypes.string_at(descriptor.getPtr(), 128))
    memory[:128] = torch.frombuffer(encoded, dtype=torch.uint8)
    return memory


class Layer:
    """One weight in each of the four forms."""

    def __init__(self, form: Fp8Format, n: int, k: int) -> None:
        self.plain = form.random_weight(n, k)
        weight = preshuffle(self.plain)
        tokens = Fp8Tokens(form.activations.dtype, form.block[1], "given")
        self.problem = Problem.of(weight, form.dtype, "auto", tokens)
        words = weight.words, row_major(weight)
        scales = weight.scales, pad(self.plain.scales, (0, 0, 0, 512))  # for tiles past the edge
        self.weights = {
            side: dataclasses.replace(weight, words=words[plain[0]], scales=scales[plain[1]])
            for side, plain in SIDES.items()
        }

    def kernel(self, side: str, m: int) -> Undone:
        """Return the product's choice, in the side's form."""
        chosen = dataclasses.asdict(hopper.choose(self.problem, m))
        return Undone(**chosen, plain=SIDES[side], block_rows=self.plain.block[0])


def time_sides(form: Fp8Format, layers: list[Layer], m: int) -> dict[str, float]:
    """Return each side's microseconds for the four layers, after checking its results."""
    inputs: list[Preshuffled] = [
        quantize(torch.randn(m, layer.problem.k, device="cuda").to(form.dtype), form.activations)
        for layer in layers
    ]
    held: dict[str, list[Callable[[], None]]] = {side: [] for side in SIDES}
    for side, calls in held.items():
        for layer, x in zip(layers, inputs, strict=True):
            y = torch.full((m, layer.problem.n), torch.nan, dtype=form.dtype, device="cuda")
            launch = layer.kernel(side, m).load(layer.problem)
            calls.append(functools.partial(launch, x, layer.weights[side], None, y))
            calls[-1]()
            timing.check(y, unshuffle(x).dequantize() @ layer.plain.dequantize().T, side)

    def run(side: str) -> None:
        for call in held[side]:
            call()

    graphs = {side: timing.capture(functools.partial(run, side)) for side in SIDES}
    times = timing.interleaved(graphs, _ROUNDS, timing.SETTLED_MILLISECONDS if m > 64 else 20)
    return {side: round(time / _COPIES, 1) for side, time in times.items()}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results/preshuffles.json"))
    options = parser.parse_args()
    timing.use_side_stream()
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    for block in ((128, 128), (1, 128)):
        form = Fp8Format(block)
        layers = [Layer(form, *shape) for shape in MODELS["Qwen3-8B"].linears() * _COPIES]
        with ThreadPoolExecutor() as pool:
            for layer, side, m in itertools.product(layers[:4], SIDES, TOKENS):
                pool.submit(layer.kernel(side, m).compile, layer.problem)
        for m in TOKENS:
            rows.append({"block": block, "tokens": m, "microseconds": time_sides(form, layers, m)})
            print(rows[-1], flush=True)
    timing.save(options.out, {"rows": rows})


if __name__ == "__main__":
    main()
