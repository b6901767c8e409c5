"""Machine code on disk, so that a later process need not generate it again. Any fault is only a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import llvmlite
import platformdirs

from indexfuse.backends.cpu.target import Target, object_code

MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("INDEXFUSE_CACHE_DIR") or platformdirs.user_cache_path("indexfuse"))


def entries() -> list[Path]:
    return list(folder().glob("*.ixcode"))


def cached_object_code(source: str, target: Target) -> bytes:
    """An entry is the code, after a digest of its key and itself."""
    key = hashlib.sha256(f"{llvmlite.__version__}\n{target}\n{source}".encode()).digest()
    path = folder() / f"{key.hex()}.ixcode"
    with suppress(OSError):
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] == hashlib.sha256(key + data[_DIGEST_BYTES:]).digest():
            return data[_DIGEST_BYTES:]
    code = object_code(source, target)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".ixcode", delete=False) as unfinished:
            unfinished.write(hashlib.sha256(key + code).digest() + code)
        os.replace(unfinished.name, path)
        if key[0] < 4:  # listing the folder is slow, so only one write in 64 does
            _remove_oldest()
    return code


def _remove_oldest() -> None:
    total = 0
    for _, size, path in sorted([(p.stat().st_mtime, p.stat().st_size, p) for p in entries()], reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink()


def clear() -> int:
    """Removes our entries, and nothing else in the folder. Gives how many."""
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)
