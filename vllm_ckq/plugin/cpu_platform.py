"""Runs vLLM's GPU wheel on a CPU, slowly, for tests and the demo. `CKQ_CPU=1` turns it on."""

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform with plain torch in place of the C++ kernels that the wheel lacks."""

    @classmethod
    def import_kernels(cls) -> None:
        """The GPU wheel has no CPU library to import."""

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """Return the class that applies LoRA adapters."""
        return "vllm_ckq.plugin.cpu_lora.TorchPunicaWrapper"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Select the worker, and torch's own version of each custom operator."""
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_ckq.plugin.cpu_worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.model_config and vllm_config.model_config.enforce_eager:
            # Sharded embeddings compile even then, and Inductor would need a C++ compiler.
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        if vllm_config.model_config and vllm_config.model_config.use_mla:
            vllm_config.attention_config.backend = AttentionBackendEnum.CPU_MLA  # AMX's is C++.
        super().check_and_update_config(vllm_config)
