"""What a user may choose."""

from dataclasses import dataclass

BACKENDS = ("auto", "timed", "hip", "triton", "dense", "reference")
DEQUANT_MODES = ("auto", "nearest", "truncate", "unbiased")


@dataclass(frozen=True)
class Settings:
    """See docs/settings.md.

    Attributes:
        backend: `auto` for the fastest kernel, `timed` to find it by timing, or one family.
        dequant: how RDNA's kernel for many tokens cuts weights to bf16.
    """

    backend: str = "auto"
    dequant: str = "auto"

    def __post_init__(self) -> None:
        for name, known in (("backend", BACKENDS), ("dequant", DEQUANT_MODES)):
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"the ckq {name} must be one of {known}, not {value!r}")
