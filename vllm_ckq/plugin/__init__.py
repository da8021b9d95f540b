"""vLLM's entry points. This package holds the only code that imports vLLM."""

import os

# The CUDA wheel runs its sampler's Triton kernels in the interpreter when it sees no device.
_CPU_REQUIRED = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_CPU_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def cpu_requested() -> bool:
    """Return whether the user set `CKQ_CPU=1`."""
    return os.environ.get("CKQ_CPU") == "1"


def register() -> None:
    """Make `--quantization ckq` known to vLLM."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from vllm_ckq.plugin.entry import NAME, CkqConfig

    register_quantization_config(NAME)(CkqConfig)


def cpu_platform() -> str | None:
    """Return the CPU platform's class name under `CKQ_CPU=1`, and None otherwise."""
    if not cpu_requested():
        return None
    os.environ.update({**_CPU_DEFAULTS, **os.environ, **_CPU_REQUIRED})
    return "vllm_ckq.plugin.cpu_platform.TorchCpuPlatform"
