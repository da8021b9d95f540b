"""`ckq demo`: where it runs, and a real server from start to stop."""

import io
import re
import socket
import subprocess
import sys
from unittest import mock
from urllib.error import HTTPError

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.checkpoints import awq_config, edit_config
from tests.tiny_models import ON_GPU, dense_model
from vllm_ckq import plugin
from vllm_ckq.cli import machine, server
from vllm_ckq.cli.main import main


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    """A machine on which torch sees no GPU. Touch a file to give it a vendor's driver."""
    monkeypatch.delenv("CKQ_CPU", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(machine, "AMD_COMPUTE_DRIVER", tmp_path / "amd")
    monkeypatch.setattr(machine, "NVIDIA_DRIVER", tmp_path / "nvidia")
    return tmp_path


def test_no_gpu_means_the_cpu(drivers):
    assert machine.find_gpu() is None


@pytest.mark.parametrize(
    ("vendor", "hip", "message"),
    [
        ("amd", None, "not ROCm builds"),
        ("amd", "7.2", "render group"),
        ("nvidia", None, "NVIDIA GPU"),
    ],
)
def test_an_unusable_gpu_stops_the_demo(drivers, monkeypatch, vendor, hip, message):
    (drivers / vendor).touch()
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(SystemExit, match=message):
        main(["demo"])
    monkeypatch.setenv("CKQ_CPU", "1")
    assert machine.find_gpu() is None


@pytest.mark.parametrize("value", [None, "", "0"])
def test_the_cpu_platform_is_off_unless_asked_for(monkeypatch, value):
    environment = {} if value is None else {"CKQ_CPU": value}
    monkeypatch.setattr("os.environ", dict(environment))
    assert plugin.cpu_platform() is None
    assert plugin.os.environ == environment


def test_a_missing_model_is_named(drivers):
    with pytest.raises(SystemExit, match=r"cannot get .*nothing"):
        main(["demo", "--model", str(drivers / "nothing")])


def save_chat_model(folder, template="{{ messages[0].content }}", intermediate=384, **config):
    dense_model(intermediate).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    edit_config(folder, **{"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | config)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"quantization_config": awq_config(128)}, "quantized already"),
        ({"template": None}, "no chat template"),
        ({"intermediate": 96}, "cannot quantize"),
        ({"model_type": "unknown"}, "cannot get"),
    ],
)
def test_a_model_that_the_demo_cannot_use_stops_it_early(drivers, fault, message):
    save_chat_model(drivers / "model", **fault)
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--model", str(drivers / "model")])


def test_a_refused_request_shows_the_servers_reason(tmp_path):
    refusal = HTTPError("", 400, "Bad Request", None, io.BytesIO(b"the prompt is too long"))
    with (
        mock.patch("subprocess.Popen"),
        mock.patch.object(server._direct, "open", side_effect=refusal),
        pytest.raises(server.ServerError, match="400: the prompt is too long"),
    ):
        server.Server("model", [], tmp_path / "log").fetch("/v1/completions", {})


@pytest.mark.engine
def test_the_demo_serves_answers_and_stops(tmp_path):
    save_chat_model(tmp_path)
    command = [sys.executable, "-c", "from vllm_ckq.cli.main import main; main()", "demo"]
    flags = ["--", "--attention-backend", "TRITON_ATTN"] if ON_GPU else []
    done = subprocess.run(
        [*command, "--model", tmp_path, "--prompt", "w5 w9", *flags],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert ("on the CPU through the slow reference backend" in done.stdout) != ON_GPU
    assert "ckq serves" in done.stdout
    assert len(re.findall(r"w\d+", done.stdout.split("[4/4] w5 w9")[1])) > 1
    assert re.search(r"TTFT \d+ ms, [\d.]+ tokens/s", done.stdout)
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)", done.stdout)[1])
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", port)) != 0, "the server is still up"
