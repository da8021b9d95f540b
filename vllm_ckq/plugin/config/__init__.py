"""The `ckq` quantization configs, one for each family of checkpoints."""

import copy
from collections.abc import Mapping
from typing import Any

from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin import router
from vllm_ckq.plugin.config.auto_round import CkqAutoRoundConfig
from vllm_ckq.plugin.config.awq import CkqAwqConfig
from vllm_ckq.plugin.config.base import CkqConfigBase
from vllm_ckq.plugin.config.compressed_tensors import CkqCompressedTensorsConfig
from vllm_ckq.plugin.config.fp8 import CkqFp8Config
from vllm_ckq.plugin.config.gpt_oss import CkqGptOssConfig
from vllm_ckq.plugin.config.gptq import CkqGptqConfig
from vllm_ckq.plugin.config.modelopt import CkqModelOptConfig
from vllm_ckq.plugin.config.quark import CkqQuarkConfig
from vllm_ckq.plugin.method import logger

_CONFIGS: dict[str, type[CkqConfigBase]] = {
    "auto-round": CkqAutoRoundConfig,
    "awq": CkqAwqConfig,
    "compressed-tensors": CkqCompressedTensorsConfig,
    "fp8": CkqFp8Config,
    "gpt_oss_mxfp4": CkqGptOssConfig,
    "gptq": CkqGptqConfig,
    "modelopt_mxfp8": CkqModelOptConfig,
    "quark": CkqQuarkConfig,
}
_RENAMED_BY_VLLM = {"inc": "auto-round", "auto_awq": "awq", "auto_gptq": "gptq"}
# Other formats share these names. vLLM tells them apart before any config is made.
_SHARED_NAMES = {"mxfp4": "gpt_oss_mxfp4", "modelopt": "modelopt_mxfp8"}
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")

router.install()


def config_for(settings: Mapping[str, Any]) -> CkqConfigBase:
    """Return the config for a checkpoint's `quantization_config`."""
    if vllm.envs.VLLM_BATCH_INVARIANT:
        raise ValueError("ckq picks kernels by batch size, so VLLM_BATCH_INVARIANT cannot hold")
    method = str(settings.get("quant_method")).lower()
    method = _SHARED_NAMES.get(method, method)
    if method not in _CONFIGS:
        raise ValueError(f"ckq reads the quant_method {list(_CONFIGS)}, not {method!r}")
    config: CkqConfigBase = _CONFIGS[method].from_config(copy.deepcopy(settings))
    return config


def _stock_method(settings: Mapping[str, Any], hf_config: object) -> str:
    """Return the method that vLLM picks without the flag. Those for one model are listed last."""
    for name in reversed(vllm.QUANTIZATION_METHODS):
        candidate = vllm.get_quantization_config(name)
        if claimed := candidate.override_quantization_method(settings, None, hf_config=hf_config):
            return str(claimed)
    return str(settings["quant_method"])


def stock_method_instead(settings: Mapping[str, Any], hf_config: object) -> str | None:
    """Return vLLM's own method for a checkpoint in which ckq can serve no layer, and log that."""
    method = _stock_method(settings, hf_config)
    if _RENAMED_BY_VLLM.get(method, method) in _CONFIGS:
        reason = config_for(settings).why_no_layer()
    else:
        reason = "ckq has no kernel for that format"
    if reason is None:
        return None
    logger.warning_once("ckq leaves this checkpoint to vLLM's %s kernels: %s", method, reason)
    return method


def config_from_files(model: str, revision: str | None) -> CkqConfigBase:
    """Return the config for a checkpoint that keeps its settings out of `config.json`."""
    for name in _SETTINGS_FILES:
        if settings := vllm.get_hf_file_to_dict(name, model, revision):
            # Early AutoAWQ and AutoGPTQ did not name themselves.
            guess = "awq" if "zero_point" in settings else "gptq"
            return config_for({"quant_method": guess} | settings)
    raise ValueError(
        "--quantization ckq needs a quantized checkpoint, but config.json has no "
        "quantization_config, and there is no quantize_config.json. Quantize the model to W4A16, "
        "fp8 or MX, or serve it without the flag."
    )
