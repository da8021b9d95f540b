"""Checking, timing and choosing at load. Times are made up here; results are real."""

import re
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
import torch

import vllm_ckq
from tests.amd.card import interpreted_card
from tests.cases import assert_right, exact, random_fp8, random_weight
from vllm_ckq import ActivationFormat, preshuffle
from vllm_ckq.backends.base import Problem
from vllm_ckq.backends.reference import Reference
from vllm_ckq.cache import cache_folder
from vllm_ckq.cli import check
from vllm_ckq.cli.main import main
from vllm_ckq.ops import trial, tuning
from vllm_ckq.synthetic import Format, Fp8Format

launched = []


@dataclass(frozen=True)
class Fake:
    """The reference, with a fault and with a time for few and for many tokens."""

    times: tuple = (1, 1)
    fault: str = ""
    repack: bool = False
    takes_fp8 = False

    def compile(self, problem):
        if self.fault == "compile":
            raise RuntimeError("no such instruction")

    def load(self, problem):
        self.compile(problem)

        def launch(x, weight, bias, y):
            launched.append((self, len(x)))
            if self.fault == "crash":
                raise RuntimeError("illegal memory access")
            before = y[-1, -1].clone()
            Reference().load(problem)(x, weight, None if self.fault == "no bias" else bias, y)
            if self.fault in ("unwritten", {1: "few tokens", 7: "ragged tile"}.get(len(x))):
                y[-1, -1] = before

        return launch


def made_up_time(call, in_graph):
    call()
    kernel, m = launched[-1]
    return kernel.times[m > 1]


@pytest.fixture
def own_results(tmp_path, monkeypatch):
    """Keeps choices and marks apart, while compiled kernels stay shared."""
    shared = cache_folder()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_folder().mkdir()
    for kind in ("assembly", "kernels"):
        (shared / kind).mkdir(parents=True, exist_ok=True)
        (cache_folder() / kind).symlink_to(shared / kind)


@pytest.fixture
def tune(own_results, monkeypatch):
    monkeypatch.setattr(tuning, "TIMED_TOKENS", (1, 8))
    monkeypatch.setattr(trial, "time_call", made_up_time)
    monkeypatch.setattr(trial, "_REFERENCE_ELEMENTS", 64 * 72)
    weight = preshuffle(random_weight(136, 72, 32, True))
    launched.clear()

    def run(*kernels):
        monkeypatch.setattr(tuning, "candidates", lambda *_: list(kernels))
        table = tuning.tuned_table(Problem.of(weight, torch.bfloat16), "auto", weight)
        return [kernel for _, kernel in table]

    return run


SLOW = Fake((9, 9))


def test_the_fastest_serves_each_range(tune):
    few, many = Fake((1, 5)), Fake((5, 1))
    assert tune(SLOW, many, few) == [few, many]


def test_trials_run_outside_the_callers_autocast(tune, monkeypatch):
    """On a GPU, it would make their fp8 grid fp32."""
    seen = set()
    monkeypatch.setattr(
        trial, "time_call", lambda *_: seen.add(torch.is_autocast_enabled("cpu")) or 1
    )
    with torch.autocast("cpu"):
        tune(SLOW)
    assert seen == {False}


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("compile", "no such instruction"), ("unwritten", "is wrong"), ("no bias", "is wrong")],
)
def test_a_faulty_kernel_is_dropped_by_name(tune, caplog, fault, warning):
    assert tune(Fake(fault=fault), SLOW) == [SLOW, SLOW]
    assert f"ckq drops {Fake(fault=fault)}" in caplog.text
    assert warning in caplog.text


@pytest.mark.parametrize("fault", ["few tokens", "ragged tile"])
def test_a_kernel_that_is_wrong_at_one_size_serves_none(tune, fault):
    assert tune(Fake(fault=fault), SLOW) == [SLOW, SLOW]


def test_with_no_kernel_left_loading_stops(tune):
    with pytest.raises(RuntimeError, match=r"no ckq kernel works for a 136 x 72 layer.*is wrong"):
        tune(Fake(fault="unwritten"))


def test_a_kernel_that_crashed_is_skipped_at_the_next_start(tune, caplog):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tune(SLOW, Fake(fault="crash"))
    assert tune(SLOW, Fake(fault="crash")) == [SLOW, SLOW]
    assert "crashed or hung an earlier start" in caplog.text


def test_no_smaller_batch_needs_more_memory(tune):
    assert tune(SLOW, Fake((1, 20), repack=True)) == [SLOW, SLOW]
    hungry = Fake((1, 1), repack=True)
    assert tune(SLOW, hungry) == [hungry, hungry]


def test_the_choice_is_cached_and_a_broken_entry_is_rebuilt(tune):
    chosen, runs = tune(SLOW, Fake()), len(launched)
    assert (tune(SLOW, Fake()), len(launched)) == (chosen, runs)
    (entry,) = (cache_folder() / "tuning").iterdir()
    entry.write_bytes(b"[7, 7]")
    assert (tune(SLOW, Fake()), len(launched)) == (chosen, 2 * runs)


def test_concurrent_ranks_share_one_trial(tune):
    chosen = []
    ranks = [threading.Thread(target=lambda: chosen.append(tune(SLOW, Fake()))) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert chosen == [[Fake(), Fake()]] * 3
    assert launched.count((SLOW, 8)) == 2  # one check and one timing


def test_an_unwritable_cache_does_no_harm(tune, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert tune(SLOW, Fake()) == [Fake(), Fake()]


@pytest.fixture
def small_trials(own_results, monkeypatch):
    monkeypatch.setattr(tuning, "TIMED_TOKENS", (1, 16, 70))
    monkeypatch.setattr(trial, "time_call", lambda *_: 10.0)  # so the first candidate wins


@pytest.mark.parametrize(
    ("arch", "summary"),
    [
        ("gfx1151", "hip-decode up to 16 tokens, hip-wmma above"),
        ("gfx942", "triton for any number of tokens"),
    ],
)
def test_the_layer_api_on_an_interpreted_card(small_trials, caplog, arch, summary):
    weight = random_weight(75, 133, 64, True)
    with interpreted_card(arch) as gpu:
        gpu.device, gpu.stream = 1, 77
        shuffled = preshuffle(weight)
        assert vllm_ckq.warm_up(shuffled, torch.bfloat16) == summary
        for m in (1, 2, 16, 17, 200):
            x, bias = torch.randn(m, 133).bfloat16(), torch.randn(75).bfloat16()
            assert_right(vllm_ckq.linear(x, shuffled, bias), x, exact(weight), bias)
        assert {launch.stream for launch in gpu.launches} == {77}
    assert "drops" not in caplog.text


@pytest.mark.parametrize(("dequant", "rounded"), [("auto", False), ("nearest", True)])
def test_the_dequant_setting_reaches_the_kernel(small_trials, dequant, rounded):
    weight, x = random_weight(64, 128, 64, True), torch.eye(128).bfloat16()
    with interpreted_card("gfx1151"):
        y = vllm_ckq.linear(x, preshuffle(weight), backend="hip", dequant=dequant)
    assert torch.equal(y, exact(weight).T.bfloat16()) == rounded


def test_ckq_check_reports_each_kernel(small_trials, monkeypatch, capsys):
    monkeypatch.setattr(check, "find_gpu", lambda: "a card")
    monkeypatch.setattr(check, "SHAPE", (64, 128))
    monkeypatch.setattr(check, "FORMATS", (Format(64, False), Fp8Format((64, 64))))
    monkeypatch.setattr(check, "_stock_layer", lambda *_: ("stock", torch.clone))
    monkeypatch.setattr("vllm_ckq.synthetic.DEVICE", "cpu")
    with interpreted_card("gfx1151"):
        main(["check"])
        report = capsys.readouterr().out
        monkeypatch.setattr(trial, "TOLERANCE", 0)
        with pytest.raises(SystemExit, match="kernels failed"):
            main(["check"])
    assert "| 70 | Wmma(tokens=128, repack=False) |" in report
    assert "FAILED" not in report
    assert "FAILED: it is wrong" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["timed", "dense"])
@pytest.mark.parametrize("fp8", [False, True], ids=["int4", "fp8"])
def test_a_chosen_backend_on_the_gpu(own_results, caplog, backend, fp8):
    weight = (random_fp8 if fp8 else random_weight)(520, 1024, device="cuda")
    options = {"backend": backend, "activations": ActivationFormat((1, 128)) if fp8 else None}
    shuffled, bias = preshuffle(weight), torch.randn(520, device="cuda").bfloat16()
    for m in (1, 3, 16, 17, 65, 300, 3000):
        x = trial.on_fp8_grid(torch.randn(m, 1024, device="cuda").bfloat16())
        assert_right(vllm_ckq.linear(x, shuffled, bias, **options), x, exact(weight), bias)
    assert "drops" not in caplog.text
    assert (cache_folder() / "tuning").exists() == (backend == "timed")


@pytest.mark.gpu
@pytest.mark.engine
def test_ckq_check_passes_on_the_gpu(own_results):
    command = [sys.executable, "-c", "from vllm_ckq.cli.main import main; main()", "check"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-5000:]
    rows = re.findall(r"^\| \d+ \| \w+\(.*\| ([\d.]+) \| ([\d.]+) \|$", done.stdout, re.MULTILINE)
    assert len(rows) >= len(check.FORMATS) * len(tuning.TIMED_TOKENS)
    assert all(float(time) > 0 and float(ratio) > 0 for time, ratio in rows)
