"""Writes a whole model with random weights, for a server to load."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from vllm_ckq.synthetic import DEVICE, HEAD_SIZE, AnyFormat, Model, stored_tensors, write_config


def write_checkpoint(model: Model, form: AnyFormat, folder: Path, any_order: bool = False) -> None:
    """Write a whole model with seeded random weights.

    With `any_order`, all groups of a row have one scale, so that no `g_idx` changes the model.
    """

    def ones(size: int) -> Tensor:
        return torch.ones(size, dtype=form.dtype)

    torch.manual_seed(0)
    write_config(model, form, folder)
    hidden, query, key = model.hidden, model.heads * HEAD_SIZE, model.kv_heads * HEAD_SIZE
    table = torch.randn(2, model.vocabulary, hidden, device=DEVICE, dtype=form.dtype)
    ends = {
        "model.embed_tokens.weight": table[0].cpu(),
        "lm_head.weight": (table[1] / hidden**0.5).cpu(),
    }
    save_file({**ends, "model.norm.weight": ones(hidden)}, folder / "ends.safetensors")
    linears = {
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.o_proj": (hidden, query),
    }
    mlps = [f"mlp.experts.{expert}" for expert in range(model.experts)] or ["mlp"]
    linears |= {f"{mlp}.{name}": shape for mlp in mlps for name, shape in model.mlp.items()}
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), hidden)
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), HEAD_SIZE)
    for layer in range(model.layers):
        tensors = {f"{name}.weight": ones(size) for name, size in norms.items()}
        if model.experts:  # With a wide spread, the last expert that is chosen matters little.
            router = torch.randn(model.experts, hidden) * 2 / hidden**0.5
            tensors["mlp.gate.weight"] = router.to(form.dtype)
        for name, shape in linears.items():
            weight = form.random_weight(*shape)
            if any_order:
                weight.scales[:, 1:] = weight.scales[:, :1]
            for part, tensor in stored_tensors(weight).items():
                tensors[f"{name}.{part}"] = tensor.cpu()
        named = {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"layer-{layer}.safetensors")


def write_act_order(source: Path, folder: Path) -> None:
    """Write a W4A16 checkpoint again, with its columns in shuffled groups.

    As in GPTQ, matrices that have the same input have the same order.
    """
    config = json.loads((source / "config.json").read_bytes())
    weights = config["quantization_config"]["config_groups"]["all"]["weights"]
    weights["actorder"], orders = "group", {}
    (folder / "config.json").write_text(json.dumps(config))
    for seed, path in enumerate(source.glob("*.safetensors")):
        (folder / path.name).symlink_to(path)
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                if name.endswith("weight_shape"):
                    k, draw = int(file.get_tensor(name)[1]), torch.Generator().manual_seed(seed)
                    groups = torch.randperm(k, generator=draw).int() // weights["group_size"]
                    orders[name.replace("weight_shape", "weight_g_idx")] = groups
    save_file(orders, folder / "orders.safetensors")
