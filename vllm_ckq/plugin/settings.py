"""Settings from `--additional-config '{"ckq": {...}}'`."""

from dataclasses import dataclass, fields

from vllm_ckq.layouts import LAYOUT_VERSION
from vllm_ckq.ops.settings import Settings
from vllm_ckq.plugin import internals as vllm
from vllm_ckq.target import Target

_ACTIVATIONS = ("declared", "fp8")


@dataclass(frozen=True)
class ServingSettings(Settings):
    """The layer API's settings, and those that only a server has.

    Attributes:
        activations: `fp8` lets 4-bit linear layers quantize x where the checkpoint does not.
    """

    activations: str = "declared"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activations not in _ACTIVATIONS:
            raise ValueError(
                f"the ckq activations must be one of {_ACTIVATIONS}, not {self.activations!r}"
            )

    def for_kernels(self) -> dict[str, str]:
        """Return the keyword arguments of `linear` and `moe`."""
        return {field.name: getattr(self, field.name) for field in fields(Settings)}


def layouts_in_cache_key() -> dict[str, str]:
    """Return where layers note layouts that depend on their tensors, before vLLM compiles."""
    noted: dict[str, str] = vllm.get_current_vllm_config().additional_config.setdefault(
        "ckq_orders", {}
    )
    return noted


def current_settings() -> ServingSettings:
    """Return the settings of the model being built."""
    additional = vllm.get_current_vllm_config().additional_config
    # vLLM hashes this dictionary into the key of its compile cache, whose graphs hold shapes.
    additional["ckq_layout"] = LAYOUT_VERSION
    given, known = additional.get("ckq", {}), [field.name for field in fields(ServingSettings)]
    if not isinstance(given, dict) or not set(given) <= set(known):
        raise ValueError(f"the ckq settings are {known}, but --additional-config has {given!r}")
    return ServingSettings(**given)


def serves_neighbours() -> bool:
    """Return whether ckq also takes the small steps around its layers, as measured on Hopper."""
    device = vllm.get_current_vllm_config().device_config.device
    return current_settings().backend in ("auto", "hip") and Target.of(device).sm == 90
