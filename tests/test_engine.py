"""Real vLLM engines on tiny checkpoints, against an fp32 Transformers model."""

import hashlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import (
    ACT_ORDER,
    GPTQMODEL,
    auto_round_config,
    awq_config,
    compressed_mx_config,
    compressed_tensors_config,
    edit_config,
    fp8_config,
    gptq_config,
    quark_config,
)
from tests.tiny_models import (
    ON_GPU,
    SPARSE,
    Tiny,
    TinyFp8,
    TinyMx,
    assert_ckq_serves_all_but,
    assert_finite_answers,
    assert_same_answers,
    dense_model,
    edit_tensors,
    job,
    qwen3_model,
    run_jobs,
    stored_bytes,
    with_config,
    with_tensor,
)

pytestmark = pytest.mark.engine

FP16 = {"dtype": "float16", "scale_dtype": torch.float16}
PLAIN = Tiny(compressed_tensors_config, 128, True)
GOOD = {
    "ct-g128": PLAIN,
    "ct-g32-zeros-fp16": Tiny(compressed_tensors_config, 32, False, **FP16),
    "ct-channel-odd-sizes": Tiny(compressed_tensors_config, None, False, intermediate=101),
    "ct-ignored-layer": Tiny(
        compressed_tensors_config,
        64,
        True,
        settings={"ignore": ["lm_head", "re:.*down_proj"]},
        unquantized=("lm_head", "down_proj"),
    ),
    "gptq-g128-fp16": Tiny(gptq_config, 128, True, **FP16),
    "gptq-g64-zeros-fp16-scales": Tiny(
        gptq_config, 64, False, scale_dtype=torch.float16, settings=GPTQMODEL
    ),
    "gptq-v2-channel": Tiny(
        gptq_config, None, False, **FP16, settings={"checkpoint_format": "gptq_v2"}
    ),
    "gptq-head": Tiny(gptq_config, 32, False, **FP16, settings={"lm_head": True}, unquantized=()),
    "gptq-act-order": Tiny(gptq_config, 96, False, **FP16, settings=ACT_ORDER, orders="own"),
    "ct-act-order": Tiny(
        compressed_tensors_config, 128, True, settings={"actorder": "group"}, orders="share"
    ),
    "quark-head": Tiny(quark_config, 256, True, **FP16, settings={"exclude": []}, unquantized=()),
    "auto-round": Tiny(auto_round_config, 16, False, settings={"packing_format": "auto_round"}),
    "awq-g128-fp16": Tiny(awq_config, 128, False, **FP16),
    "awq-ragged-group": Tiny(awq_config, 64, False, scale_dtype=torch.float16, intermediate=200),
}
DOWN = "model.layers.1.mlp.down_proj"


BAD = {
    "unquantized": (with_config(quantization_config=None), "needs a quantized checkpoint"),
    "act-order-without-its-index": (
        with_config(quantization_config=compressed_tensors_config(128, True, actorder="group")),
        "model.layers.0.self_attn.o_proj: weight_g_idx is missing",
    ),
    "marlin-file": (
        with_config(quantization_config=gptq_config(128, True, checkpoint_format="marlin")),
        "not 'marlin'",
    ),
    "awq-gemv": (with_config(quantization_config=awq_config(128, version="gemv")), "not 'gemv'"),
    "missing-scale": (
        with_tensor(f"{DOWN}.weight_scale", lambda t: None),
        f"{DOWN}: weight_scale is missing",
    ),
    "missing-shard": (
        with_tensor("model.layers.0.self_attn.k_proj.weight_packed", lambda t: None),
        "model.layers.0.self_attn.qkv_proj: weight_packed is missing",
    ),
    "surplus-scales": (
        with_tensor(f"{DOWN}.weight_scale", lambda t: t.repeat(1, 2)),
        f"{DOWN}: the checkpoint's weight_scale is torch.bfloat16 [256, 6]",
    ),
    "short-weight": (
        with_tensor(f"{DOWN}.weight_packed", lambda t: t[:-1]),
        f"{DOWN}: the checkpoint's weight_packed is torch.int32 [255, 48]",
    ),
    "infinite-scale": (
        with_tensor(f"{DOWN}.weight_scale", lambda t: t / 0),
        f"{DOWN}: scales hold a NaN or an infinity, in the checkpoint's weight_scale",
    ),
}
BAD_FLAGS = {
    "unknown-setting": ({"additional_config": {"ckq": {"speed": 11}}}, "the ckq settings are"),
    "unknown-backend": (
        {"additional_config": {"ckq": {"backend": "fast"}}},
        "backend must be one of",
    ),
    "fp32": ({"dtype": "float32"}, "float32 is not supported"),
}


def _digest(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir()}


def _quantize_with_the_library(folder):
    """Returns the model as compressed-tensors itself decodes it."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    from vllm_ckq.cli.quantize import save_quantized

    model, copy = dense_model(), dense_model()
    copy.load_state_dict(model.state_dict())
    save_quantized(copy.bfloat16(), folder, 64, symmetric=False)
    stored = load_file(folder / "model.safetensors")
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            scales = stored[f"{name}.weight_scale"].float()
            values = unpack_from_int32(stored[f"{name}.weight_packed"], 4, layer.weight.shape)
            zeros = unpack_from_int32(
                stored[f"{name}.weight_zero_point"], 4, scales.shape, packed_dim=0
            )
            decoded = (
                (values.unflatten(1, (-1, 64)) - zeros[..., None]) * scales[..., None]
            ).flatten(1)
            assert (decoded - layer.weight).norm() < 0.12 * layer.weight.norm()
            layer.weight.copy_(decoded)
    return model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Runs these engines in one process, since importing vLLM costs more than any of them."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("engines")
    models = {name: tiny.write(root / name) for name, tiny in GOOD.items()}
    models["library"] = _quantize_with_the_library(root / "library")
    jobs = {name: job(root / name) for name in models}
    models["reload"] = GOOD["gptq-g128-fp16"].write(root / "reload")
    jobs["reload"] = job(root / "gptq-g128-fp16", reload_from=root / "reload")
    models["settings-file"] = GOOD["gptq-act-order"].write(root / "settings-file")
    settings = json.dumps(gptq_config(96, False, **ACT_ORDER))
    (root / "settings-file/quantize_config.json").write_text(settings)
    edit_config(root / "settings-file", quantization_config=None)
    jobs["settings-file"] = job(root / "settings-file")
    PLAIN.write(root / "8-bit")
    edit_config(root / "8-bit", quantization_config=gptq_config(128, True, bits=8))
    jobs["8-bit"] = job(root / "8-bit", load_format="dummy")
    jobs["dummy"] = job(root / "awq-g128-fp16", load_format="dummy")
    models["no-flag"] = dense_model()
    models["no-flag"].save_pretrained(root / "no-flag")
    jobs["no-flag"] = job(root / "no-flag", quantization=None, dtype="bfloat16")
    jobs["no-flag-w4a16"] = job(root / "ct-g128", quantization=None)
    for name, (damage, _) in BAD.items():
        PLAIN.write(root / name)
        damage(root / name)
        jobs[name] = job(root / name)
    jobs |= {name: job(root / "ct-g128", **flags) for name, (flags, _) in BAD_FLAGS.items()}
    before = {folder: _digest(folder) for folder in root.iterdir()}
    results = run_jobs(jobs, root)
    assert before == {folder: _digest(folder) for folder in before}, "a checkpoint was changed"
    for name, result in results.items():
        result |= {"model": models.get(name), "folder": root / name}
    return results


@pytest.mark.parametrize("name", [*GOOD, "library"])
def test_answers_match_transformers(served, name):
    tiny = GOOD.get(name, PLAIN)
    assert_same_answers(served[name], served[name]["model"], tiny.dtype)
    assert_ckq_serves_all_but(served[name], tiny.unquantized)


def test_the_comparison_tells_models_apart(served):
    with pytest.raises(AssertionError):
        assert_same_answers(served["gptq-g128-fp16"], served["reload"]["model"])


@pytest.mark.parametrize(
    "name", ["ct-g128", "ct-g32-zeros-fp16", "gptq-g128-fp16", "awq-g128-fp16", "ct-act-order"]
)
def test_one_copy_of_each_weight_stays(served, name):
    stored = stored_bytes(served[name], "_proj.")
    assert served[name]["bytes"] <= 1.05 * stored


def test_the_log_names_our_kernels(served):
    log = served["ct-g128"]["log"]
    assert "ckq serves model.layers.*.self_attn.qkv_proj [512 x 256, group 128, symmetric]" in log
    assert ("with reference" in log) != ON_GPU
    assert "CkqLinearMethod" in log
    assert "WNA16" not in log


@pytest.mark.parametrize("name", GOOD)
def test_the_log_warns_only_of_casts_that_happen(served, name):
    """The tensors that are not quantized are stored in bf16."""
    doubted = set(re.findall(r"load weight \S+\.(\w+) with dtype", served[name]["log"]))
    assert doubted == ({"weight"} if GOOD[name].dtype == "float16" else set())


def test_reloaded_weights_serve_from_the_same_addresses(served):
    assert_same_answers(served["reload"], served["reload"]["model"], "float16")
    assert served["reload"]["addresses_kept"]


def test_dummy_weights_load(served):
    assert_finite_answers(served["dummy"])


def test_settings_may_lie_in_quantize_config_json(served):
    assert_same_answers(served["settings-file"], served["settings-file"]["model"], "float16")


def test_a_format_without_a_ckq_kernel_goes_to_stock_code(served):
    """That has no kernel on our CPU platform either, so only a GPU gets to answer."""
    log = served["8-bit"]["log"]
    assert "to vLLM's auto_gptq kernels: ckq has no kernel for 8-bit weights" in log
    assert "quantization=auto_gptq" in log
    if ON_GPU:
        assert set(served["8-bit"]["methods"].values()) == {"AutoGPTQLinearMethod"}


def test_nothing_changes_without_the_flag(served):
    assert_same_answers(served["no-flag"], served["no-flag"]["model"])
    # Stock vLLM has no W4A16 kernel on our CPU platform, so there it fails by itself.
    stock = served["no-flag-w4a16"]
    assert "quantization=compressed-tensors" in stock["log"]
    assert "Ckq" not in stock["log"]
    if ON_GPU:
        assert_same_answers(stock, served["ct-g128"]["model"])


@pytest.mark.parametrize("name", [*BAD, *BAD_FLAGS])
def test_bad_input_stops_with_its_cause(served, name):
    assert (BAD | BAD_FLAGS)[name][1] in served[name].get("error", "it loaded")


COMPILED = {
    "int4": GOOD["gptq-g64-zeros-fp16-scales"],
    "own_model": Tiny(awq_config, 128, False, make_model=qwen3_model),
    "act_order": GOOD["gptq-act-order"],
    "shared_order": Tiny(gptq_config, 128, True, settings=ACT_ORDER, orders="share"),
    "fp8_block": TinyFp8(fp8_config, (128, 128), make_model=qwen3_model),
    "fp8_static": TinyFp8(fp8_config, (None, None), "static"),
    "experts": Tiny(awq_config, 128, False, **SPARSE),
    "mx_experts": TinyMx(compressed_mx_config),
}


# vLLM's pool of CUDA graphs lasts as long as its process, so only the CPU's engines share one.
@pytest.mark.parametrize("names", list(COMPILED) if ON_GPU else ["+".join(COMPILED)])
def test_default_compilation(tmp_path, names):
    """That is torch.compile, with CUDA graphs on a GPU."""
    models = {name: COMPILED[name].write(tmp_path / name) for name in names.split("+")}
    # Inductor's CPU code needs a C++ compiler, which a fresh machine lacks.
    flags = (
        {} if ON_GPU else {"compilation_config": {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}}
    )
    jobs = {name: job(tmp_path / name, enforce_eager=False, **flags) for name in models}
    for name, result in run_jobs(jobs, tmp_path).items():
        assert_same_answers(result, models[name], "fp8" if "fp8" in name else "bfloat16")
        assert not ON_GPU or "Graph capturing finished" in result["log"]
        fusible = name not in ("act_order", "experts", "mx_experts")
        if fusible and ON_GPU and torch.cuda.get_device_capability() == (9, 0):
            assert "ckq fuses a norm and silu into linear layers" in result["log"]
            rotates = "ckq fuses the rotary embedding and its norms" in result["log"]
            assert rotates == (COMPILED[name].make_model is qwen3_model)


@pytest.mark.gpu
def test_an_8_bit_layer_stays_with_stock_code(tmp_path):
    rule = {"+:.*down_proj": {"bits": 8}}
    model = Tiny(gptq_config, 128, True, **FP16, settings={"dynamic": rule}).write(
        tmp_path / "model"
    )

    def widen(tensors):
        """Code q with zero point 8 is the byte q + 120 with zero point 128."""
        for name in [name for name in tensors if name.endswith("down_proj.qweight")]:
            words = tensors[name].T
            codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1)
            tensors[name] = (
                (codes + 120).to(torch.uint8).contiguous().view(torch.int32).T.contiguous()
            )
            zeros = name.replace("qweight", "qzeros")
            tensors[zeros] = torch.full_like(tensors[zeros].repeat(1, 2), 0x7F7F7F7F)

    edit_tensors(tmp_path / "model", widen)
    result = run_jobs({"mixed": job(tmp_path / "model")}, tmp_path)["mixed"]
    assert_same_answers(result, model, "float16")
    assert result["methods"][DOWN] == "AutoGPTQLinearMethod"
    assert result["methods"]["model.layers.1.mlp.gate_up_proj"] == "CkqLinearMethod"
