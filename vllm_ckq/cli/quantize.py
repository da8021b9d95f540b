"""Round-to-nearest W4A16 quantization through compressed-tensors, with no calibration data."""

from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import PreTrainedModel


@torch.no_grad()
def save_quantized(
    model: PreTrainedModel, folder: Path, group: int | None, symmetric: bool
) -> None:
    """Quantize the model's linear layers, all but the head, and save it. None means per channel."""
    strategy = "group" if group else "channel"
    weights = QuantizationArgs(num_bits=4, strategy=strategy, group_size=group, symmetric=symmetric)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            grouped = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(grouped.amin(2), grouped.amax(2), weights)
            layer.weight_scale.copy_(scales)
            layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
