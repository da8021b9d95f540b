import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.cuda.empty_cache()


@pytest.fixture
def untimed_trials(monkeypatch):
    """Every candidate is checked, whatever the cache holds, and the first right one wins."""
    monkeypatch.setattr("vllm_ckq.ops.trial.time_call", lambda *_: 10.0)
    monkeypatch.setattr("vllm_ckq.ops.tuning.cached", lambda kind, key, make: make())


@pytest.fixture
def small_group_trials(untimed_trials, monkeypatch):
    """The same for grouped products, at a size that an interpreted card can afford."""
    monkeypatch.setattr("vllm_ckq.ops.grouped_plan.TIMED_TOKENS", (16,))
    monkeypatch.setattr("vllm_ckq.ops.grouped_plan.SAMPLE_SHAPE", (64, 72))
