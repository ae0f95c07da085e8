"""Reads a batch file of any kind. Every workload is checked before anything is tuned."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from tensor_ir.entries import merged
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import choice
from tensor_ir.language.dims import model_dims
from tensor_ir.ops import OPS
from tuner.batch_files import documents
from tuner.batch_files.listing import Listing
from tuner.batch_files.tables import read_table
from tuner.batch_files.text import decode

MAX_TEXT_BYTES = 8 * 2**20
_REASONS_SHOWN = 5  # in the message for a file of which everything was skipped
_MODEL_START = b"\x08"  # the tag of an ONNX model's first field, which is its version
_ZIP_START, _OLD_EXCEL_START = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # an .xlsx file is a zip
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
    """Lists the workloads in a file's bytes, and merges those that compute the same.

    The name's suffix tells the kind of file, or failing that the content does. `op` is for entries
    that name none. `sizes` set a model's symbolic sizes, like "batch=1". Raises InputError if an
    entry is wrong or there is none.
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
        if not listing.skipped:
            raise InputError(f"{name} lists no workload")
        reasons = [f"{one['name']}: {one['reason']}" for one in listing.skipped[:_REASONS_SHOWN]]
        raise InputError(f"{name} lists no workload that can be tuned ({'; '.join(reasons)})")
    listing.entries = merged(listing.entries)
    return listing


def is_model(data: bytes, name: str) -> bool:
    """Says whether a file is an ONNX model, by its suffix or, if that is unknown, its first byte."""
    suffix = _suffix(name)
    return suffix == "onnx" or (suffix not in _READERS and data.startswith(_MODEL_START))


def parse_sizes(words: Sequence[str]) -> dict[str, int]:
    """Turns the values of `--dim`, like "batch=1", "tokens=1..512" or "all=past+tokens", into sizes."""
    sizes: dict[str, object] = {}
    for word in words:
        symbol, _, size = word.rpartition("=")
        is_number = re.fullmatch(r"[1-9][0-9]{0,11}", size)
        if not (symbol and (is_number or re.search(r"\.\.|…|[^\W\d]", size))):
            raise InputError(
                f"a size is a name and a positive number, like batch=1, or a range, like "
                f"tokens=1..512, not {shown(word)}"
            )
        sizes[symbol] = int(size) if is_number else size
    return model_dims(sizes)


def parse_expected_sizes(words: Sequence[str]) -> dict[str, list[int]]:
    """Turns the values of `--expected`, like "tokens=12,20,45", into a list for each symbol."""
    expected = dict[str, list[int]]()
    for word in words:
        if not (found := re.fullmatch(r"(.+)=(\d{1,12}(?:, ?\d{1,12})*)", word, re.ASCII)):
            raise InputError(
                f"--expected takes a name and sizes, like tokens=12,20, not {shown(word)}"
            )
        expected.setdefault(found[1], []).extend(map(int, found[2].split(",")))
    return expected


def _suffix(name: str) -> str:
    return PurePath(name).suffix.lower().removeprefix(".")


def _read_text(data: bytes, name: str, op: str | None) -> Listing:
    """Reads a batch file that is not a model, after refusing one that is not text or is too large."""
    if data.startswith((_ZIP_START, _OLD_EXCEL_START)):
        raise InputError(
            f"{name} is a spreadsheet or an archive; save a table as CSV, or a model as ONNX"
        )
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_TEXT_BYTES:,} bytes")
    text = decode(data, name)
    if not text.strip():
        raise InputError(f"{name} is empty")
    kind = _suffix(name)
    if kind not in _READERS:
        kind = _kind_of(text.strip())
    return _READERS[kind](text, name, op)


def _kind_of(text: str) -> str:
    """Tells the kind of a file from its text, and gives the suffix that such a file would have."""
    if text[0] in "[{":
        return "jsonl" if re.match(r"\{.*\}\s*\n\{", text) else "json"
    return "yaml" if re.search(r"^(- |workloads:|op: )", text, re.M) else "csv"
