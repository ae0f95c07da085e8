"""Keeps compiled graphs on disk, each under a digest of all that its code depends on.

A file holds no weights. It does hold machine code and is a pickle, so its folder is the user's own.
The checksum at its start finds damage, and a damaged file is compiled again.
"""

import functools
import hashlib
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import torch

from tensor_ir.targets.base import BaseTarget
from tilewright.locations import cache_location, database_state
from tilewright.pytorch.capture import facts, ranges_of
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation
from tilewright.pytorch.recording import is_aten, operator_name

logger = logging.getLogger("tilewright")

_MOST_BYTES = 2**30  # beyond this, the files that were used longest ago are deleted
_CHECKSUM_BYTES = 32
_COMPILER_PACKAGES = (
    "tilewright", "tuner", "cost_model", "codegen", "search_space", "model_graph", "tensor_ir",
    "tilewright_runtime",
)  # fmt: skip


def graph_digest(graph: Any) -> str:
    """Identifies a captured graph: its calls, shapes, strides, dtypes and weights, and what aliases what."""
    return hashlib.sha256("\n".join(_lines(graph)).encode()).hexdigest()


def _lines(graph: Any) -> Iterator[str]:
    *nodes, output = graph.nodes
    numbers: dict[object, int] = {}  # of the storages, by the first node that has each
    for place, node in enumerate(nodes):
        own = facts(node)
        shared = sorted({numbers.setdefault(storage, place) for storage in own.storages})
        # No region depends on what any other call does, and its arguments may have no fixed text.
        is_pick = operator_name(node) == "getitem" and not own.reason
        call = (
            (node.target, node.args, node.kwargs)
            if is_aten(node) or is_pick
            else node.all_input_nodes
        )
        flags = own.reason, own.is_barrier, own.is_weight
        yield f"{node.name} {node.op} {operator_name(node)} {call} {own.layout} {shared} {flags}"
    yield f"{output.all_input_nodes} {ranges_of(graph).sizing}"


def path_for(digest: str, target: BaseTarget, options: Options) -> Path:
    """Gives the file for a graph, as this release would compile it from the database as it is now."""
    versions = (
        _release_digest(),
        sys.version,
        torch.__version__,
        llvmlite.__version__,
        np.__version__,
    )
    schedules = database_state(options.db), options.server
    key = repr((digest, target.to_json(), options.precision, versions, schedules))
    return cache_location() / "pytorch" / hashlib.sha256(key.encode()).hexdigest()


@functools.cache
def _release_digest() -> str:
    """Identifies the compiler by its files, since those of a checkout change while its version stays."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for package in _COMPILER_PACKAGES:
        for folder, inner, names in os.walk(root / package):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            for name in sorted(names):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def read(path: Path) -> Compilation | None:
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
    compilation: Compilation = pickle.loads(pickled)
    return compilation


def write(path: Path, compilation: Compilation) -> None:
    """Stores a compilation in one step. If that fails, a warning says so, and the model still runs."""
    pickled = pickle.dumps(compilation)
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
