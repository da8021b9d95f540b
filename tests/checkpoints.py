"""Writes weights as each format's tool does, with none of the product's packing code."""

import json

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}


def _words(codes, order=range(8)):
    """Packs along the last axis. The sum lets a code of -1 borrow from the next one."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order)).int()


def _zeros(weight):
    return torch.full(weight.scales.shape, 8) if weight.zeros is None else weight.zeros.long()


def compressed_tensors(weight):
    tensors = {
        "weight_packed": pack_to_int32(weight.values.to(torch.int8) - 8, 4),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = pack_to_int32(
            weight.zeros.to(torch.int8) - 8, 4, packed_dim=0
        )
    return tensors


def gptq(weight, config):
    zeros = _zeros(weight).T
    if config.get("checkpoint_format") != "gptq_v2":
        zeros = zeros - 1 if "meta" in config else (zeros - 1) % 16
    return {
        "qweight": _words(weight.values).T,
        "scales": weight.scales.T,
        "qzeros": _words(zeros),
        "g_idx": (torch.arange(weight.shape[1]) // weight.block[1]).int(),
    }


def awq(weight):
    return {
        "qweight": _words(weight.values.T, AWQ_ORDER),
        "scales": weight.scales.T,
        "qzeros": _words(_zeros(weight).T, AWQ_ORDER),
    }


def compressed_tensors_config(group, symmetric, **more):
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        **more,
    }


def gptq_config(group, symmetric, **more):
    return {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group or -1,
        "sym": symmetric,
        "desc_act": False,
        **more,
    }


def awq_config(group, symmetric=False, **more):
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group or -1,
        "zero_point": not symmetric,
        "version": "gemm",
        **more,
    }


def stored(weight, config):
    if config["quant_method"] == "gptq":
        return gptq(weight, config)
    return awq(weight) if config["quant_method"] == "awq" else compressed_tensors(weight)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
