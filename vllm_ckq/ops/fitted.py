"""The weights of Hopper's time models, which `bench/tune.py` writes."""

import functools
import json
import operator
from collections.abc import Sequence
from pathlib import Path

from vllm_ckq.backends.base import Problem
from vllm_ckq.layouts import CHUNK_K

Weights = dict[str, dict[str, list[float]]]
"""For each regime and each kernel's label, the microseconds that each of its terms adds."""


def kind_of(problem: Problem) -> str:
    """Return the kind of weight. Short groups, as in MXFP4, leave no room to scale sums."""
    if problem.four_bits:
        return "int4" if problem.group >= 2 * CHUNK_K else "int4-short-groups"
    return "mxfp8" if problem.is_mx else "fp8"


def path(name: str) -> Path:
    """Return a model's file."""
    return Path(__file__).with_name(f"hopper-{name}.json")


@functools.cache
def weights(name: str) -> Weights:
    """Return a model's weights."""
    return dict(json.loads(path(name).read_bytes())["weights"])


def microseconds(own: Sequence[float], terms: Sequence[float]) -> float:
    """Return the time that a kernel's weights predict."""
    return float(sum(map(operator.mul, own, terms)))
