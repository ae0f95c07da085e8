"""Writes a compiled model to one file, and maps such a file into memory.

    header | manifest, as JSON | object files | zeros | weights

docs/model-format.md describes each part. The checksum finds damage, not forgery: the file holds
machine code, and is trusted like a shared library.
"""

import itertools
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.errors import InputError, shown
from tilewright_runtime.model.manifest import Manifest

FilePath: TypeAlias = str | os.PathLike[str]

# It covers the layout of the file, the manifest's fields and the way in which kernels are called.
# Version 2 adds run-time sizes, and a file of version 1 is one without any.
FORMAT_VERSION = 2
_MAGIC = b"\x89TWMODEL"  # the first byte is not ASCII, so no text file starts like this
_PREFIX = struct.Struct("<8sII")  # the magic, the version, and the CRC-32 of all that follows
_SIZES = struct.Struct("<QQQ")  # the bytes of the manifest, the object files and the weights
_HEADER_BYTES = _PREFIX.size + _SIZES.size
_WEIGHTS_ALIGNMENT_BYTES = 4096  # so that mapped weights are aligned as they were when linked
_WAY_OUT = "copy it again, or compile the model again"


class Contents(NamedTuple):
    """All that a model's file holds."""

    manifest: Manifest
    runtime: str  # as in `Model.runtime`
    details: Mapping[str, Any]  # whatever else that runtime has to know, as JSON
    objects: Sequence[bytes]  # machine code, starting with each kernel's
    weights: Array  # of bytes


def write_file(path: FilePath, contents: Contents) -> None:
    """Saves a model under a temporary name, and then renames it.

    So a failure leaves an older file as it was, and a process that has mapped that file keeps it.
    """
    manifest, runtime, details, objects, weights = contents
    document = manifest.to_json() | {
        "runtime": runtime,
        "details": details,
        "object_bytes": [len(code) for code in objects],
    }
    text, code = json.dumps(document, separators=(",", ":")).encode(), b"".join(objects)
    front = _SIZES.pack(len(text), len(code), weights.size) + text + code
    front = front.ljust(_weights_start(len(text), len(code)) - _PREFIX.size, b"\0")
    checksum = zlib.crc32(weights.data, zlib.crc32(front))
    name = _checked_name(path)
    try:
        _replace(name, [_PREFIX.pack(_MAGIC, FORMAT_VERSION, checksum), front, weights.data])
    except OSError as error:
        raise InputError(f"cannot save the model as {name}: {error.strerror}") from None


def _replace(name: str, parts: Sequence[bytes | memoryview]) -> None:
    """Gives a file new contents in one step. It keeps its permissions, and a link to it stays one."""
    destination = Path(os.path.realpath(name))
    old_mode = destination.stat().st_mode if destination.exists() else None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        raise InputError(f"cannot save the model as {name}: that is not a regular file")
    temporary = destination.with_name(f".tilewright-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if old_mode is not None:
                temporary.chmod(stat.S_IMODE(old_mode))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def read_file(path: FilePath) -> Contents:
    """Maps a saved model and checks that it is whole. The weights stay in the mapped file."""
    name = _checked_name(path)
    try:
        data = _mapped(name)
    except OSError as error:
        raise InputError(f"cannot read the model {name}: {error.strerror}") from None
    text_bytes, code_bytes = _checked_sizes(name, data)
    code_start = _HEADER_BYTES + text_bytes
    try:
        document = json.loads(bytes(data[_HEADER_BYTES:code_start]))
        manifest = Manifest.from_json(document)
        bounds = list(itertools.accumulate(document["object_bytes"], initial=code_start))
        objects = [bytes(data[start:stop]) for start, stop in itertools.pairwise(bounds)]
        runtime, details = document["runtime"], document["details"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{name} is damaged: its manifest cannot be read; {_WAY_OUT}") from None
    weights = np.frombuffer(data, np.uint8)[_weights_start(text_bytes, code_bytes) :]
    return Contents(manifest, runtime, details, objects, weights)


def _mapped(name: str) -> memoryview:
    path = Path(name)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
        raise InputError(f"cannot read the model {name}: that is not a regular file")
    if not status.st_size:
        raise InputError(f"{name} is empty; {_WAY_OUT}")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _checked_sizes(name: str, data: memoryview) -> tuple[int, int]:
    """Checks a file against its header, and gives the bytes of its manifest and of its code."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise InputError(
            f"{name} is not a compiled Tilewright model; `tilewright compile` makes one from an "
            f"ONNX file"
        )
    if len(data) < _HEADER_BYTES:
        raise InputError(f"{name} is truncated: it ends inside its header; {_WAY_OUT}")
    _, version, checksum = _PREFIX.unpack_from(data)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} is from a newer release: it has format version {version}, and this release "
            f"reads {FORMAT_VERSION}; upgrade Tilewright, or compile the model again"
        )
    text_bytes, code_bytes, weights_bytes = _SIZES.unpack_from(data, _PREFIX.size)
    expected_bytes = _weights_start(text_bytes, code_bytes) + weights_bytes
    if len(data) != expected_bytes:
        problem = "truncated" if len(data) < expected_bytes else "damaged"
        raise InputError(
            f"{name} is {problem}: it has {len(data):,} bytes, and its header says "
            f"{expected_bytes:,}; {_WAY_OUT}"
        )
    if not version or zlib.crc32(data[_PREFIX.size :]) != checksum:
        raise InputError(f"{name} is damaged: it has changed since it was saved; {_WAY_OUT}")
    return text_bytes, code_bytes


def _weights_start(text_bytes: int, code_bytes: int) -> int:
    end = _HEADER_BYTES + text_bytes + code_bytes
    return end + -end % _WEIGHTS_ALIGNMENT_BYTES


def _checked_name(path: object) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"a model's file is given by its path, not by {shown(path)}")
    return name
