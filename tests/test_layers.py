"""Layer kinds that the tiny models lack. The file is a script too: vLLM needs its own process."""

import os
import subprocess
import sys

import pytest
import torch

from tests import checkpoints
from tests.cases import assert_right, exact, random_weight


def check_replicated_layers():
    from vllm.model_executor.layers.linear import ReplicatedLinear

    from vllm_ckq.plugin import standalone
    from vllm_ckq.synthetic import MODELS, Format

    torch.manual_seed(0)
    with standalone.engine_config(
        MODELS["Qwen3-0.6B"], Format(32, False), quantization="ckq"
    ) as config:
        for n, k in [(64, 64), (60, 64), (21, 77)]:
            weight, x = random_weight(n, k, 32, True), torch.randn(3, k)
            layer = ReplicatedLinear(
                k, n, bias=False, quant_config=config.quant_config, prefix="gate"
            )
            for name, tensor in checkpoints.compressed_tensors(weight).items():
                getattr(layer, name).weight_loader(getattr(layer, name), tensor)
            standalone.finish_loading(config, layer)
            assert_right(layer(x)[0], x, exact(weight))


@pytest.mark.engine
def test_replicated_layers_of_any_size():
    command = [sys.executable, "-m", "tests.test_layers"]
    done = subprocess.run(
        command,
        env=os.environ | {"CKQ_CPU": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]


if __name__ == "__main__":
    check_replicated_layers()
