"""JSON, JSON Lines and YAML: a list of workloads, an object with `workloads`, or a single one."""

from collections.abc import Iterator
from typing import Any

from tensor_ir.entries import Entry
from tensor_ir.errors import InputError, shown
from tuner.batch_files.listing import Listing
from tuner.batch_files.text import parse_json
from tuner.batch_files.yaml_text import parse_yaml

_NOTES = ("group", "peer", "description", "comment")  # beside a `workload`, these only annotate it


def read_json(text: str, what: str, op: str | None) -> Listing:
    return _listing(_items(parse_json(text, what), what), op)


def read_json_lines(text: str, what: str, op: str | None) -> Listing:
    lines = ((f"{what}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
    return _listing(((at, parse_json(line, at)) for at, line in lines if line.strip()), op)


def read_yaml(text: str, what: str, op: str | None) -> Listing:
    documents = parse_yaml(text, what)
    return _listing((item for document in documents for item in _items(document, what)), op)


def _items(document: Any, what: str) -> Iterator[tuple[str, Any]]:
    if isinstance(document, dict) and "workloads" in document:
        if settings := [
            key for key in ("seconds", "trials", "target", "threads") if key in document
        ]:
            raise InputError(
                f"{what} has {settings[0]}, which is an option of the command; remove it"
            )
        document = document["workloads"]
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        name = item.get("name") if isinstance(item, dict) else None
        yield f"{what}, workload {number}" + f" ({shown(name)})" * bool(name), item


def _listing(items: Iterator[tuple[str, Any]], op: str | None) -> Listing:
    listing = Listing()
    for at, item in items:
        if isinstance(item, dict) and "workload" in item:
            item = {key: value for key, value in item.items() if key not in _NOTES}
        elif isinstance(item, dict) and op and "program" not in item:
            item = {"op": op} | item
        try:
            listing.entries.append(Entry.parse(item))
        except InputError as error:
            raise InputError(f"{at}: {error}") from None
    return listing
