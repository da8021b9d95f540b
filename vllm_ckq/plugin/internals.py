"""Every internal vLLM name that the quantization plugin uses. A vLLM upgrade starts here."""

from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEKernel,
    FusedMoEKernelModularImpl,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_linear_transform_schemes,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.quark.utils import (
    should_ignore_layer as should_quark_ignore_layer,
)
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    is_layer_gptq_quantized,
    is_moe_layer_gptq_quantized,
    match_dynamic_override,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.model_executor.models.utils import logger as loader_logger
from vllm.model_executor.parameter import (
    BasevLLMParameter,
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PackedColumnParameter,
    PackedvLLMParameter,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

__all__ = [
    "FUSED_MOE_UNQUANTIZED_CONFIG",
    "QUANTIZATION_METHODS",
    "AutoAWQConfig",
    "AutoGPTQConfig",
    "BasevLLMParameter",
    "ChannelQuantScaleParameter",
    "CompilationMode",
    "CompressedTensorsConfig",
    "Fp8Config",
    "FusedMoEKernel",
    "FusedMoEKernelModularImpl",
    "FusedMoEMethodBase",
    "FusedTopKRouter",
    "GateLinear",
    "GptOssMxfp4Config",
    "INCConfig",
    "LinearBase",
    "LinearMethodBase",
    "LoRAExpertsMixin",
    "MoEPrepareAndFinalizeNoDPEPModular",
    "ModelOptMxFp8Config",
    "ModelWeightParameter",
    "PackedColumnParameter",
    "PackedvLLMParameter",
    "ParallelLMHead",
    "QuantizationConfig",
    "QuantizeMethodBase",
    "QuarkConfig",
    "RoutedExperts",
    "UnquantizedLinearMethod",
    "WeightsMapper",
    "current_platform",
    "envs",
    "get_current_vllm_config",
    "get_current_vllm_config_or_none",
    "get_hf_file_to_dict",
    "get_linear_transform_schemes",
    "get_moe_padding_mask",
    "get_quantization_config",
    "get_safetensors_params_metadata",
    "init_logger",
    "is_layer_gptq_quantized",
    "is_layer_skipped",
    "is_moe_layer_gptq_quantized",
    "loader_logger",
    "match_dynamic_override",
    "maybe_get_oot_by_class",
    "register_weight_loader_v2_supported_method",
    "replace_parameter",
    "scalar_types",
    "should_ignore_layer",
    "should_quark_ignore_layer",
]
