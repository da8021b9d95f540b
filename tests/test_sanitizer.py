"""NVIDIA's compute-sanitizer on each family of kernels."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.sanitized import FAMILIES
from vllm_ckq.target import Target

pytestmark = pytest.mark.gpu


def sanitize(tool, job):
    if not shutil.which("compute-sanitizer") or Target.of(torch.device("cuda")).sm != 90:
        pytest.skip("needs compute-sanitizer and a Hopper GPU")
    # Triton's loader tries a call that older drivers refuse. `_ZN` starts torch's own kernels.
    options = "--tool", tool, "--report-api-errors", "no", "--kernel-name-exclude", "kns=_ZN"
    return subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-m", "tests.sanitized", job],
        # Each tensor is an allocation of its own, so that a kernel cannot stray into another.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sanitizer_is_clean(family, tool):
    done = sanitize(tool, family)
    assert done.returncode == 0, done.stdout[:6000] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:6000]


def test_the_sanitizer_sees_our_kernels():
    assert "Invalid __global__ write" in sanitize("memcheck", "overrun").stdout
