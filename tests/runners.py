"""Every backend that this machine can run, as parameters for tests of the layer API."""

import dataclasses
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import vllm_ckq
from tests.cases import assert_right, exact, random_weight
from vllm_ckq import preshuffle

BF16, FP16 = torch.bfloat16, torch.float16
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def assert_pass_interpreted(*arguments, **environment):
    """Triton reads TRITON_INTERPRET on import, so those tests take another process."""
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    environment = os.environ | environment | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


def poisoned_scratch():
    """Within this context, temporaries start as all ones, which are NaN in every float type."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    return mock.patch.object(torch.Tensor, "new_empty", poisoned)


@dataclasses.dataclass
class Runner:
    device: str
    backend: str
    dtypes: tuple = (BF16, FP16)

    @property
    def dtype(self):
        return self.dtypes[0]

    def weight(self, *shape, **options):
        return random_weight(*shape, **{"scale_dtype": self.dtype, **options}, device=self.device)

    def randn(self, *shape, dtype=None):
        if dtype not in (None, *self.dtypes):
            pytest.skip("Triton's interpreter has no bf16")
        return torch.randn(*shape, device=self.device).to(dtype or self.dtype)

    def linear(self, x, weight, bias=None, activations=None):
        # The allocator hands the next call this block again, so an unwritten output shows as NaN.
        x.new_full((*x.shape[:-1], weight.n), torch.nan)
        return vllm_ckq.linear(x, weight, bias, activations=activations, backend=self.backend)

    def check(self, x, weight, bias=None, activations=None):
        y = self.linear(x, preshuffle(weight), bias, activations)
        assert_right(y, x, exact(weight), bias, fp8_unit=activations is not None)

    def check_chain_in_a_graph(self, x, weights, activations=None):
        """A replayed chain of layers must equal one that waits after each layer."""

        def chain(between):
            y = x
            for weight in weights:
                y = vllm_ckq.linear(y, weight, activations=activations, backend=self.backend)
                between()
            return y

        chain(lambda: None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = chain(lambda: None)
        for _ in range(20):
            x.normal_()
            graph.replay()
            assert torch.equal(y, chain(torch.cuda.synchronize))


GPU_RUNNERS = [
    pytest.param(Runner("cuda", backend), id=f"gpu-{backend}", marks=pytest.mark.gpu)
    for backend in ("auto", "triton")
]
RUNNERS = (
    [pytest.param(Runner("cpu", "triton", (FP16,)), id="interpreted")]
    if INTERPRETING
    else [pytest.param(Runner("cpu", "auto"), id="reference"), *GPU_RUNNERS]
)
everywhere = pytest.mark.parametrize("run", RUNNERS)
on_cpu = pytest.mark.parametrize("run", RUNNERS[:1])
on_gpu = pytest.mark.parametrize("run", GPU_RUNNERS)
