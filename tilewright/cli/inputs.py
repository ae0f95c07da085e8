"""Reads a workload and a target from the command line's words and files."""

import sys
from pathlib import Path
from typing import Any

from tensor_ir.errors import InputError, WorkloadError, alternatives, shown
from tensor_ir.ops import OPS
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS, resolve_target
from tensor_ir.targets.matching import is_hardware_id
from tensor_ir.workload import Workload
from tuner.batch_files.text import decode, parse_json, parse_parameters

_MAX_FILE_BYTES = 8 * 2**20


def read_target(name: str, threads: int | None, db: str | None = None) -> BaseTarget:
    if is_hardware_id(name):
        from tilewright.storage import find_target  # only this needs a database

        return find_target(name, threads, db)
    return resolve_target(target_description(name), threads)


def target_description(name: str) -> Any:
    """Gives the name itself, or the contents of the file that it names."""
    if not name.startswith(tuple(KINDS)):
        # This registers any further kinds. It takes half a second, which the built-in ones can spare.
        import tuner.backends  # noqa: F401
    is_file = (not name.startswith((*KINDS, "{")) and _looks_like_file(name)) or name.endswith(
        ".json"
    )
    return read_json(name) if is_file else name


def read_workload(words: list[str]) -> Workload:
    """`op name=value...`, or a JSON or Python file whose fields any `name=value` after it overrides."""
    first, *rest = words
    if first in OPS:
        description: Any = {"op": first}
    elif first.lstrip().startswith("{"):
        description = parse_json(first, "the workload")
    elif first.lower().endswith(".py") and "=" not in first:
        description = {"loops": decode(read_bytes(first), first)}
    elif first == "-" or _looks_like_file(first):
        description = read_json(first)
    elif "=" in first:
        description, rest = {}, words
    else:
        raise WorkloadError(
            f"{shown(first)} is neither an op nor a file; {alternatives(first, OPS)}"
        )
    if isinstance(description, list):
        if len(description) != 1:
            raise WorkloadError(f"{first} lists {len(description)} workloads; give a file with one")
        description = description[0]
    return Workload.parse(
        description | parse_parameters(rest) if isinstance(description, dict) else description
    )


def read_json(name: str) -> Any:
    """A JSON file in UTF-8, -16 or -32, with or without a byte-order mark."""
    return parse_json(read_bytes(name), file_label(name))


def file_label(name: str) -> str:
    return "the standard input" if name == "-" else name


def read_bytes(name: str, limit: int = _MAX_FILE_BYTES) -> bytes:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{file_label(name)} is larger than the limit of {limit:,} bytes")
    return data


def _looks_like_file(word: str) -> bool:
    try:
        return ("=" not in word and ("." in word or "/" in word)) or Path(word).exists()
    except OSError:  # too long for a file's name
        return False
