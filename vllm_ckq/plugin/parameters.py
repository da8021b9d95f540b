"""Parameters that receive one rank's share of a layer's checkpoint tensors."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from vllm_ckq import nibbles
from vllm_ckq.formats import Part, Scheme
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.weight import SCALE_DTYPES, QuantizedWeight

Loader = Callable[..., None]

# vLLM does not report a quantized tensor that the checkpoint lacks. So parameters start as values
# that no real row is made of.
_UNLOADED_CODES = {torch.int32: 0x0FF0F00F, torch.uint8: 255}
_DUMMY_CODES, _DUMMY_SCALE = {torch.int32: 0x79A68B57, torch.uint8: 7}, 2**-10


@dataclass(frozen=True)
class Shard:
    """A rank's share of a `full_n` x `full_k` layer: `outputs` rows of each part, `k` columns."""

    scheme: Scheme
    outputs: tuple[int, ...]
    k: int
    full_n: int
    full_k: int
    dtype: torch.dtype

    @property
    def n(self) -> int:
        """Output features on this rank."""
        return sum(self.outputs)

    @property
    def _whole_groups(self) -> bool:
        """Whether each rank can load its own scales. Otherwise all of them load all."""
        return self.scheme.group is not None and self.k % self.scheme.group == 0

    def register(self, layer: Module, prefix: str, loader: Loader) -> None:
        """Give the layer one parameter for each tensor that the checkpoint has for it."""
        for part in self.scheme.parts:
            layer.register_parameter(part.name, self._parameter(part, prefix, loader))
        for name in self.scheme.unused:
            sink = vllm.BasevLLMParameter(data=torch.empty(0), weight_loader=_discard)
            layer.register_parameter(name, sink)

    def _parameter(self, part: Part, prefix: str, loader: Loader) -> vllm.BasevLLMParameter:
        if part is self.scheme.values:
            split, inputs, full_inputs = True, self.k, self.full_k
        else:
            split, full_inputs = self._whole_groups, self.scheme.groups(self.full_k)
            inputs = self.scheme.groups(self.k) if split else full_inputs
        # vLLM cuts and joins whole words. Where a border falls inside one, the codes load unpacked.
        cuts = self.outputs if part.packed_dim == part.output_dim else (inputs,)
        packed = part.packed_dim is not None and not any(cut % nibbles.PER_WORD for cut in cuts)
        dtype = self.dtype if part.packed_dim is None else torch.int32 if packed else torch.uint8
        blank = _UNLOADED_CODES.get(dtype, math.nan)
        data = torch.full(part.shape(self.n, inputs, packed), blank, dtype=dtype)
        stored_dtypes: set[torch.dtype] = set()

        @functools.wraps(loader)
        def load(param: Tensor, loaded_weight: Tensor, *shard: object, **named: object) -> None:
            found = f"{loaded_weight.dtype} {list(loaded_weight.shape)}"
            try:
                stored = _checked(part, loaded_weight, full_inputs)
                if stored.is_floating_point():  # Scales keep their dtype, whatever the model's.
                    stored_dtypes.add(stored.dtype)
                    exact = functools.reduce(torch.promote_types, stored_dtypes)
                    param.data = param.data.to(exact)
                if dtype == torch.uint8:  # Drop the last word's padding too.
                    rows, columns = part.shape(self.full_n, full_inputs, packed=False)
                    stored = part.unpacked(stored)[:rows, :columns]
                loader(param, stored, *shard, **named)
            except (AssertionError, RuntimeError) as error:
                raise ValueError(
                    f"ckq cannot load {prefix}: the checkpoint's {part.name} is {found}, which "
                    f"does not fit the layer that config.json describes. {error}"
                ) from error

        axes = {"output_dim": part.output_dim} | (
            {"input_dim": 1 - part.output_dim} if split else {}
        )
        if packed:
            axes |= {"packed_dim": int(part.packed_dim or 0), "packed_factor": nibbles.PER_WORD}
            kind = vllm.PackedvLLMParameter if split else vllm.PackedColumnParameter
        else:
            kind = vllm.ModelWeightParameter if split else vllm.ChannelQuantScaleParameter
        parameter = kind(data=data, weight_loader=load, **axes)
        parameter.dummy_weight_value = _DUMMY_CODES.get(dtype, _DUMMY_SCALE)  # --load-format dummy
        return parameter

    def read(self, layer: Module) -> QuantizedWeight:
        """Return the weight that was loaded into the layer's parameters."""
        tensors = {part.name: getattr(layer, part.name).data for part in self.scheme.parts}
        for part in self.scheme.parts:
            tensor = tensors[part.name]
            blank = (
                tensor.isnan()
                if part.packed_dim is None
                else tensor == _UNLOADED_CODES[tensor.dtype]
            )
            if blank.all(1 - part.output_dim).any():
                raise ValueError(f"{part.name} is missing from the checkpoint, or blank")
        shared_scales = self.k != self.full_k and not self._whole_groups
        return self.scheme.read(
            tensors, self.n, self.k, cast(int, layer.tp_rank) * self.k if shared_scales else 0
        )


def _checked(part: Part, stored: Tensor, full_inputs: int) -> Tensor:
    """Catch what vLLM's loader would accept silently: it casts any dtype, and crops any surplus."""
    fits = stored.dtype in (SCALE_DTYPES if part.packed_dim is None else (torch.int32,))
    if not fits:
        raise RuntimeError("Its dtype is wrong.")
    axis = 1 - part.output_dim
    expected = part.shape(0, full_inputs)[axis]
    if stored.ndim != 2 or stored.shape[axis] != expected:
        raise RuntimeError(f"It should be a matrix with {expected} entries along axis {axis}.")
    return stored


def _discard(param: Tensor, loaded_weight: Tensor, *shard: object, **named: object) -> None:
    """Accept a tensor that the format stores and ckq does not need."""
