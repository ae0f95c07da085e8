"""Keeps compiled graphs on disk, each under a digest of all that its code depends on."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import llvmlite
import numpy as np
import torch

from tensor_ir.targets.base import BaseTarget
from tilewright import code_cache
from tilewright.locations import cache_location, database_state
from tilewright.pytorch.capture import facts, ranges_of
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation
from tilewright.pytorch.recording import is_aten, operator_name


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
        code_cache.release_digest(),
        sys.version,
        torch.__version__,
        llvmlite.__version__,
        np.__version__,
    )
    schedules = database_state(options.db), options.server
    key = repr((digest, target.to_json(), options.precision, versions, schedules))
    return cache_location() / "pytorch" / hashlib.sha256(key.encode()).hexdigest()


def read(path: Path) -> Compilation | None:
    return cast("Compilation | None", code_cache.read(path))
