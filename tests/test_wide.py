"""The survey's bookkeeping, with workers that time nothing."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from bench import wide

CASE = {"tokens": 3, "microseconds": {"ckq": 1, "marlin": 2}, "best_peer_over_ckq": 2}


@pytest.fixture
def survey(monkeypatch, tmp_path):
    """A function that runs it until `most` settings are timed, and returns those and the file."""
    worker = SimpleNamespace(
        Job=lambda setting, sides, timed: SimpleNamespace(setting=setting, sides=sides),
        sides_of=lambda setting: ("ckq", "marlin"),
    )
    monkeypatch.setitem(sys.modules, "bench.wide_worker", worker)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(*flags, most=None):
        timed, out = [], tmp_path / "wide.json"

        def answers(jobs, *_):
            timed.extend(job.setting for job in jobs[:most])
            return [(job, {"cases": [CASE]}) for job in jobs[:most]]

        monkeypatch.setattr(wide, "Pool", lambda *_: mock.Mock(run=answers))
        with mock.patch.dict("os.environ"):
            wide.main(["--phase", "time", "--models", "Qwen3-32B", "--out", str(out), *flags])
        return timed, json.loads(out.read_text())

    return run


def test_a_resumed_survey_times_each_setting_once(survey):
    everything, whole = survey()
    first, _ = survey(most=3)
    second, _ = survey("--resume", "--formats", "mxfp8")
    third, resumed = survey("--resume")
    assert all((first, second, third))
    assert sorted(first + second + third, key=str) == sorted(everything, key=str)
    assert sorted(resumed["settings"], key=str) == sorted(whole["settings"], key=str)


def test_another_draw_is_not_resumed(survey):
    survey("--seed", "1")
    with pytest.raises(SystemExit, match="'seed': 1"):
        survey("--seed", "2", "--resume")
