"""Which routed experts ckq serves. The others stay with stock code."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm_ckq.formats import Scheme
from vllm_ckq.glu import Glu
from vllm_ckq.weight import MX_GROUP

_INTERLEAVED = "swigluoai"
# Other subclasses load or run their experts in ways of their own.
_PLAIN_LAYERS = ("RoutedExperts", "TransformersRoutedExperts")
_FUSED_SCALES = re.compile(r"\.experts\.(\d+\.)?(gate_up_proj|w13)[._].*scale")


def share_of(moe: Any, scheme: Scheme, rank: int) -> range:
    """Return the intermediate features that a tensor-parallel rank holds."""
    width = moe.intermediate_size_per_partition
    if scheme.stacked:
        width += -width % MX_GROUP
    return range(rank * width, min((rank + 1) * width, moe.intermediate_size))


def glu_of(moe: Any) -> Glu | None:
    """Return the activation of a `FusedMoEConfig` as vLLM defines it, or None if ckq lacks it."""
    name, limit = moe.activation.value, moe.swiglu_limit or math.inf
    if name == "silu":
        return Glu(limit=limit)
    if name == _INTERLEAVED:
        return Glu(alpha=1.702, beta=1.0, limit=7.0)
    if name == "swigluoai_uninterleave":
        alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
        return Glu(alpha=alpha, beta=moe.swiglu_beta or 0.0, limit=limit)
    return Glu(name) if name in ("gelu", "gelu_tanh") else None


def is_interleaved(moe: Any) -> bool:
    """Return whether gate and up rows alternate in one stored matrix, as in gpt-oss."""
    return bool(moe.activation.value == _INTERLEAVED)


def obstacle(layer: Any, scheme: Scheme) -> str | None:
    """Return why a `RoutedExperts` layer must stay with stock code, or None if it need not."""
    moe, kind = layer.moe_config, type(layer).__name__
    parallel = moe.moe_parallel_config
    if is_interleaved(moe):  # Its loader writes other formats straight into the parameters.
        through_loaders = scheme.stacked or scheme.values.name == "weight_packed"
        loadable = kind == "GptOssRoutedExperts" and through_loaders
    else:
        loadable = kind in _PLAIN_LAYERS and not scheme.stacked
    padded = moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition
    exchanges = parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel
    obstacles = {
        f"ckq lacks the activation {moe.activation.value}": glu_of(moe) is None,
        "the model loads its experts in its own way": not loadable or padded,
        "EPLB is on": parallel.enable_eplb,
        "ranks exchange tokens": exchanges or parallel.use_passthrough_all2all,
        "shared experts are fused with them": layer.expert_map_manager.num_fused_shared_experts,
        "this rank holds no expert": not moe.num_local_experts,
        "the last rank holds no group": not share_of(moe, scheme, parallel.tp_size - 1),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def check_blocks(
    layer: Any, prefix: str, scheme: Scheme, tensor_names: Callable[[], Collection[str]]
) -> None:
    """Raise ValueError if one block of scales may span a gate's rows and an up's.

    vLLM halves a fused gate and up tensor before any loader sees it. With a last block more than
    half full, misplaced halves have the shapes of two matrices' own scales, so only names tell.
    """
    inner = layer.moe_config.intermediate_size
    rows = scheme.rows or inner
    if 2 * (inner % rows) <= rows:
        return
    names = tensor_names()
    if not names or any(map(_FUSED_SCALES.search, names)):
        raise ValueError(
            f"ckq cannot load {prefix}: with {inner} rows in blocks of {rows}, gate and up must be "
            "separate safetensors tensors, as fused scales do not say where up's blocks start"
        )


def check_stacks(layer: Any, prefix: str, shapes: Mapping[str, list[int]]) -> None:
    """Raise ValueError for a misshapen gpt-oss tensor. vLLM crops it before any loader sees it."""
    moe = layer.moe_config
    inner, hidden = moe.intermediate_size, moe.hidden_dim
    for matrix, n, k in ("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner):
        rows, groups = [moe.num_experts, n], k // MX_GROUP
        kinds = {"blocks": [*rows, groups, MX_GROUP // 2], "scales": [*rows, groups], "bias": rows}
        for kind, expected in kinds.items():
            found = shapes.get(f"{prefix}.{matrix}_{kind}", expected)
            if found[:2] != rows or math.prod(found) != math.prod(expected):
                raise ValueError(
                    f"ckq cannot load {prefix}: the checkpoint's {matrix}_{kind} is {found}, but "
                    f"the layer that config.json describes needs {expected}"
                )
