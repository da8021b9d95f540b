"""The settings of `wide.py`: their shapes, what each draws from the seed, and their order."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from vllm_ckq.synthetic import (
    MOST_TOKENS,
    SURVEYED_MODELS,
    AnyFormat,
    Format,
    Fp8Format,
    Model,
    MxFormat,
)
from vllm_ckq.weight import MX_GROUP

FORMATS = ("w4a16", "fp8", "mxfp4", "mxfp8")
RANKS = (1, 4)
KINDS = ("dense", "moe")
FEW_TOKENS = 64
_GROUPS = (32, 128)


@dataclass(frozen=True)
class Setting:
    """One rank's share of a model's linear layers or of its MoE block, with what it drew.

    Attributes:
        model: as one rank holds its experts.
        shapes: (N, K) of each linear layer, or of one expert's gate/up and down.
    """

    format_name: str
    model_name: str
    ranks: int
    kind: str
    model: Model
    shapes: tuple[tuple[int, int], ...]
    form: AnyFormat
    tokens: tuple[int, ...]

    @property
    def variant(self) -> str:
        """What was drawn, apart from the tokens."""
        form, dtype = self.form, "bf16" if self.form.dtype == torch.bfloat16 else "fp16"
        if not isinstance(form, Format):
            return dtype
        return f"{dtype} g{form.group} {'symmetric' if form.symmetric else 'asymmetric'}"

    def __str__(self) -> str:
        return f"{self.format_name} {self.model_name} TP{self.ranks} {self.kind} {self.variant}"

    @property
    def obstacle(self) -> str | None:
        """Why no synthetic weights stand for this setting, if none do."""
        ragged = [k for _, k in self.shapes if k % MX_GROUP]
        return f"K = {ragged[0]} cuts the groups of every format" if ragged else None

    @property
    def peak_bytes(self) -> int:
        """An estimate of the memory that one side needs, to load one copy and then to run it."""
        is_moe = self.kind == "moe"
        count, top_k = (self.model.experts, self.model.top_k) if is_moe else (1, 1)
        sizes = [n * k for n, k in self.shapes]
        per_token = 2 * top_k * sum(n + k for n, k in self.shapes)
        return 3 * count * sum(sizes) + 20 * max(sizes) + max(self.tokens) * per_token

    def described(self) -> dict[str, Any]:
        """Return the setting for the result file."""
        names = {"format": self.format_name, "model": self.model_name, "ranks": self.ranks}
        routing = {"experts": self.model.experts, "top_k": self.model.top_k}
        sizes = {"shapes": self.shapes, **(routing if self.kind == "moe" else {})}
        return {**names, "kind": self.kind, "variant": self.variant, **sizes}


def _log_uniform(drawer: random.Random, least: int, most: int) -> int:
    return min(most, int(least * math.pow((most + 1) / least, drawer.random())))


def _drawn(seed: int, draws: int, format_name: str, name: str, ranks: int, kind: str) -> Setting:
    drawer = random.Random(f"{seed} {format_name} {name} {ranks} {kind}")
    dtype, model = drawer.choice((torch.float16, torch.bfloat16)), SURVEYED_MODELS[name]
    shapes = model.dense_linears(ranks)
    if kind == "moe":
        is_real = model.is_gpt_oss and (format_name, dtype) == ("mxfp4", torch.bfloat16)
        width = model.intermediate // ranks
        width += -width % MX_GROUP if is_real else 0  # as vLLM shards gpt-oss
        model = replace(model, intermediate=width, is_gpt_oss=is_real)
        shapes = model.linears()[2:]
    form: AnyFormat
    if format_name == "w4a16":
        groups = [group for group in _GROUPS if not any(k % group for _, k in shapes)]
        form = Format(drawer.choice(groups or _GROUPS), drawer.choice((True, False)), dtype)
    elif format_name == "fp8":
        form = Fp8Format(dtype=dtype)
    else:
        form = MxFormat(int(format_name.removeprefix("mxfp")), dtype)
    spans = [(1, FEW_TOKENS), (FEW_TOKENS + 1, MOST_TOKENS)] * draws
    tokens = sorted({_log_uniform(drawer, *span) for span in spans})
    return Setting(format_name, name, ranks, kind, model, tuple(shapes), form, tuple(tokens))


def all_settings(seed: int, draws: int) -> list[Setting]:
    """Return every setting. What one draws depends on no other."""
    return [
        _drawn(seed, draws, format_name, name, ranks, kind)
        for format_name, name, ranks, kind in itertools.product(
            FORMATS, SURVEYED_MODELS, RANKS, KINDS
        )
        if kind == "dense" or SURVEYED_MODELS[name].experts
    ]


def mixed(settings: Sequence[Setting]) -> list[Setting]:
    """Order them so that every prefix has its share of each format, model, kind and TP size."""

    def traits(setting: Setting) -> list[object]:
        single = setting.format_name, setting.model_name, setting.ranks, setting.kind
        return [*single, *itertools.combinations(single, 2)]

    left = {setting: traits(setting) for setting in settings}
    totals, taken = Counter(itertools.chain(*left.values())), Counter[object]()
    order: list[Setting] = []
    while left:
        share = (len(order) + 1) / len(settings)
        order.append(min(left, key=lambda s: sum(taken[t] - share * totals[t] for t in left[s])))
        taken.update(left.pop(order[-1]))
    return order
