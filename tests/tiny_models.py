"""Tiny checkpoints, each with the fp32 Transformers model that it stands for."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests import checkpoints
from tests.cases import exact, random_weight

ON_GPU = torch.cuda.is_available()
SMALL_ENGINE = {
    "quantization": "ckq",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    **({"attention_backend": "TRITON_ATTN"} if ON_GPU else {}),
}


def dense_model(intermediate=384):
    """Qwen2 has merged qkv and gate/up layers, and a bias in qkv."""
    sizes = {"hidden_size": 256, "intermediate_size": intermediate, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, **heads, initializer_range=0.05))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
    return model.bfloat16().float().eval().requires_grad_(False)


@dataclass
class Tiny:
    """A checkpoint to write."""

    make_config: object
    group: int | None
    symmetric: bool
    dtype: str = "bfloat16"
    scale_dtype: torch.dtype = torch.bfloat16
    settings: dict = field(default_factory=dict)
    intermediate: int = 384
    unquantized: tuple = ("lm_head",)

    def write(self, folder):
        """Returns the fp32 model with the exactly dequantized weights."""
        model = dense_model(self.intermediate)
        config = self.make_config(self.group, self.symmetric, **self.settings)
        tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear) and not name.endswith(self.unquantized):
                weight = random_weight(
                    *layer.weight.shape,
                    self.group,
                    not self.symmetric,
                    self.scale_dtype,
                    scale=0.008,
                )
                layer.weight.copy_(exact(weight))
                del tensors[f"{name}.weight"]
                tensors |= {
                    f"{name}.{part}": t.contiguous()
                    for part, t in checkpoints.stored(weight, config).items()
                }
        model.config.save_pretrained(folder)
        checkpoints.edit_config(
            folder,
            quantization_config=config,
            dtype=self.dtype,
            architectures=[type(model).__name__],
        )
        save_file(tensors, folder / "model.safetensors")
        return model


def edit_tensors(folder, change):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def job(folder, reload_from=None, **engine):
    arguments = SMALL_ENGINE | {"model": str(folder)} | engine
    return {"arguments": arguments, "reload_from": reload_from and str(reload_from)}


def run_jobs(jobs, folder):
    """Returns each job's result, with its part of the log. The GPU serves if there is one."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # to send `describe` to the workers
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "CKQ_CPU": "0" if ON_GPU else "1",
    }
    command = [sys.executable, "-u", "-m", "tests.engine_jobs", folder / "jobs.json"]
    done = subprocess.run(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    (folder / "log.txt").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-5000:]
    results = json.loads((folder / "results.json").read_text())
    for result, log in zip(results.values(), done.stdout.split("\n=== job ")[1:], strict=True):
        result["log"] = log
    return results


def assert_same_answers(result, model, dtype="bfloat16"):
    assert "error" not in result, result["log"][-5000:]
    for tokens, logprobs in result["answers"]:
        tokens = torch.tensor(tokens)
        expected = (
            model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        )
        assert (torch.tensor(logprobs) - expected).abs().max() < (
            0.1 if dtype == "bfloat16" else 0.015
        )
