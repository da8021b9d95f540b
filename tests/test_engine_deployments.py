"""Real vLLM engines with LoRA, drafts, sleep and two ranks, against an fp32 Transformers model."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from tests.adapters import write_adapter, write_stacked_adapter
from tests.checkpoints import (
    ACT_ORDER,
    compressed_fp8_config,
    compressed_tensors_config,
    edit_config,
    fp8_config,
    gptq_config,
)
from tests.tiny_models import (
    ON_GPU,
    SPARSE,
    Tiny,
    TinyFp8,
    TinyGptOss,
    assert_same_answers,
    edit_tensors,
    job,
    run_jobs,
)

pytestmark = pytest.mark.engine

DENSE = Tiny(gptq_config, 128, False, settings=ACT_ORDER, orders="share")
EXPERTS = dataclasses.replace(DENSE, orders="own", intermediate=192, **SPARSE)
LORA = {"enable_lora": True, "max_lora_rank": 8}
LINEAR_LAYERS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
LAUNCHED = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}
TWO_RANKS = {
    "tensor": LAUNCHED,
    "expert": LAUNCHED | {"enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},  # It needs vLLM's own workers.
}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
ONLY_EXPERTS = {"lora_target_modules": ["experts"]}
LORA_ON_EXPERTS = {"lora-plain": ("plain", {}), "lora-act-order": ("act-order", ONLY_EXPERTS)}
if ON_GPU:
    LORA_ON_EXPERTS |= {
        "lora-gpt-oss": ("stacked", ONLY_EXPERTS),
        "lora-graphs": ("act-order", {"enforce_eager": False, "compilation_config": GRAPHS}),
    }
else:
    LORA_ON_EXPERTS["lora-gpt-oss-tensor"] = "stacked", TWO_RANKS["tensor"] | ONLY_EXPERTS
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def _write_mixed(folder):
    """Layer 0 is int4 and layer 1 is fp8, in attention, shared experts and routed experts."""
    fp8_folder = folder.with_name("donor")
    model = Tiny(compressed_tensors_config, 128, False, **SPARSE).write(folder)
    donor = TinyFp8(compressed_fp8_config, (128, 128), None, **SPARSE).write(fp8_folder)
    model.model.layers[1] = donor.model.layers[1]

    def graft(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            del tensors[name]
        fp8 = load_file(fp8_folder / "model.safetensors")
        tensors |= {name: tensor for name, tensor in fp8.items() if ".layers.1." in name}

    edit_tensors(folder, graft)
    configs = [compressed_tensors_config(128, False), compressed_fp8_config((128, 128), None)]
    groups = {
        f"group_{index}": config["config_groups"]["group_0"]
        | {"targets": [rf"re:.*layers\.{index}\..*_proj"], "format": config["format"]}
        for index, config in enumerate(configs)
    }
    mixed = configs[0] | {"format": "mixed-precision", "config_groups": groups}
    edit_config(folder, quantization_config=mixed)
    return model


def _lora_on_experts(root):
    """Returns each case's job, and its model without and with the adapter."""
    tinies = {"plain": Tiny(compressed_tensors_config, 128, True, **SPARSE), "act-order": EXPERTS}
    models, jobs = {}, {}
    for name, tiny in (tinies | {"stacked": TinyGptOss()}).items():
        model, adapter = tiny.write(root / name), root / f"{name}-adapter"
        if name in tinies:
            models[name] = model, write_adapter(adapter, model, r"\.experts\.")
        else:
            models[name] = model, write_stacked_adapter(adapter, model)
    for case, (name, flags) in LORA_ON_EXPERTS.items():
        jobs[case] = job(root / name, adapter=root / f"{name}-adapter", **LORA, **flags)
        models[case] = models[name]
    return jobs, models


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Runs these engines in one process for each rank, since importing vLLM costs the most."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("deployments")
    tinies = {"dense": DENSE, "experts": EXPERTS, "others": EXPERTS}
    tinies["shared"] = dataclasses.replace(EXPERTS, orders="share")
    tinies["fp8"] = TinyFp8(fp8_config, (128, 128))
    models = {name: tiny.write(root / name) for name, tiny in tinies.items()}
    jobs = {}
    for name, targets, flags in [
        ("dense", "_proj", {}),
        ("fp8", "_proj", {}),
        ("experts", r"(attn|shared_expert)\..*_proj", {"lora_target_modules": LINEAR_LAYERS}),
    ]:
        adapter = root / f"{name}-adapter"
        models[f"{name}-adapted"] = write_adapter(adapter, models[name], targets)
        jobs[f"{name}-lora"] = job(root / name, adapter=adapter, **LORA, **flags)
    draft = {"model": str(root / "dense"), "quantization": "ckq", "num_speculative_tokens": 3}
    jobs["draft"] = job(
        root / "dense", tokens=12, speculative_config=draft, disable_log_stats=False
    )
    dummy = {"load_format": "dummy", "reload_from": root / "shared"}
    jobs["dummy-reload"] = job(root / "shared", **dummy)
    if torch.cuda.device_count() == 1:
        return run_jobs(jobs, root), models
    models["mixed"] = _write_mixed(root / "mixed")
    spread = {"mixed": job(root / "mixed", **LAUNCHED)}
    for name, flags in TWO_RANKS.items():
        spread[name] = job(root / "experts", reload_from=root / "others", **flags)
    models["gpt-oss"] = TinyGptOss().write(root / "gpt-oss")
    for name in ("tensor", "expert"):
        spread[f"gpt-oss-{name}"] = job(root / "gpt-oss", **TWO_RANKS[name])
    if not ON_GPU:
        adapted, pairs = _lora_on_experts(root)
        jobs, models = jobs | adapted, pairs | models
    return run_jobs(spread | jobs, root, ranks=2), models


@pytest.fixture(scope="module")
def adapted_experts(request, tmp_path_factory):
    """On a GPU they have their own process, so that they can run without the other engines."""
    if not ON_GPU:
        return request.getfixturevalue("served")
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("adapted")
    jobs, models = _lora_on_experts(root)
    return run_jobs(jobs, root), models


@pytest.mark.parametrize("name", ["dense", "fp8", "experts"])
def test_lora_on_linear_layers(served, name):
    (results, models), precision = served, "fp8" if name == "fp8" else "bfloat16"
    result = results[f"{name}-lora"]
    assert_same_answers(result, models[name], precision)
    assert_same_answers(result["adapted"], models[f"{name}-adapted"], precision)
    with pytest.raises(AssertionError):
        assert_same_answers(result["adapted"], models[name], precision)
    assert result["expert_methods"] == ["CkqMoEMethod"] * (2 if name == "experts" else 0)


def test_speculative_decoding_with_a_ckq_draft_model(served):
    """The draft is the model itself, so only rounding can reject one of its tokens."""
    results, models = served
    assert_same_answers(results["draft"], models["dense"])
    counters = results["draft"]["counters"]
    drafted = counters["vllm:spec_decode_num_draft_tokens"]
    assert counters["vllm:spec_decode_num_accepted_tokens"] > drafted / 2 > 0


def test_real_weights_and_orders_replace_dummy_ones(served):
    results, models = served
    assert_same_answers(results["dummy-reload"], models["shared"])
    assert results["dummy-reload"]["addresses_kept"]


@two_ranks
def test_two_ranks_that_share_int4_groups_and_fp8_blocks(served):
    """The ranks cut the blocks along N and along K."""
    result = served[0]["mixed"]
    assert_same_answers(result, served[1]["mixed"])
    assert "gate_up_proj [384 x 256, fp8 block 128 x 128, 16-bit activations]" in result["log"]
    assert result["expert_methods"] == ["CkqMoEMethod"] * 2


@two_ranks
@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_reload_an_act_order_model(served, name):
    result, model = served[0][name], served[1]["others"]
    assert_same_answers(result, model)
    assert result["addresses_kept"]
    assert result["expert_methods"] == ["CkqMoEMethod"] * (1 if name == "pipeline" else 2)
    assert f"[{4 if name == 'expert' else 8} experts of" in result["log"]


@two_ranks
@pytest.mark.parametrize(
    ("name", "share"), [("tensor", "4 experts of 96"), ("expert", "2 experts of 160")]
)
def test_two_ranks_serve_gpt_oss(served, name, share):
    """Tensor parallelism gives the ranks three and two of the five groups."""
    result = served[0][f"gpt-oss-{name}"]
    assert_same_answers(result, served[1]["gpt-oss"])
    assert f"[{share} x 192, MXFP4" in result["log"]


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(tmp_path, level):
    """Level 2 drops the weights, so others are loaded. vLLM's CPU worker does not sleep."""
    models = [EXPERTS.write(tmp_path / name) for name in ("first", "second")]
    steps = {"sleep": level, "reload_from": tmp_path / "second" if level == 2 else None}
    sleeper = job(tmp_path / "first", enable_sleep_mode=True, **steps)
    result = run_jobs({"sleep": sleeper}, tmp_path)["sleep"]
    assert_same_answers(result, models[level - 1])
    assert "to fall asleep" in result["log"]


@pytest.mark.parametrize("case", LORA_ON_EXPERTS)
def test_lora_on_experts(adapted_experts, case):
    result, (model, merged) = (part[case] for part in adapted_experts)
    assert_same_answers(result, model)
    assert_same_answers(result["adapted"], merged)
    with pytest.raises(AssertionError):
        assert_same_answers(result["adapted"], model)
    assert result["expert_methods"] == ["CkqMoEMethod"] * 2
    assert case != "lora-graphs" or "Graph capturing finished" in result["log"]
