"""Each shipped kernel by itself, whether or not the choosing rule would pick it."""

import dataclasses
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from triton import JITFunction

from bench import isa
from tests.cases import assert_right, exact, random_fp8, random_mx, random_weight
from vllm_ckq import preshuffle
from vllm_ckq.backends.base import Fp8Tokens, Problem
from vllm_ckq.backends.hazards import find_in_listing, overwritten_operands
from vllm_ckq.backends.hip import wgmma
from vllm_ckq.backends.hip.decode import Decode
from vllm_ckq.backends.hip.wgmma import Wgmma
from vllm_ckq.backends.triton import routing
from vllm_ckq.backends.triton.compiler import build
from vllm_ckq.layouts import WHOLE_ROW, stored_group
from vllm_ckq.ops import hopper
from vllm_ckq.ops.bind import bind
from vllm_ckq.ops.choice import choose
from vllm_ckq.ops.hopper_kernels import (
    FP8_BY_FP8_KERNELS,
    FP8_WEIGHT_KERNELS,
    INT4_KERNELS,
    MXFP8_KERNELS,
    kernels_for,
)
from vllm_ckq.ops.plan import kernel_table
from vllm_ckq.ops.trial import on_fp8_grid
from vllm_ckq.target import Target

BF16, FP16 = torch.bfloat16, torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_KERNELS = FP8_WEIGHT_KERNELS + FP8_BY_FP8_KERNELS
AMD = [
    f"gfx{name}"
    for name in (1030, 1100, 1101, 1103, 1150, 1151, 1170, 1200, 1201, 1250, "90a", 942, 950)
]


def problem_for(arch, dtype=BF16, scale_dtype=BF16, zeros=False, group=128, n=4096, k=4096):
    return Problem(Target(arch, 132), dtype, scale_dtype, zeros, stored_group(group, k), n, k)


def fp8_problem(arch, scale_rows=64, x_group=128, source="dynamic", **more):
    tokens = x_group and Fp8Tokens(E4M3, x_group, source)
    problem = problem_for(arch, scale_dtype=torch.float32, **more)
    return dataclasses.replace(problem, element=E4M3, scale_rows=scale_rows, fp8_tokens=tokens)


def dump(binary, flag, folder):
    (path := folder / "kernel.cubin").write_bytes(binary)
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, path], text=True)


@pytest.mark.parametrize("kernel", INT4_KERNELS, ids=repr)
def test_hopper_kernels_neither_spill_nor_serialize(kernel, tmp_path):
    binary = kernel.compile(problem_for("sm90"))
    assert "STACK:0 " in dump(binary, "-res-usage", tmp_path)
    if isinstance(kernel, Wgmma):
        # When ptxas cannot prove the pipeline safe, it silently waits after every instruction.
        products = re.findall(r"HGMMA.*", dump(binary, "-sass", tmp_path))
        assert 0 < sum("gsb0" in line for line in products) <= len(products) / 2
        assert "DEPBAR.LE gsb0, 0x1" in dump(binary, "-sass", tmp_path)


@pytest.mark.parametrize(
    "problem",
    [
        fp8_problem("sm90"),
        fp8_problem("sm90", x_group=None),
        fp8_problem("sm90", 1, 64, "given"),
        fp8_problem("sm90", 1, WHOLE_ROW, "given", group=4096),
    ],
    ids=["blocks", "16-bit-x", "groups", "rows"],
)
def test_hopper_fp8_kernels_neither_spill_nor_serialize(problem, tmp_path):
    kernels = kernels_for(problem)
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(lambda kernel: kernel.compile(problem), kernels))
    for kernel, binary in zip(kernels, binaries, strict=True):
        assert "STACK:0 " in dump(binary, "-res-usage", tmp_path), kernel
        if kernel.takes_fp8:
            products = re.findall(r"QGMMA.*", dump(binary, "-sass", tmp_path))
            assert 0 < sum("gsb0" in line for line in products) <= len(products) / 2, kernel
            assert not kernel.token_rows or overwritten_operands(binary) == [], kernel


LOOP = """
.L_x_0:
    /*0000*/    {first} ;
    /*0010*/    HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0 ;
    /*0020*/    WARPGROUP.DEPBAR.LE gsb0, {pending} ;
    /*0030*/    @P0 BRA `(.L_x_0) ;
    /*0040*/    EXIT ;
"""


@pytest.mark.parametrize(
    ("first", "pending", "hazard"),
    [
        ("FMUL R43, R1, R2", "0x1", True),
        ("LDS.128 R38, [R2]", "0x1", True),
        ("FMUL R43, R1, R2", "0x0", False),
        ("FMUL R44, R40, R41", "0x1", False),
    ],
)
def test_an_operand_overwritten_around_a_loop_is_found(first, pending, hazard):
    assert find_in_listing(LOOP.format(first=first, pending=pending)) == [first] * hazard


def test_a_miscompiled_kernel_is_rebuilt_without_overlap(monkeypatch, tmp_path):
    monkeypatch.setattr(wgmma, "_is_sound", lambda binary: False)
    binary = INT4_KERNELS[-1].compile(problem_for("sm90"))
    assert "DEPBAR.LE gsb0, 0x1" not in dump(binary, "-sass", tmp_path)


@pytest.mark.parametrize("form", [(BF16, BF16, False, 128), (FP16, BF16, True, 32)], ids=str)
def test_triton_on_hopper_overwrites_no_operand(form):
    problem = problem_for("sm90", *form)
    for _, kernel in kernel_table(problem, "triton"):
        assert overwritten_operands(kernel.compile(problem).kernel) == []


def test_threads_that_compile_never_parse_at_the_same_time(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    parse, inside, crowds = JITFunction.parse, [], []

    def slow_parse(function):
        inside.append(function)
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.pop()
        return parse(function)

    monkeypatch.setattr(JITFunction, "parse", slow_parse)
    # New functions are parsed twice: for their hash, and for their code.
    kernels = [JITFunction(routing.sum_slots.fn) for _ in range(4)]
    signature = ("*i32", "*fp32", "*bf16", "*bf16", "i32"), (1,) * 5, (1, True, 32, False), 1, 1
    with ThreadPoolExecutor(len(kernels)) as pool:
        list(pool.map(lambda kernel: build(kernel, problem_for("sm80"), *signature), kernels))
    assert set(crowds) == {1}


@pytest.mark.parametrize(
    "form",
    [(FP16, FP16, True, 32), (BF16, FP16, True, 64), (FP16, torch.float32, True, 16)],
    ids=str,
)
def test_hopper_kernels_build_for_other_formats(form):
    problem = problem_for("sm90", *form, k=3072)
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(lambda kernel: kernel.compile(problem), INT4_KERNELS)
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)


@pytest.mark.parametrize("arch", ["sm75", "sm80", "sm89", "sm100", "sm120", *AMD])
def test_every_architecture_gets_kernels_that_build(arch):
    dtype = FP16 if arch == "sm75" else BF16
    problem = problem_for(arch, dtype, FP16, zeros=True)
    for _, kernel in kernel_table(problem, "auto"):
        built = kernel.compile(problem)
        if not isinstance(built, bytes):
            kibibytes = 99 if problem.target.sm >= 80 else 160 if arch == "gfx950" else 64
            assert built.metadata.shared <= kibibytes * 1024
            assert problem.target.sm or isa.figures("", built.asm["amdgcn"])["spills"] == 0
            built = built.kernel
        assert built.startswith(b"\x7fELF")


def test_an_unknown_gpu_gets_the_portable_kernel():
    assert {kernel.name for _, kernel in kernel_table(problem_for("gfx9999"), "auto")} == {"triton"}


@given(
    arch=st.sampled_from(["sm80", "sm90"]),
    m=st.integers(1, 40) | st.integers(1, 40000),
    n=st.integers(1, 8000).map(lambda n: 8 * n),
    k=st.integers(1, 30000),
    group=st.sampled_from([32, 96, 128, 192, 10**6]),
    kind=st.sampled_from(["int4", "16-bit x", "dynamic", "given"]),
)
@settings(max_examples=400)
def test_the_chosen_kernel_can_do_the_job(arch, m, n, k, group, kind):
    sizes = {"group": 128 if kind == "given" else group, "n": n, "k": k}
    problem = (
        problem_for(arch, **sizes)
        if kind == "int4"
        else fp8_problem(arch, x_group=None if kind == "16-bit x" else 128, source=kind, **sizes)
    )
    kernel = choose(problem, "auto", m)
    if kernel.takes_fp8:
        assert problem.fp8_tokens
        assert problem.group % 64 == 0
    else:
        assert kind != "given"
    if isinstance(kernel, Decode):
        assert m <= kernel.tokens
    if isinstance(kernel, Wgmma):
        assert arch == "sm90"
        assert kernel.splits <= problem.chunks // problem.step_chunks(kernel.chunks)


def test_a_long_product_that_would_leave_room_is_split():
    kernels = [k for k in hopper.options(problem_for("sm90", n=24576), 16) if isinstance(k, Wgmma)]
    assert {kernel.splits for kernel in kernels if kernel.features == 192} == {2}


def check_hopper_kernel(kernel, weight, dtype, fp8_tokens=None):
    if Target.of(torch.device("cuda")).sm != 90:
        pytest.skip("needs Hopper")
    if isinstance(kernel, Decode):
        runs = [(kernel, kernel.tokens), (kernel, kernel.tokens - 1)]
    else:  # The first has more tiles than the GPU holds at once; the last tile is always ragged.
        runs = [(kernel, 40 * kernel.tokens - 3), (kernel, kernel.tokens + 5)]
        runs += [
            (dataclasses.replace(kernel, splits=s), kernel.tokens + 5)
            for s in (2, 3, 8)
            if kernel.can_split
        ]
    (n, k), shuffled, dense = weight.shape, preshuffle(weight), exact(weight)
    bias = torch.randn(n, device="cuda").to(dtype)
    for version, m in runs:
        call = bind(version, Problem.of(shuffled, dtype, "auto", fp8_tokens))
        x = torch.randn(m, k, device="cuda").to(dtype)
        x = on_fp8_grid(x) if kernel.takes_fp8 else x
        ys = x.new_full((10, m + 1, n), torch.nan)
        for y in ys:
            call(x, None, shuffled, bias, y[:m])
        assert_right(ys[0, :m], x, dense, bias, kernel.takes_fp8)
        assert (ys[:, :m] == ys[0, :m]).all()
        assert ys[:, m].isnan().all(), "it wrote past the last token"


each_loop_edge = pytest.mark.parametrize(
    "k", [64, 2880, 8192], ids=["one-step", "odd-steps", "many-laps"]
)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", INT4_KERNELS, ids=repr)
@pytest.mark.parametrize(("dtype", "group", "zeros"), [(BF16, 128, False), (FP16, 32, True)])
@each_loop_edge
def test_each_hopper_int4_kernel_is_right_and_repeats(kernel, dtype, group, zeros, k):
    check_hopper_kernel(kernel, random_weight(1096, k, group, zeros, dtype, "cuda"), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", FP8_KERNELS, ids=repr)
@pytest.mark.parametrize(
    ("k", "block", "x_group", "dtype", "element"),
    [
        (8192, (128, 128), 128, BF16, E4M3),
        (2880, (32, 128), 64, FP16, E4M3),
        (3072, (1, 128), 256, FP16, E5M2),
        (3072, (1, None), WHOLE_ROW, BF16, E5M2),
        (64, (None, None), WHOLE_ROW, BF16, E4M3),
    ],
)
def test_each_hopper_fp8_kernel_is_right_and_repeats(kernel, k, block, x_group, dtype, element):
    """Tiles are 64 to 192 features by 64 to 256 k, so blocks are both narrower and wider."""
    weight = random_fp8(1096, k, block, element, "cuda")
    check_hopper_kernel(kernel, weight, dtype, Fp8Tokens(E4M3, x_group, "dynamic"))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", MXFP8_KERNELS, ids=repr)
@pytest.mark.parametrize("k", [2880, 8192])
def test_each_hopper_mxfp8_kernel_is_right_and_repeats(kernel, k):
    check_hopper_kernel(kernel, random_mx(1096, k, E4M3, "cuda"), BF16)
