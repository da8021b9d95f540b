"""LoRA adapters for the tiny models, each with the merged model that it stands for."""

import copy
import json
import re

import torch
from safetensors.torch import save_file

from tests.tiny_models import matrices


def _factors(rank, n, k, *count):
    return [(0.1 * torch.randn(*count, *shape)).bfloat16() for shape in ((rank, k), (n, rank))]


def _save_adapter(folder, factors, rank):
    kinds = sorted({name.split(".")[-1] for name in factors})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": kinds}
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": factor.contiguous()
        for name, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")


def write_adapter(folder, model, targets, rank=8):
    """Writes a LoRA adapter as PEFT does, and returns a copy of the model with it merged in."""
    merged, factors = copy.deepcopy(model), {}
    for name, matrix in matrices(merged):
        if re.search(targets, name):
            a, b = factors[name] = _factors(rank, *matrix.shape)
            matrix += b.float() @ a.float()
    _save_adapter(folder, factors, rank)
    return merged


def write_stacked_adapter(folder, model, rank=8):
    """The same for gpt-oss's experts, where one pair of factors holds those of a whole stack."""
    merged, factors = copy.deepcopy(model), {}
    for name, stack in merged.named_parameters():
        if name.endswith("_proj"):
            count, k, n = stack.shape
            a, b = _factors(rank, n, k, count)
            b /= 1 if "gate_up" in name else 8  # Its activations are large.
            stack += (b.float() @ a.float()).mT
            stem = name.replace("gate_up_proj", "base_layer").removesuffix(".down_proj")
            factors[stem] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    _save_adapter(folder, factors, rank)
    return merged
