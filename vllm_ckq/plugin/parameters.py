"""Parameters that receive one rank's share of a layer's checkpoint tensors."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from vllm_ckq import nibbles
from vllm_ckq.formats import Part, Scheme
from vllm_ckq.formats.order import Sorting
from vllm_ckq.plugin import blanks
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.plugin.dtype_warnings import excuse_dtypes
from vllm_ckq.plugin.loading import Intake, checked_groups, explaining_misfits, naming_non_finite
from vllm_ckq.plugin.sorter import DUMMY_GROUP
from vllm_ckq.weight import QuantizedWeight

Loader = Callable[..., None]


@dataclass(frozen=True)
class Shard:
    """A rank's share of a `full_n` x `full_k` layer: `outputs` rows of each part, `k` columns."""

    scheme: Scheme
    outputs: tuple[int, ...]
    k: int
    full_n: int
    full_k: int
    dtype: torch.dtype
    _intakes: dict[Part, Intake] = field(default_factory=dict)

    @property
    def n(self) -> int:
        """Output features on this rank."""
        return sum(self.outputs)

    @property
    def _whole_groups(self) -> bool:
        """Whether each rank can load its own scales. Otherwise all of them load all."""
        group = self.scheme.group
        return group is not None and self.k % group == 0 and not self.scheme.order

    def _rows(self, part: Part) -> int:
        """The tallest block of rows that no border of a stored block, a part or a rank cuts."""
        return math.gcd(self.scheme.rows_of(part) or 0, self.full_n, *self.outputs)

    def register(self, layer: Module, prefix: str, loader: Loader) -> None:
        """Give the layer one parameter for each tensor that the checkpoint has for it."""
        parameters = {p.name: self._parameter(p, prefix, loader) for p in self.scheme.parts}
        parameters |= {name: sink() for name in self.scheme.unused}
        if index := self.scheme.index:
            parameters[index.name] = self._index(layer, index.name, prefix)
        register_all(layer, prefix, parameters)

    def _index(self, layer: Module, name: str, prefix: str) -> vllm.BasevLLMParameter:
        """Return a parameter with each matrix's whole index, or one that only checks them."""
        shard_ids = tuple(getattr(layer, "shard_ids", ()))
        shape = (len(self.outputs), self.full_k) if self.scheme.order else (0,)

        def load(param: Tensor, loaded_weight: Tensor, *shard: object, **named: object) -> None:
            shard_id = _shard_id(shard, named)
            with explaining_misfits(prefix, _label(name, shard_id), loaded_weight):
                groups = checked_groups(self.scheme, self.full_k, loaded_weight)
            covered = shard_id if isinstance(shard_id, tuple) else (shard_id,)
            for row in range(shape[0]):
                if shard_id is None or shard_ids[row] in covered:
                    param.data[row].copy_(groups)

        parameter = vllm.BasevLLMParameter(data=blanks.blank_index(shape), weight_loader=load)
        parameter.dummy_weight_value = DUMMY_GROUP
        return parameter

    def _parameter(self, part: Part, prefix: str, loader: Loader) -> vllm.BasevLLMParameter:
        if part is self.scheme.values:
            split, inputs, full_inputs = True, self.k, self.full_k
        elif part is self.scheme.input_scale:
            split, inputs, full_inputs = False, 1, 1
        else:
            split, full_inputs = self._whole_groups, self.scheme.groups(self.full_k)
            inputs = self.scheme.groups(self.k) if split else full_inputs
        # vLLM cuts and joins whole words. Where a border falls inside one, the codes load unpacked.
        cuts = self.outputs if part.packed_dim == part.output_dim else (inputs,)
        packed = part.packed_dim is not None and not any(cut % nibbles.PER_WORD for cut in cuts)
        rows = self._rows(part)
        data = blanks.blank(part, part.shape(self.n // rows, inputs, packed), self.dtype, packed)
        intake = Intake(part, self.full_n, full_inputs, self.scheme.rows_of(part), rows)
        self._intakes[part] = intake

        @functools.wraps(loader)
        def load(param: Tensor, loaded_weight: Tensor, *shard: object, **named: object) -> None:
            shard_id = _shard_id(shard, named)
            with explaining_misfits(prefix, _label(part.name, shard_id), loaded_weight):
                loader(param, intake.prepare(param, loaded_weight, shard_id), *shard, **named)

        axes = {"output_dim": part.output_dim} | (
            {"input_dim": 1 - part.output_dim} if split else {}
        )
        if packed or rows > 1:  # To vLLM's loaders, a scale over many rows is a word of them.
            factor = nibbles.PER_WORD if packed else rows
            axes |= {"packed_dim": int(part.packed_dim or 0), "packed_factor": factor}
            kind = vllm.PackedvLLMParameter if split else vllm.PackedColumnParameter
        else:
            kind = vllm.ModelWeightParameter if split else vllm.ChannelQuantScaleParameter
        parameter = kind(data=data, weight_loader=load, **axes)
        parameter.dummy_weight_value = blanks.dummy_value(part, data.dtype)
        return parameter

    def columns(self, layer: Module) -> range:
        """Return the input features that this rank holds."""
        first = 0 if self.k == self.full_k else cast(int, layer.tp_rank) * self.k
        return range(first, first + self.k)

    def read_groups(self, layer: Module, name: str) -> Tensor:
        """Return the loaded index of each matrix that has rows."""
        filled = [row for row, height in enumerate(self.outputs) if height]
        groups: Tensor = getattr(layer, name).data[filled]
        if blanks.is_blank(groups).any():
            raise blanks.missing(name, groups)
        return groups

    def read(self, layer: Module, sorting: Sorting | None = None) -> QuantizedWeight:
        """Return the weight that was loaded into the layer's parameters, as `Scheme.read` does."""
        tensors = {part.name: getattr(layer, part.name).data for part in self.scheme.parts}
        for part in self.scheme.parts:
            if blanks.is_blank(tensors[part.name]).all(1 - part.output_dim).any():
                raise blanks.missing(part.name, tensors[part.name])
        self._check_heights()
        first_column = 0 if self._whole_groups else self.columns(layer).start
        rows = self._rows(self.scheme.scales)
        with naming_non_finite(tensors.items()):
            return self.scheme.read(tensors, self.n, self.k, first_column, rows, sorting=sorting)

    def _check_heights(self) -> None:
        """Refuse tensors with too many rows, which vLLM crops without a fault."""
        values, scales, rows = self.scheme.values, self.scheme.scales, self.scheme.rows
        for shard_id, height in self._intakes[values].heights.items():
            found = self._intakes[scales].heights.get(shard_id)
            if rows and rows > 1 and found not in (None, expected := -(-height // rows)):
                raise ValueError(
                    f"the checkpoint's {scales.name} has {found} entries along axis "
                    f"{scales.output_dim}, but {height} output features need {expected}"
                )
        for part, intake in self._intakes.items():
            covered = intake.fewest_outputs
            intake.heights.clear()  # A reload may merge its matrices in another way.
            if covered > self.full_n:
                raise ValueError(
                    f"the checkpoint's {part.name} has more entries along axis {part.output_dim} "
                    f"than {self.full_n} output features need"
                )


def register_all(layer: Module, prefix: str, parameters: Mapping[str, Any]) -> None:
    """Give a linear layer parameters that judge a tensor's dtype themselves."""
    for name, parameter in parameters.items():
        layer.register_parameter(name, parameter)
    excuse_dtypes(prefix, parameters)


def head_loader(head: Any) -> Loader:
    """Return a loader for a head whose vocabulary is padded. vLLM's pads only a first axis."""
    mine, whole = head.shard_indices, head.org_vocab_size

    def load(param: Any, loaded_weight: Tensor) -> None:
        axis = param.output_dim
        step = param.packed_factor if getattr(param, "packed_dim", None) == axis else 1
        if loaded_weight.shape[axis] != (height := -(-whole // step)):
            raise RuntimeError(f"It should have {height} entries along axis {axis}.")
        start, stop = mine.org_vocab_start_index // step, -(-mine.org_vocab_end_index // step)
        share = loaded_weight.narrow(axis, start, stop - start)
        param.data.zero_().narrow(axis, 0, stop - start).copy_(share)

    return load


def _shard_id(shard: tuple[object, ...], named: dict[str, object]) -> object:
    return next(iter((*shard, *named.values())), None)


def _label(name: str, shard_id: object) -> str:
    return name if shard_id is None else f"{name} of matrix {shard_id}"


def _discard(param: Tensor, loaded_weight: Tensor, *shard: object, **named: object) -> None:
    """Accept a tensor that the format stores and nothing needs."""


def sink() -> vllm.BasevLLMParameter:
    """Return a parameter that takes any tensor and keeps nothing."""
    return vllm.BasevLLMParameter(data=torch.empty(0), weight_loader=_discard)
