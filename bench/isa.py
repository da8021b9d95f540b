"""Static figures of each kernel for an AMD target. They need no GPU, and are not timings."""

import argparse
import json
import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_ckq.backends.base import Fp8Tokens, Kernel, Problem
from vllm_ckq.backends.hip.clang import CodeObject
from vllm_ckq.backends.hip.compiler import CPP_TYPES
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.triton.compiler import POINTERS, build
from vllm_ckq.backends.triton.mx_gemm import ExpandedMxGemm, Expander, MxGemm, bf16_terms
from vllm_ckq.layouts.orders import has_mfma
from vllm_ckq.ops import mx_plan
from vllm_ckq.ops.choice import mx_tiles
from vllm_ckq.ops.tuning import distinct, timed_options
from vllm_ckq.target import Target
from vllm_ckq.weight import E2M1, E8M0, INT4, MX_GROUP, MX_LARGEST

_WMMA_CYCLES = 32
_WEIGHTS_PER_LANE_AND_CHUNK = 128  # at one token: two rows of 64


def assembly_of(built: Any) -> str:
    """Return the text of a C++ or Triton kernel."""
    return str(built.assembly if isinstance(built, CodeObject) else built.asm["amdgcn"])


def main_loop(assembly: str) -> list[str]:
    """Return the mnemonics of the loop that holds the most products."""
    loops: defaultdict[str, str] = defaultdict(str)
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.)", assembly, flags=re.MULTILINE):
        if member := re.search(r"in Loop: Header=(\w+)|\A\.L(\w+):(?s:.*?)Loop Header", block):
            loops[member[1] or member[2]] += block
    body = max(
        ["", *loops.values()], key=lambda loop: len(re.findall(r"v_(?:wmma|mfma|dot2)", loop))
    )
    return re.findall(r"^\s+([a-z]\w+)", body, re.MULTILINE)


def figures(name: str, assembly: str) -> dict[str, Any]:
    """Return what the compiler's text says of a kernel."""

    def number(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, assembly)))

    loop = main_loop(assembly)
    products = [mnemonic for mnemonic in loop if mnemonic.startswith(("v_wmma", "v_mfma"))]
    valu = sum(mnemonic.startswith("v_") for mnemonic in loop) - len(products)
    found: dict[str, Any] = {
        "kernel": name,
        "spills": number(r"\.[vs]gpr_spill_count: +(\d+)"),
        "registers": number(r"\.vgpr_count: +(\d+)"),
        "occupancy": number(r"; Occupancy: (\d+)"),
        "valu": valu,
    }
    if products and products[0].startswith("v_wmma"):
        found["alu_ceiling"] = round(1 / (1 + valu / (_WMMA_CYCLES * len(products))), 3)
    elif products:
        found["valu_per_mfma"] = round(valu / len(products), 1)
        found["lds_accesses"] = sum(mnemonic.startswith("ds_") for mnemonic in loop)
    return found


def _form(problem: Problem) -> str:
    dtype = str(problem.dtype).removeprefix("torch.")
    by = f" by {CPP_TYPES[problem.fp8_tokens.element]}" if problem.fp8_tokens else ""
    if problem.is_mx:
        kind = "mxfp4" if problem.element == E2M1 else "mxfp8"
        return f"{dtype} {kind} {CPP_TYPES[problem.element]}{by}"
    if problem.element != INT4:
        return (
            f"{dtype} fp8 g{problem.group} scales by {'row' if problem.scale_rows == 1 else 'tile'}"
        )
    return f"{dtype} g{problem.group} {'asymmetric' if problem.has_zeros else 'symmetric'}{by}"


def report(problem: Problem, kernel: Kernel | MxGemm) -> dict[str, Any]:
    """Compile one kernel, and return its figures."""
    found = figures(f"{kernel} {_form(problem)}", assembly_of(kernel.compile(problem)))
    valu = found.pop("valu")
    if isinstance(kernel, Decode):
        found.pop("alu_ceiling", None)
        if kernel.tokens == 1:
            weights = _WEIGHTS_PER_LANE_AND_CHUNK * problem.step_chunks(kernel.chunks)
            found["valu_per_weight"] = round(valu / weights, 2)
    if isinstance(kernel, ExpandedMxGemm):
        found["kernel"] += ", after its Expanders"
        if bf16_terms(problem) > 1:
            found["kernel"] += ", with twice the products"
    return found


def expander_report(problem: Problem, expander: Expander) -> dict[str, Any]:
    """Return the figures of a pass ahead of a product. It has no loop, so all its VALU count."""
    built = expander.compile(problem)
    assembly, lanes = assembly_of(built), built.metadata.num_warps * built.metadata.warp_size
    found = figures(f"{expander} {_form(problem)}", assembly)
    del found["valu"]
    valu = len(re.findall(r"^\s+v_", assembly, re.MULTILINE))
    values = expander.rows * expander.groups * MX_GROUP
    return found | {"valu_per_weight": round(valu * lanes / values, 2)}


def stock_report(problem: Problem) -> dict[str, Any]:
    """Return the figures of vLLM's Triton kernel for RDNA, with its long-prompt gfx1151 tile."""
    from vllm.model_executor.kernels.linear.mixed_precision import rdna_hybrid_w4a16 as stock

    shape = (3968, problem.n, problem.k, problem.group, problem.dtype, problem.has_zeros)
    *tile, warps, stages, packed = stock._select_skinny_gfx1151_config(*shape)
    element = POINTERS[problem.dtype]
    types = (element, "*i32", element, "*i32", element, element, *["i32"] * 9)
    constants = (8, problem.has_zeros, packed, False, *tile)
    kernel = stock._triton_w4a16_skinny_fmt_kernel
    built = build(kernel, problem, types, (16,) * len(types), constants, warps, stages or 2, True)
    return figures(f"vLLM's Triton kernel {tile} {_form(problem)}", assembly_of(built))


@triton.jit
def _contiguous(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    block: tl.tensor,
    groups: tl.tensor,
    STOCK: tl.constexpr,
) -> None:
    """Fix the unit strides, as Triton's JIT does, and the tile that vLLM uses on an untuned GPU."""
    STOCK(
        x, w, y, x_scales, w_scales, m, n, k, block, block,
        k, 1, 1, k, n, 1, groups, 1, 1, groups,
        64, 128, 128, 32, False, False, False,
    )  # fmt: skip


def stock_fp8_report(problem: Problem) -> dict[str, Any]:
    """Return the figures of vLLM's Triton kernel for blocks of 128 x 128."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils as stock

    fp8 = "*fp8e4b8" if problem.target.fnuz else "*fp8e4nv"
    types = (fp8, fp8, POINTERS[problem.dtype], "*fp32", "*fp32", *["i32"] * 5)
    constants = (stock._w8a8_triton_block_scaled_mm,)
    built = build(_contiguous, problem, types, (16,) * len(types), constants, 4, 2, True)
    return figures(f"vLLM's Triton kernel [64, 128, 128] {_form(problem)}", assembly_of(built))


def shipped(problem: Problem) -> list[Kernel]:
    """Return every candidate, leaving out those that share another's binary."""
    every = distinct(timed_options(problem, "auto"))
    return [kernel for kernel in every if not getattr(kernel, "repack", False)]


def shipped_plain(problem: Problem) -> list[MxGemm]:
    """Return every candidate of `mx_matmul`."""
    return distinct({m: mx_tiles(problem, "auto", m) for m in mx_plan.TIMED_TOKENS})


def shipped_expanders(problem: Problem) -> list[Expander]:
    """Return the passes that those candidates run first."""
    tiles = [kernel for kernel in shipped_plain(problem) if isinstance(kernel, ExpandedMxGemm)]
    return list(dict.fromkeys(e for tile in tiles for e in tile.expanders(problem) if e))


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx1151")
    parser.add_argument("--dequant", choices=["unbiased", "truncate", "nearest"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    target = Target(options.arch)
    dequant = options.dequant or target.default_dequant
    problems = [
        Problem(target, dtype, dtype, zeros, group, 4096, 4096, dequant)
        for dtype in (torch.bfloat16, torch.float16)
        for zeros in (False, True)
        for group in (128, 32)
    ]
    e4m3 = torch.float8_e4m3fn
    tokens = Fp8Tokens(e4m3, 128, "dynamic")
    fp8 = [
        Problem(target, dtype, torch.float32, False, 128, 4096, 4096, dequant, e4m3, rows, tokens)
        for dtype in (torch.bfloat16, torch.float16)
        for rows in (64, 1)
    ]
    mx = [
        Problem(target, dtype, E8M0, False, MX_GROUP, 4096, 4096, element=element)
        for dtype in (torch.bfloat16, torch.float16)
        for element in MX_LARGEST
    ]
    plain = [
        replace(mx[0], element=b, fp8_tokens=Fp8Tokens(a, MX_GROUP, "given") if a else None)
        for a, b in ((E2M1, E2M1), (e4m3, e4m3), (e4m3, E2M1), (None, E2M1), (None, e4m3))
    ]
    plain += [replace(p, dtype=torch.float16) for p in plain if not p.fp8_tokens]
    narrow = [replace(p, fp8_tokens=tokens) for p in (problems[0], problems[2], mx[0])]
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(report, p, k) for p in problems + fp8 + mx for k in shipped(p)]
        jobs += [pool.submit(report, p, k) for p in narrow for k in shipped(p) if k.takes_fp8]
        jobs += [pool.submit(report, p, k) for p in plain for k in shipped_plain(p)]
        jobs += [pool.submit(expander_report, p, e) for p in plain for e in shipped_expanders(p)]
    rows = [job.result() for job in jobs]
    if options.json:
        print(json.dumps(rows, indent=1))
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or, with no GPU, vLLM turns its Triton kernels off
    rows.append(stock_fp8_report(fp8[0]))
    if target.rdna:
        rows += [stock_report(problem) for problem in problems if problem.group == 128]
    loop = (
        ("valu_per_mfma", "lds_accesses")
        if has_mfma(target)
        else ("alu_ceiling", "valu_per_weight")
    )
    columns = ("spills", "registers", "occupancy", *loop)
    print(*columns, "kernel")
    for row in rows:
        print(*(f"{row.get(column, ''):>{len(column)}}" for column in columns), row["kernel"])


if __name__ == "__main__":
    main()
