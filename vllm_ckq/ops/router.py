"""An MoE router's two steps. The first is also `torch.ops.ckq.router_logits`."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.ops.product import ACTIVATION_DTYPES, aligned
from vllm_ckq.target import Target

if TYPE_CHECKING:
    from vllm_ckq.backends.triton.router import Logits, TopK

MOST_EXPERTS = 1024  # One warp holds a token's logits.
_MOST_COLUMNS = 2**14
_MOST_PRODUCTS = 2**21  # Each token reads the weight anew, so beyond this torch's GEMM is faster.


@functools.cache
def _logits_kernel(device: torch.device, dtype: torch.dtype, k: int) -> "Logits":
    from vllm_ckq.backends.triton.router import load_logits  # See `plan_for`.

    return load_logits(Target.of(device), dtype, k)


@functools.cache
def _top_k_kernel(
    device: torch.device, dtype: torch.dtype, count: int, k: int, renormalize: bool
) -> "TopK":
    from vllm_ckq.backends.triton.router import load_top_k

    return load_top_k(Target.of(device), dtype, count, k, renormalize)


def has_logits_kernel(x: Tensor, weight: Tensor) -> bool:
    """Return whether `logits` takes these."""
    k, dense = weight.shape[1], x.ndim == 2 and weight.is_contiguous()
    alike = x.dtype == weight.dtype and x.dtype in ACTIVATION_DTYPES and x.shape[-1] == k
    return dense and alike and k <= _MOST_COLUMNS and not k % ALIGNMENT


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.cuda.device_of(x):
        kernel = _logits_kernel(x.device, x.dtype, x.shape[1])  # Any first call compiles it.
        few = len(x) * weight.numel() <= _MOST_PRODUCTS
        return kernel(aligned(x), weight, bias) if few else linear(x, weight, bias)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`. No kernel just before it may have written those two."""
    operator = torch.ops.ckq.router_logits if torch.compiler.is_compiling() else _logits
    y: Tensor = operator(x, weight, bias)
    return y


def top_k(
    scores: Tensor, k: int, renormalize: bool, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the softmax's `k` largest values in each row, and their ids. See `TopK`."""
    with torch.cuda.device_of(scores):
        kernel = _top_k_kernel(scores.device, scores.dtype, scores.shape[1], k, renormalize)
        return kernel(scores.contiguous(), padding)


_library = torch.library.Library("ckq", "FRAGMENT")
_library.define("router_logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("router_logits", _logits, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ckq::router_logits", lambda x, w, bias: x.new_empty(x.shape[0], w.shape[0]), lib=_library
)
