"""`x[..., columns]` for an act-order layer, as a function and as `torch.ops.ckq.gather`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ckq.backends.base import ALIGNMENT
from vllm_ckq.ops.product import aligned
from vllm_ckq.target import Target

Gather = Callable[[Tensor, Tensor], Tensor]


@functools.cache
def _kernel(device: torch.device, k: int, width: int) -> Gather:
    from vllm_ckq.backends.triton.gather import load_gather  # It imports Triton: see `plan_for`.

    with torch.cuda.device(device):
        return load_gather(Target.of(device), k, width)


def _in_torch(x: Tensor, columns: Tensor) -> Tensor:
    return x.index_select(-1, columns)


def _operator(x: Tensor, columns: Tensor) -> Tensor:
    rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], len(columns))
    if not len(rows):
        return x.new_empty(shape)
    with torch.cuda.device_of(x):
        return _kernel(x.device, x.shape[-1], len(columns))(aligned(rows), columns).view(shape)


def gatherer(k: int, columns: Tensor) -> Gather:
    """Return the fastest function for rows of `k` 16-bit values and int32 columns like these.

    Its kernel is compiled by then. torch.compile can fuse torch's gather into the maker of x.
    """
    from vllm_ckq.backends.triton.gather import MOST_COLUMNS

    width = len(columns)
    if Target.of(columns.device).sm != 90 or max(k, width) > MOST_COLUMNS or width % ALIGNMENT:
        return _in_torch
    _kernel(columns.device, k, width)
    operator: Gather = torch.ops.ckq.gather
    return operator


_library = torch.library.Library("ckq", "FRAGMENT")
_library.define("gather(Tensor x, Tensor columns) -> Tensor")
_library.impl("gather", _operator, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ckq::gather", lambda x, columns: x.new_empty(*x.shape[:-1], len(columns)), lib=_library
)
