"""A disposable cache on disk, safe for concurrent processes."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Return `$XDG_CACHE_HOME/vllm-ckq`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-ckq")


def entry_path(kind: str, key: str) -> Path:
    """Return the file that belongs to `key`."""
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return the bytes stored under `key`; make and store them if they are absent or damaged."""
    path = entry_path(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() == digest:
        return content
    content = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(content).digest() + content)
        os.replace(draft.name, path)
    except OSError as error:
        logger.warning("ckq cannot write its cache, so the next start will be slower: %s", error)
    return content
