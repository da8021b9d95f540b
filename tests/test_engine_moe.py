"""Real vLLM engines whose routed experts ckq serves, against an fp32 Transformers model."""

import copy
import functools

import pytest
import torch

from tests.checkpoints import (
    ACT_ORDER,
    GPTQMODEL,
    auto_round_config,
    awq_config,
    compressed_fp8_config,
    compressed_mx_config,
    compressed_tensors_config,
    fp8_config,
    gptq_config,
    modelopt_config,
    quark_config,
    quark_mx_config,
)
from tests.tiny_models import (
    MLA_ENGINE,
    ON_GPU,
    SPARSE,
    Tiny,
    TinyFp8,
    TinyGptOss,
    TinyMx,
    assert_finite_answers,
    assert_same_answers,
    job,
    latent_model,
    run_jobs,
    sparse_model,
    stored_bytes,
    with_tensor,
)

pytestmark = pytest.mark.engine

INT4 = SPARSE | {"intermediate": 128}
FP8 = SPARSE | {"make_model": functools.partial(sparse_model, 128)}
FP16 = {"dtype": "float16", "scale_dtype": torch.float16}
PLAIN = Tiny(compressed_tensors_config, 128, False, **INT4)
GOOD = {
    "ct": PLAIN,
    "gptq-zeros": Tiny(gptq_config, 64, False, **FP16, settings=GPTQMODEL, **INT4),
    "awq": Tiny(awq_config, 128, False, scale_dtype=torch.float16, **INT4),
    "quark": Tiny(quark_config, 32, False, **INT4),
    "auto-round": Tiny(auto_round_config, 64, True, **INT4),
    "mla-act-order": Tiny(
        gptq_config,
        64,
        False,
        settings=ACT_ORDER,
        orders="own",
        make_model=lambda _: latent_model(1),
    ),
    "fp8-ragged": TinyFp8(
        fp8_config, (128, 128), **SPARSE | {"make_model": functools.partial(sparse_model, 200)}
    ),
    "ct-fp8-channel": TinyFp8(compressed_fp8_config, (1, None), None, **FP8),
    "fp8-static": TinyFp8(fp8_config, (None, None), "static", **FP8),
    "mla": TinyFp8(fp8_config, (128, 128), make_model=functools.partial(latent_model, 1)),
    "ct-mxfp4": TinyMx(compressed_mx_config),
    "quark-mxfp4": TinyMx(quark_mx_config, dtype="float16"),
    "modelopt-mxfp8": TinyMx(modelopt_config, torch.float8_e4m3fn),
    "gpt-oss": TinyGptOss(),
}
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Runs these engines in one process, since importing vLLM costs more than any of them."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("moe-engines")
    models = {name: tiny.write(root / name) for name, tiny in GOOD.items()}
    jobs = {name: job(root / name) for name in GOOD}
    jobs |= {name: job(root / name, **MLA_ENGINE) for name in GOOD if "mla" in name}
    models["reload"] = GOOD["awq"].write(root / "reload")
    jobs["reload"] = job(root / "awq", reload_from=root / "reload")
    models["mx-reload"] = GOOD["gpt-oss"].write(root / "mx-reload")
    jobs["mx-reload"] = job(root / "gpt-oss", reload_from=root / "mx-reload", load_format="dummy")
    jobs["dummy"] = job(root / "ct", load_format="dummy")
    PLAIN.write(root / "missing")
    with_tensor(f"{EXPERTS}.5.up_proj.weight_scale", lambda t: None)(root / "missing")
    jobs["missing"] = job(root / "missing")
    results = run_jobs(jobs, root)
    for name, result in results.items():
        result |= {"model": models.get(name), "folder": root / name}
    return results


@pytest.mark.parametrize("name", GOOD)
def test_answers_match_transformers(served, name):
    precision = "fp8" if getattr(GOOD[name], "activations", None) else GOOD[name].dtype
    assert_same_answers(served[name], served[name]["model"], precision)
    assert set(served[name]["expert_methods"]) == {"CkqMoEMethod"}


def test_the_comparison_notices_two_swapped_experts(served):
    model = copy.deepcopy(served["ct"]["model"])
    for layer in model.model.layers:
        downs = layer.mlp.experts.down_proj
        downs[:2] = downs[:2].flip(0)
    with pytest.raises(AssertionError):
        assert_same_answers(served["ct"], model)


@pytest.mark.parametrize(
    "name", ["ct", "awq", "ct-fp8-channel", "mla", "ct-mxfp4", "modelopt-mxfp8"]
)
def test_one_copy_of_each_expert_stays(served, name):
    stored = stored_bytes(served[name], ".experts.")
    assert stored * 0.99 <= served[name]["expert_bytes"] <= stored * 1.05


def test_the_log_names_our_kernels(served):
    log = served["ct"]["log"]
    assert "serves model.layers.*.mlp.experts [8 experts of 128 x 256, group 128, asymm" in log
    assert ("asymmetric] with reference" in log) != ON_GPU
    assert "CkqMoEMethod" in log
    assert "WNA16" not in log


def test_the_router_is_ours_on_hopper_alone(served):
    on_hopper = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    assert served["gpt-oss"]["own_top_k"] == on_hopper
    assert ("CkqGateMethod" in served["gpt-oss"]["methods"].values()) == on_hopper


@pytest.mark.parametrize("name", ["reload", "mx-reload"])
def test_reloaded_experts_serve_from_the_same_addresses(served, name):
    assert_same_answers(served[name], served[name]["model"])
    assert served[name]["addresses_kept"]


def test_dummy_experts_load(served):
    assert_finite_answers(served["dummy"])


def test_a_missing_tensor_stops_with_its_name(served):
    error = served["missing"].get("error", "it loaded")
    assert f"{EXPERTS}: 5.up_proj.weight_scale is missing" in error
