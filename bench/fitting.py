"""What the tuners of linear layers and of experts share: drawing sizes, timing, and the fit."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from bench import timing
from bench.timing import Key
from vllm_ckq.ops.fitted import Weights

_CONTENDER = 1.3  # times the best. Slower options are timed only once.
_DISTURBED = 1.6, 1.4, 1.25, 1.2, 1.2  # times the prediction, after each fit


class Sample(NamedTuple):
    """One kernel's time in one case, beside the best kernel's."""

    key: tuple[str, str]
    terms: Sequence[float]
    time: float
    best: float


def between(draw: random.Random, least: float, most: float) -> int:
    """Return a log-uniform size."""
    return round(least * math.pow(most / least, draw.random()))


def burst_times(graphs: Mapping[Key, torch.cuda.CUDAGraph]) -> dict[Key, float]:
    """Return each graph's microseconds, in runs too short for the power limit."""
    times = timing.rough(graphs)
    close = {key: graphs[key] for key in graphs if times[key] <= _CONTENDER * min(times.values())}
    return times | timing.interleaved(close, 3, 0, times)


def fit(samples: Iterable[Sample]) -> Weights:
    """Return non-negative weights that minimize each kernel's relative error.

    A case counts for less where the kernel is far from the best, since no choice hangs on it.
    """
    rows = defaultdict(list)
    for key, terms, time, best in samples:
        rows[key].append(np.array([*terms, time]) / time * (best / time) ** 3)
    weights: Weights = defaultdict(dict)
    for (regime, label), equations in sorted(rows.items()):
        system = np.array(equations)
        for most in _DISTURBED:  # Later fits leave out times that something has disturbed.
            solution, _ = nnls(system[:, :-1], system[:, -1])
            system = system[system[:, -1] < most * system[:, :-1] @ solution]
        weights[regime][label] = [float(f"{weight:.4g}") for weight in solution]
    return weights
