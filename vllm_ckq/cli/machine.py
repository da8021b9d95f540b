"""Finds out where the demo can run."""

from pathlib import Path

import torch

from vllm_ckq.plugin import cpu_requested

AMD_COMPUTE_DRIVER = Path("/dev/kfd")
NVIDIA_DRIVER = Path("/dev/nvidiactl")


class MachineError(Exception):
    """There is a GPU, and the installed software cannot use it."""


def find_gpu() -> str | None:
    """Return the name of the GPU to serve on, or None for the CPU."""
    if cpu_requested():
        return None
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if AMD_COMPUTE_DRIVER.exists() and torch.version.hip:
        problem = "torch cannot open this machine's AMD GPU. Is your user in the render group?"
    elif AMD_COMPUTE_DRIVER.exists():
        problem = (
            f"this machine has an AMD GPU, but its vLLM and torch {torch.__version__} are not ROCm "
            "builds. Activate the environment of your ROCm vLLM (Python 3.14), run `pip install .` "
            "in the vllm-ckq checkout, and then `ckq demo`."
        )
    elif NVIDIA_DRIVER.exists():
        problem = (
            f"torch {torch.__version__} cannot open this machine's NVIDIA GPU. Check the driver's "
            "version and CUDA_VISIBLE_DEVICES."
        )
    else:
        return None
    raise MachineError(f"{problem} To use the CPU instead, set CKQ_CPU=1.")
