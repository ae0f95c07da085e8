"""Reads a batch file of any kind. Every workload is checked before anything is tuned."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from tensor_ir.entries import merged
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import choice
from tensor_ir.ops import OPS
from tuner.batch_files import documents
from tuner.batch_files.listing import Listing
from tuner.batch_files.tables import read_table
from tuner.batch_files.text import decode

MAX_TEXT_BYTES = 8 * 2**20
_READERS = {
    "json": documents.read_json,
    "jsonl": documents.read_json_lines,
    "ndjson": documents.read_json_lines,
    "yaml": documents.read_yaml,
    "yml": documents.read_yaml,
    "csv": read_table,
    "tsv": read_table,
}


def read_batch(data: bytes, name: str, op: str | None = None, sizes: Sequence[str] = ()) -> Listing:
    """The name's suffix tells the kind, or failing that the content.

    `op` is for entries without one. `sizes` are a model's symbolic ones, like "batch=1".
    """
    if op is not None:
        choice("op", op, OPS, InputError)
    if is_model(data, name):
        from model_graph.onnx.importing import Import

        listing = Listing.of_model(Import(data, name, parse_sizes(sizes)))
    elif sizes:
        raise InputError(f"--dim is for ONNX models, and {name} is none")
    else:
        listing = _read_text(data, name, op)
    if not listing.entries:
        reasons = "; ".join(f"{one['name']}: {one['reason']}" for one in listing.skipped[:5])
        raise InputError(
            f"{name} lists no workload" + f" that can be tuned ({reasons})" * bool(reasons)
        )
    listing.entries = merged(listing.entries)
    return listing


def is_model(data: bytes, name: str) -> bool:
    """A model starts with its version, as field 1."""
    return _suffix(name) == "onnx" or (data.startswith(b"\x08") and _suffix(name) not in _READERS)


def parse_sizes(words: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for word in words:
        symbol, _, size = word.rpartition("=")
        if not (symbol and re.fullmatch(r"[1-9][0-9]{0,11}", size)):
            raise InputError(
                f"a size is a name and a positive number, like batch=1, not {shown(word)}"
            )
        sizes[symbol] = int(size)
    return sizes


def _suffix(name: str) -> str:
    return PurePath(name).suffix.lower().removeprefix(".")


def _read_text(data: bytes, name: str, op: str | None) -> Listing:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"{name} is a spreadsheet or an archive; save a table as CSV, or a model as ONNX"
        )
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_TEXT_BYTES:,} bytes")
    text = decode(data, name)
    if not text.strip():
        raise InputError(f"{name} is empty")
    return _READERS.get(_suffix(name), _READERS[_kind_of(text.strip())])(text, name, op)


def _kind_of(text: str) -> str:
    if text[0] in "[{":
        return "jsonl" if re.match(r"\{.*\}\s*\n\{", text) else "json"
    return "yaml" if re.search(r"^(- |workloads:|op: )", text, re.M) else "csv"
