"""The gather ahead of an act-order layer."""

import pytest
import torch

from tests.test_kernels import dump
from vllm_ckq.backends.triton.gather import compile_gather
from vllm_ckq.ops.gather import gatherer
from vllm_ckq.target import Target

each_size = pytest.mark.parametrize(("k", "width"), [(101, 112), (12288, 12288), (28672, 32768)])


@each_size
def test_hoppers_kernel_waits_for_its_input_and_does_not_spill(k, width, tmp_path):
    built = compile_gather(Target("sm90", 132), k, width)
    assert "STACK:0 " in dump(built.kernel, "-res-usage", tmp_path)
    early, _, late = built.asm["ttir"].partition("griddepcontrol.wait")
    assert "!tt.ptr<i16>>" not in early
    assert "tt.load" in late
    assert built.metadata.shared <= 227 * 1024


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_size
def test_each_place_takes_its_column(device, k, width):
    orders = torch.randint(k, (2, width), dtype=torch.int32, device=device)
    gather = gatherer(k, orders[0])
    torch.compiler.reset()
    compiled = torch.compile(gather, backend="aot_eager", fullgraph=True)
    for shape in (0,), (1,), (3, 50):
        x = torch.randn(*shape, k + 8, device=device).bfloat16()[..., 8:]
        assert torch.equal(gather(x, orders[1]), x[..., orders[1]])
    assert torch.equal(compiled(x, orders[1]), x[..., orders[1]])
