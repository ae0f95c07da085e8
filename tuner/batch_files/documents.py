"""Reads batches in JSON, JSON Lines and YAML.

A document is a list of workloads, an object with such a list under `workloads`, or a single
workload.
"""

from collections.abc import Iterator
from typing import Any

from tensor_ir.entries import Entry
from tensor_ir.errors import InputError, shown
from tensor_ir.workload import FORMS
from tuner.batch_files.listing import Listing
from tuner.batch_files.text import parse_json
from tuner.batch_files.yaml_text import parse_yaml

_NOTES = ("group", "peer", "description", "comment")  # beside a `workload`, these only annotate it
_COMMAND_OPTIONS = ("seconds", "trials", "target", "threads")


def read_json(text: str, what: str, op: str | None) -> Listing:
    return _listing(_items(parse_json(text, what), what), op)


def read_json_lines(text: str, what: str, op: str | None) -> Listing:
    lines = ((f"{what}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
    return _listing(((place, parse_json(line, place)) for place, line in lines if line.strip()), op)


def read_yaml(text: str, what: str, op: str | None) -> Listing:
    documents = parse_yaml(text, what)
    return _listing((item for document in documents for item in _items(document, what)), op)


def _items(document: Any, what: str) -> Iterator[tuple[str, Any]]:
    """Yields each item of a document after its place, like "a.json, workload 2 ('fc')"."""
    if isinstance(document, dict) and "workloads" in document:
        for key in _COMMAND_OPTIONS:
            if key in document:
                raise InputError(f"{what} has {key}, which is an option of the command; remove it")
        document = document["workloads"]
    items = document if isinstance(document, list) else [document]
    for number, item in enumerate(items, 1):
        place = f"{what}, workload {number}"
        if isinstance(item, dict) and item.get("name"):
            place += f" ({shown(item['name'])})"
        yield place, item


def _listing(items: Iterator[tuple[str, Any]], op: str | None) -> Listing:
    """Parses each item as a workload, with `op` for those that have none. An error names its place."""
    listing = Listing()
    for place, item in items:
        if isinstance(item, dict) and "workload" in item:
            item = {key: value for key, value in item.items() if key not in _NOTES}
        elif isinstance(item, dict) and op and item.keys().isdisjoint(FORMS):
            item = {"op": op} | item
        try:
            listing.entries.append(Entry.parse(item))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return listing
