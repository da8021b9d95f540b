"""Tiny checkpoints, each with the fp32 Transformers model that it stands for."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    GptOssConfig,
    GptOssForCausalLM,
    Qwen2ForCausalLM,
    Qwen2MoeConfig,
    Qwen2MoeForCausalLM,
    Qwen3ForCausalLM,
)

from tests import checkpoints
from tests.cases import E2M1, exact, random_mx, random_weight

ON_GPU = torch.cuda.is_available()
LOGPROB_TOLERANCE = {"float16": 0.015, "bfloat16": 0.1, "fp8": 0.3}
"""By the coarsest type that activations may pass through."""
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
# Torch's own attention serves the prompt, so that the test needs no FlashAttention.
_MLA_ON_GPU = {
    "attention_backend": "TRITON_MLA",
    "attention_config": {"mla_prefill_backend": "CPU"},
}
MLA_ENGINE = _MLA_ON_GPU if ON_GPU else {}


def dense_model(intermediate=384, kind=Qwen2ForCausalLM):
    """Qwen2 has merged qkv and gate/up layers, and a bias in qkv."""
    sizes = {"hidden_size": 256, "intermediate_size": intermediate, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = kind(kind.config_class(**sizes, **heads, initializer_range=0.05))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
    return model.bfloat16().float().eval().requires_grad_(False)


def qwen3_model(intermediate=384):
    """vLLM has its own code for Qwen3, where it runs Qwen2 through Transformers."""
    model = dense_model(intermediate, Qwen3ForCausalLM)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            size = 0.5 if "self_attn" in name else 1  # Sharp attention would magnify rounding.
            parameter.copy_(size * (0.5 + torch.rand_like(parameter)).bfloat16())
    return model


def sparse_model(intermediate=384):
    """Qwen2-MoE: two of eight experts for each token, and a shared one.

    A token's embedding names its experts by a wide margin, so that rounding seldom changes a route.
    """
    sizes = {"hidden_size": 256, "vocab_size": 256, "shared_expert_intermediate_size": 384}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": intermediate}
    config = Qwen2MoeConfig(**sizes, **heads, **experts, initializer_range=0.05)
    model = Qwen2MoeForCausalLM(config).requires_grad_(False)
    embeddings = model.model.embed_tokens.weight.normal_(0, 0.5)
    embeddings[:, :8] = torch.tensor([7.0, 6, 0, 0, 0, 0, 0, 0])[torch.rand(256, 8).argsort(1)]
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(0.5 * torch.eye(8, 256))
        layer.post_attention_layernorm.weight.fill_(1.5)  # so that the experts' share is large
    return model.bfloat16().float().eval()


SPARSE = {"make_model": sparse_model, "unquantized": ("lm_head", "shared_expert_gate")}


def latent_model(dense_layers=2):
    """DeepSeek-V3. Neither half of its fused input layer ends on a block of 128.

    Every token takes every expert, so that no rounding can change its route.
    """
    sizes = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": 256, "q_lora_rank": 192}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": dense_layers}
    layers |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    layers |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    model = DeepseekV3ForCausalLM(
        DeepseekV3Config(**sizes, **heads, **layers, initializer_range=0.05)
    )
    return model.bfloat16().float().eval().requires_grad_(False)


def matrices(model):
    """Yields each weight under its name in a checkpoint. Transformers stacks those of experts."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            yield name, layer.weight
        elif name.endswith(".experts"):
            for index, down in enumerate(layer.down_proj):
                parts = (*layer.gate_up_proj[index].chunk(2), down)
                for kind, matrix in zip(("gate", "up", "down"), parts, strict=True):
                    yield f"{name}.{index}.{kind}_proj", matrix


def _write(folder, model, config, dtype, unquantized, make_layer):
    """`make_layer(n, k)` returns a weight and its tensors. The model takes the exact weights."""
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, matrix in matrices(model):
        if not name.endswith(unquantized):
            weight, stored = make_layer(*matrix.shape)
            matrix.copy_(exact(weight))
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in stored.items()}
    return _save(folder, model, config, dtype, tensors)


def _save(folder, model, config, dtype, tensors):
    model.config.save_pretrained(folder)
    checkpoints.edit_config(
        folder, quantization_config=config, dtype=dtype, architectures=[type(model).__name__]
    )
    save_file(tensors, folder / "model.safetensors")
    return model


@dataclass
class Tiny:
    """A W4A16 checkpoint to write.

    With `orders`, it is act-order: matrices of one width "share" an order, or each has its "own".
    """

    make_config: object
    group: int | None
    symmetric: bool
    dtype: str = "bfloat16"
    scale_dtype: torch.dtype = torch.bfloat16
    settings: dict = field(default_factory=dict)
    intermediate: int = 384
    make_model: object = dense_model
    unquantized: tuple = ("lm_head",)
    orders: str | None = None

    def write(self, folder):
        """Returns the fp32 model with the exactly dequantized weights."""
        config = self.make_config(self.group, self.symmetric, **self.settings)
        shared = functools.cache(checkpoints.random_groups)

        def make_layer(n, k):
            zeros = not self.symmetric
            weight = random_weight(n, k, self.group, zeros, self.scale_dtype, scale=0.008)
            if self.orders:
                groups = shared(k, self.group) if self.orders == "share" else None
                weight = checkpoints.Shuffled(weight, groups)
            return weight, checkpoints.stored(weight, config)

        model = self.make_model(self.intermediate)
        return _write(folder, model, config, self.dtype, self.unquantized, make_layer)


@dataclass
class TinyFp8:
    """An fp8 checkpoint to write. Static scales lie between one and two times `input_scale`."""

    make_config: object
    block: tuple
    activations: str | int | None = "token"
    dtype: str = "bfloat16"
    element: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32
    input_scale: float = 0.05
    settings: dict = field(default_factory=dict)
    make_model: object = dense_model
    unquantized: tuple = ("lm_head",)

    def write(self, folder):
        """Returns the fp32 model with the exactly dequantized weights."""
        config = self.make_config(self.block, self.activations, **self.settings)

        def make_layer(n, k):
            weight = checkpoints.random_fp8(n, k, self.block, self.element, self.scale_dtype)
            scale = self.input_scale * (1 + torch.rand(()).item())
            static = scale if self.activations == "static" else None
            return weight, checkpoints.fp8(weight, config, self.scale_dtype, static)

        return _write(folder, self.make_model(), config, self.dtype, self.unquantized, make_layer)


@dataclass
class TinyMx:
    """An MX checkpoint of `sparse_model` to write, which has linear layers too."""

    make_config: object
    element: torch.dtype = E2M1
    dtype: str = "bfloat16"

    def write(self, folder):
        """Returns the fp32 model with the exactly dequantized weights."""
        config = self.make_config(self.element)

        def make_layer(n, k):
            weight = random_mx(n, k, self.element)
            return weight, checkpoints.mx(weight, config)

        model, unquantized = sparse_model(128), SPARSE["unquantized"]
        return _write(folder, model, config, self.dtype, unquantized, make_layer)


class TinyGptOss:
    """gpt-oss as published. Every token takes every expert, and many gates reach the clamp."""

    dtype = "bfloat16"

    def write(self, folder):
        """Returns the fp32 model with the exactly dequantized weights."""
        sizes = {"hidden_size": 192, "intermediate_size": 160, "vocab_size": 256, "head_dim": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 16}
        layers = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 4}
        model = GptOssForCausalLM(GptOssConfig(**sizes, **heads, **layers, initializer_range=0.05))
        for name, parameter in model.requires_grad_(False).named_parameters():
            if name.endswith(("_proj_bias", "sinks", "embed_tokens.weight")):
                parameter.normal_(0, 3 if "gate_up" in name else 1)
        tensors = {}
        for name, tensor in model.bfloat16().float().eval().state_dict().items():
            if not name.endswith("_proj"):
                tensors[name] = tensor.bfloat16()
                continue
            count, k, n = tensor.shape
            weight = random_mx(count * n, k, size=-2 if "gate_up" in name else -6)
            tensor.copy_(exact(weight).view(count, n, k).mT)
            tensors[f"{name}_blocks"] = weight.values.view(torch.uint8).view(count, n, -1, 16)
            tensors[f"{name}_scales"] = weight.scales.view(torch.uint8).view(count, n, -1)
        return _save(folder, model, checkpoints.GPT_OSS, self.dtype, tensors)


def edit_tensors(folder, change):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def with_config(**changes):
    """Returns an edit of a checkpoint's folder, as `with_tensor` does."""
    return functools.partial(checkpoints.edit_config, **changes)


def with_tensor(name, change):
    """A change that returns None removes the tensor."""

    def edit(tensors):
        changed = change(tensors.pop(name))
        tensors.update({} if changed is None else {name: changed.contiguous()})

    return functools.partial(edit_tensors, change=edit)


def job(folder, reload_from=None, adapter=None, weights_to=None, sleep=None, tokens=4, **engine):
    """The engine may sleep at a level and wake, then reload, and then answers."""
    arguments = SMALL_ENGINE | {"model": str(folder)} | engine
    paths = {"reload_from": reload_from, "adapter": adapter, "weights_to": weights_to}
    paths = {name: path and str(path) for name, path in paths.items()}
    return {"arguments": arguments, "sleep": sleep, "tokens": tokens, **paths}


def run_jobs(jobs, folder, ranks=1):
    """Returns each job's result, with its part of the log. The GPU serves if there is one."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # to send `describe` to the workers
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # Idle threads spin, on cores that other tests need.
        "CKQ_CPU": "0" if ON_GPU else "1",
    }
    command = [sys.executable, "-u", "-m", "tests.engine_jobs", folder / "jobs.json"]
    logs = [folder / f"log{rank or ''}.txt" for rank in range(ranks)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            output = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
            variables = environment | (place if ranks > 1 else {})
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=variables, **output))
            )
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(900) == 0, "\n".join(log.read_text()[-5000:] for log in logs)
    printed = logs[0].read_text()
    results = json.loads((folder / "results.json").read_text())
    for result, log in zip(results.values(), printed.split("\n=== job ")[1:], strict=True):
        result["log"] = log
    return results


def _near_ties(model, tokens):
    """Returns the tokens that rounding may send to another expert in the last layer."""
    if not isinstance(model, Qwen2MoeForCausalLM):
        return torch.zeros_like(tokens, dtype=torch.bool)
    block, inputs = model.model.layers[-1].mlp, []
    with block.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])):
        model(tokens[None])
    _, last_chosen, runner_up = (inputs[0] @ block.gate.weight.T).topk(3).values.T
    return last_chosen - runner_up < 0.05


def assert_same_answers(result, model, precision="bfloat16"):
    if "error" in result:  # No assertion, or tests that expect other answers would pass.
        pytest.fail(result["log"][-5000:])
    for tokens, logprobs in result["answers"]:
        tokens = torch.tensor(tokens)
        expected = (
            model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        )
        errors, ties = (torch.tensor(logprobs) - expected).abs(), _near_ties(model, tokens[:-1])
        assert ties.sum() <= 2 + len(ties) / 8
        assert errors[~ties].max() < LOGPROB_TOLERANCE[precision], errors


def assert_finite_answers(result):
    assert all(torch.tensor(logprobs).isfinite().all() for _, logprobs in result["answers"])


def assert_ckq_serves_all_but(result, unquantized):
    for layer, method in result["methods"].items():
        assert method == (
            "UnquantizedLinearMethod" if layer.endswith(unquantized) else "CkqLinearMethod"
        )


def stored_bytes(result, name_part):
    tensors = load_file(result["folder"] / "model.safetensors")
    return sum(tensor.nbytes for key, tensor in tensors.items() if name_part in key)
