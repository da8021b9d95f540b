"""Checkpoints that the tools themselves write, served by ckq: `make test-writers`.

Each linear layer must equal the tool's own dequantized weight, and the engine must answer as an
fp32 Transformers model with those weights.
"""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny_models import assert_same_answers, job, matrices, run_jobs

pytestmark = pytest.mark.engine

CHECKOUT = Path(__file__).parents[2]
TOOLS = {
    "llm-compressor": (
        "with_llm_compressor",
        ["gptq-asymmetric", "fp8-block", "fp8-static", "mxfp4", "mx-e4m3", "int4-fp8"],
    ),
    "llm-compressor-old": ("with_llm_compressor", ["act-order", "act-order-experts"]),
    "gptqmodel": (
        "with_gptqmodel",
        ["act-order-v1", "asymmetric-v2", "rules-and-head", "act-order-experts"],
    ),
    "auto-round": (
        "with_auto_round",
        [
            "gptq-packing",
            "awq-packing",
            "asymmetric-v1",
            "asymmetric-v2",
            "rules-and-head",
            "experts",
        ],
    ),
    "quark": (
        "with_quark",
        [
            "int4",
            "uint4-and-head",
            "int4-asymmetric-in-order",
            "uint4-channel",
            "fp8-static",
            "fp8-channel",
            "mxfp4",
        ],
    ),
}
MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def _write(tool, root):
    module, cases = TOOLS[tool]
    python = Path(os.environ.get("CKQ_WRITERS", ".writers"), tool, "bin/python").absolute()
    variables = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run(
        [python, "-m", f"tests.writers.{module}", root, *cases],
        cwd=root,  # for the logs that tools leave
        env=os.environ | variables | {"OMP_NUM_THREADS": "1", "GPTQMODEL_CPU_WORKERS": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.fixture(scope="module")
def served_from(tmp_path_factory):
    @functools.cache
    def serve(tool):
        root = tmp_path_factory.mktemp(tool)
        _write(tool, root)
        jobs = {
            name: job(root / name, weights_to=root / f"{name}.served", dtype="float16")
            for name in TOOLS[tool][1]
        }
        return root, run_jobs(jobs, root)

    return serve


def _dense_model(folder, stored, weights):
    settings = json.loads((folder / "config.json").read_text())
    del settings["quantization_config"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    plain = {name: t for name, t in stored.items() if name.removesuffix(".weight") not in weights}
    model.eval().requires_grad_(False).load_state_dict(plain, strict=False)
    for name, matrix in matrices(model):
        matrix.copy_(weights[name])
    return model


@pytest.mark.parametrize(("tool", "case"), [(t, case) for t in TOOLS for case in TOOLS[t][1]])
def test_ckq_reads_what_the_tool_means(served_from, tool, case):
    root, results = served_from(tool)
    result, weights = results[case], load_file(root / f"{case}.dense")
    stored = {
        k: t for path in (root / case).glob("*.safetensors") for k, t in load_file(path).items()
    }
    model = _dense_model(root / case, stored, weights)
    assert_same_answers(result, model, "fp8" if "fp8" in case else "float16")

    served = torch.load(root / f"{case}.served")
    assert served
    assert ("lm_head" in served) == ("head" in case)
    assert result["expert_methods"] == ["CkqMoEMethod"] * (2 if "experts" in case else 0)
    assert "ckq leaves" not in result["log"]
    indices = [tensor for name, tensor in stored.items() if name.endswith("g_idx")]
    assert any((index.diff() < 0).any() for index in indices) == ("act-order" in case)
    for name, found in served.items():
        last = name.rpartition(".")[2]
        expected = torch.cat(
            [weights[name.removesuffix(last) + m] for m in MERGED.get(last, [last])]
        )
        # A static scale rounds the identity to fp8.
        tolerance = 2**-4 if "static" in case else 2**-9
        torch.testing.assert_close(found.float(), expected, rtol=tolerance, atol=1e-6)
