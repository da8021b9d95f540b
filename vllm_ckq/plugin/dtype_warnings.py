"""Drops a warning of vLLM's where it is false.

Its loader warns of each tensor whose dtype is not that of the parameter. ckq's parameters check
the dtype themselves, and then keep every value or need none.
"""

from collections.abc import Iterable
from logging import LogRecord
from typing import cast

from vllm_ckq.plugin import internals as vllm

_excused: set[str] = set()


def _holds(record: LogRecord) -> bool:
    if "into parameter with dtype" not in str(record.msg):
        return True
    name = f".{cast(tuple[object, ...], record.args)[0]}"  # It may lack the outer modules.
    return not any(whole.endswith(name) for whole in _excused)


def excuse_dtypes(prefix: str, names: Iterable[str]) -> None:
    """Let these parameters of a layer take another dtype in silence."""
    _excused.update(f".{prefix}.{name}" for name in names)
    vllm.loader_logger.addFilter(_holds)
