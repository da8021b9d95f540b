"""Real models' shapes, and random weights for them, for `ckq check` and the benchmarks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_ckq import nibbles
from vllm_ckq.activations import ActivationFormat
from vllm_ckq.backends.reference import quantize_mx
from vllm_ckq.weight import E2M1, FP8_DTYPES, MX_GROUP, QuantizedWeight, as_bytes

HEAD_SIZE = 128
MOST_TOKENS = 32768
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Model:
    """A decoder. All but gpt-oss are served as Qwen3, since only the shapes matter.

    With `experts`, each token goes to `top_k` of them, and `intermediate` is one expert's.
    `dense_intermediate` is then that of the layers without experts, if there are any.
    """

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    is_gpt_oss: bool = False
    dense_intermediate: int = 0

    def _attention(self, ranks: int) -> tuple[int, int]:
        """Return qkv's N and o's K."""
        query = self.heads // ranks * HEAD_SIZE
        return query + 2 * max(1, self.kv_heads // ranks) * HEAD_SIZE, query

    def _linears(self, intermediate: int, ranks: int) -> list[tuple[int, int]]:
        (qkv, query), width, hidden = self._attention(ranks), intermediate // ranks, self.hidden
        mlp = [(2 * width, hidden), (hidden, width)] if width else []
        return [(qkv, hidden), (hidden, query), *mlp]

    def linears(self, ranks: int = 1) -> list[tuple[int, int]]:
        """Return (N, K) of qkv, o, gate/up and down on one of `ranks` tensor-parallel ranks."""
        return self._linears(self.intermediate, ranks)

    def dense_linears(self, ranks: int = 1) -> list[tuple[int, int]]:
        """Return those of `linears` that are outside the experts."""
        return self._linears(self.dense_intermediate if self.experts else self.intermediate, ranks)

    @property
    def mlp(self) -> dict[str, tuple[int, int]]:
        """The names and (N, K) of the matrices in an MLP or an expert."""
        inward = self.intermediate, self.hidden
        return {"gate_proj": inward, "up_proj": inward, "down_proj": inward[::-1]}


class _GatedAttention(Model):
    """Heads are twice as wide, and each query has a gate."""

    def _attention(self, ranks: int) -> tuple[int, int]:
        qkv, query = super()._attention(ranks)
        return 2 * (qkv + query), 2 * query


class _LatentAttention(Model):
    """MLA: every rank holds the whole projection to the latent queries, keys and values."""

    def _attention(self, ranks: int) -> tuple[int, int]:
        return 2112, super()._attention(ranks)[1]


MODELS = {
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 28, 151936),
    "Qwen3-8B": Model(4096, 12288, 32, 8, 36, 151936),
    "Qwen3-14B": Model(5120, 17408, 40, 8, 40, 151936),
    "Qwen3-32B": Model(5120, 25600, 64, 8, 64, 151936),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, 28, 152064),
    "Llama-3.1-70B": Model(8192, 28672, 64, 8, 80, 128256),
    "Gemma-3-27B": Model(5376, 21504, 32, 16, 62, 262208),
}
MOE_MODELS = {
    "Qwen3-30B-A3B": Model(2048, 768, 32, 4, 48, 151936, 128, 8),
    "Mixtral-8x7B": Model(4096, 14336, 32, 8, 32, 32000, 8, 2),
}
GPT_OSS_20B = Model(2880, 2880, 32, 4, 24, 201088, 32, 4, is_gpt_oss=True)
"""Only its MoE block and the shapes of its linear layers are as published."""
SURVEYED_MODELS = {
    **{name: MODELS[name] for name in ("Qwen3-8B", "Qwen3-32B", "Llama-3.1-70B", "Gemma-3-27B")},
    **MOE_MODELS,
    "Qwen3.5-35B-A3B": _GatedAttention(2048, 512, 16, 2, 40, 248320, 256, 8),
    "DeepSeek-V3": _LatentAttention(
        7168, 2048, 128, 128, 61, 129280, 256, 8, dense_intermediate=18432
    ),
    "gpt-oss-20b": GPT_OSS_20B,
}
"""Models whose layers are timed one at a time. Not all of them can be served as Qwen3."""


def _compressed_tensors(storage: str, **weights: object) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "ignore": ["lm_head"],
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": {"strategy": "group", **weights}}
        },
    }


@dataclass(frozen=True)
class Format:
    """How W4A16 weights are quantized and served. No checkpoint declares the `activations`."""

    group: int = 128
    symmetric: bool = True
    dtype: torch.dtype = torch.bfloat16
    activations: ActivationFormat | None = field(default=None, repr=False)

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The format as compressed-tensors declares it."""
        groups = {"group_size": self.group, "symmetric": self.symmetric}
        return _compressed_tensors("pack-quantized", num_bits=4, type="int", **groups)

    def random_weight(self, n: int, k: int) -> QuantizedWeight:
        """Return a bell-shaped weight, scaled to keep activations near 1."""

        def codes(shape: tuple[int, int], spread: float) -> Tensor:
            drawn = torch.randn(shape, device=DEVICE, dtype=torch.float16)
            return drawn.mul_(spread).add_(8).round_().clamp_(0, 15).to(torch.uint8)

        groups = (n, k // self.group)
        scales = (0.8 + 0.4 * torch.rand(groups, device=DEVICE)) * 0.3 / k**0.5
        zeros = None if self.symmetric else codes(groups, 0.7)
        return QuantizedWeight(codes((n, k), 2.6), scales.to(self.dtype), (1, self.group), zeros)


@dataclass(frozen=True)
class Fp8Format:
    """How block fp8 weights are quantized and served."""

    block: tuple[int, int] = (128, 128)
    dtype: torch.dtype = torch.bfloat16

    @property
    def activations(self) -> ActivationFormat:
        """They are quantized per token, in groups as wide as the weight's blocks."""
        return ActivationFormat((1, self.block[1]))

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The format as a native fp8 checkpoint declares it."""
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.block),
        }

    def random_weight(self, n: int, k: int) -> QuantizedWeight:
        """Return a bell-shaped weight, scaled to keep activations near 1."""
        # A quantizer maps each block's peak, about four deviations out, to the largest value.
        largest = torch.finfo(torch.float8_e4m3fn).max
        spread = largest / 4
        drawn = torch.randn(n, k, device=DEVICE, dtype=torch.float16)
        values = drawn.mul_(spread).clamp_(-largest, largest).to(torch.float8_e4m3fn)
        blocks = (-(-n // self.block[0]), -(-k // self.block[1]))
        scales = 0.6 + 0.3 * torch.rand(blocks, device=DEVICE, dtype=torch.float32)
        return QuantizedWeight(values, scales / (spread * k**0.5), self.block)


@dataclass(frozen=True)
class MxFormat:
    """How MXFP4 or MXFP8 weights are served. No checkpoint declares the `activations`."""

    bits: int = 4
    dtype: torch.dtype = torch.bfloat16
    activations: ActivationFormat | None = None

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The format as compressed-tensors declares it."""
        storage = "mxfp4-pack-quantized" if self.bits == 4 else "mxfp8-quantized"
        groups = {"group_size": MX_GROUP, "symmetric": True, "scale_dtype": "torch.uint8"}
        return _compressed_tensors(storage, num_bits=self.bits, type="float", **groups)

    def random_weight(self, n: int, k: int) -> QuantizedWeight:
        """Return a bell-shaped weight, scaled to keep activations near 1."""
        drawn = torch.randn(n, k, device=DEVICE, dtype=torch.float32) / k**0.5
        return quantize_mx(E2M1 if self.bits == 4 else torch.float8_e4m3fn, drawn)


AnyFormat = Format | Fp8Format | MxFormat


def stored_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the weight as its format's checkpoints store it."""
    if weight.values.dtype == E2M1:
        return {"weight_packed": as_bytes(weight.values), "weight_scale": as_bytes(weight.scales)}
    if weight.is_mx:
        return {"weight": weight.values, "weight_scale": as_bytes(weight.scales)}
    if weight.values.dtype in FP8_DTYPES:
        return {"weight": weight.values, "weight_scale_inv": weight.scales}
    tensors = {
        "weight_packed": nibbles.pack(weight.values),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = nibbles.pack(weight.zeros.T).T.contiguous()
    return tensors


def stored_bytes(weights: Iterable[QuantizedWeight]) -> int:
    """Return the size of the weights in a checkpoint."""
    return sum(tensor.nbytes for weight in weights for tensor in stored_tensors(weight).values())


def write_config(model: Model, form: AnyFormat, folder: Path) -> None:
    """Write `config.json`."""
    config: dict[str, Any] = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": str(form.dtype).removeprefix("torch."),
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": HEAD_SIZE,
        "num_hidden_layers": model.layers,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": MOST_TOKENS,
        "tie_word_embeddings": False,
        "quantization_config": form.quantization_config,
    }
    if model.is_gpt_oss:
        config |= {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_local_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "quantization_config": {"quant_method": "mxfp4"},
        }
    elif model.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "moe_intermediate_size": model.intermediate,
            "norm_topk_prob": True,
        }
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(model.layers)]
        key = "modules_to_not_convert" if isinstance(form, Fp8Format) else "ignore"
        config["quantization_config"][key] = ["lm_head", *routers]
    (folder / "config.json").write_text(json.dumps(config))
