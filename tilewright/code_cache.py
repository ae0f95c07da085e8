"""Keeps compiled code in files, for `torch.compile` and for `jit`.

A file holds machine code and is a pickle, so its folder is the user's own. The checksum at its start finds
damage, and a damaged file is compiled again.
"""

import functools
import hashlib
import logging
import os
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("tilewright")

_MOST_BYTES = 2**30  # beyond this, the files that were used longest ago are deleted
_CHECKSUM_BYTES = 32
_COMPILER_PACKAGES = (
    "tilewright", "tuner", "cost_model", "codegen", "search_space", "model_graph", "tensor_ir",
    "tilewright_runtime",
)  # fmt: skip


@functools.cache
def release_digest() -> str:
    """Identifies the compiler by its files, since those of a checkout change while its version stays."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in _COMPILER_PACKAGES:
        for folder, inner, names in os.walk(root / package):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def read(path: Path) -> object:
    """Gives what a file holds, or None if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, pickled = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if hashlib.sha256(pickled).digest() != checksum:
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return pickle.loads(pickled)


def write(path: Path, compiled: object) -> None:
    """Stores compiled code in one step. If that fails, a warning says so, and the code still runs."""
    pickled = pickle.dumps(compiled)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(pickled).digest() + pickled)
        Path(file.name).replace(path)
    except OSError as error:
        logger.warning("Compiled code is not kept in %s: %s", path.parent, error.strerror)
    with suppress(OSError):  # another process is doing the same
        _trim(path.parent)


def _trim(folder: Path) -> None:
    total_bytes = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
        total_bytes += entry.stat().st_size
        if total_bytes > _MOST_BYTES:
            Path(entry).unlink()
