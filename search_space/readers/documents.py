"""JSON, JSON Lines and YAML: a list of workloads, an object with `workloads`, or a single one."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from search_space.entries import Entry
from search_space.errors import InputError, shown
from search_space.readers.listing import Listing
from search_space.readers.text import parse_json

_MAX_YAML_VALUES = 2_000_000  # once its aliases are written out
_NOTES = ("group", "peer", "description", "comment")  # beside a `workload`, these only annotate it


def read_json(text: str, what: str, op: str | None) -> Listing:
    return _listing(_items(parse_json(text, what), what), op)


def read_json_lines(text: str, what: str, op: str | None) -> Listing:
    lines = ((f"{what}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
    return _listing(((at, parse_json(line, at)) for at, line in lines if line.strip()), op)


def read_yaml(text: str, what: str, op: str | None) -> Listing:
    try:
        for node in yaml.compose_all(text, yaml.SafeLoader):
            _check(node, what)
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{what} is not valid YAML: {error.problem}{line}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid YAML: {str(error)[:200]}") from None
    return _listing((item for document in documents for item in _items(document, what)), op)


def _check(root: yaml.Node, what: str) -> None:
    """PyYAML would silently keep the last of two equal keys, and read 010 as 8."""
    pending, seen = [root], 0
    while pending:
        node, seen = pending.pop(), seen + 1
        at = f"{what}, line {node.start_mark.line + 1}"
        if seen + len(pending) > _MAX_YAML_VALUES:
            raise InputError(f"{what} has over {_MAX_YAML_VALUES:,} values, with its aliases")
        if isinstance(node, yaml.MappingNode):
            keys = [str(key.value) for key, _ in node.value]
            if len(set(keys)) < len(keys):
                raise InputError(f"{at}: {shown(max(keys, key=keys.count))} is given twice")
            pending += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif node.tag.endswith(":int") and re.search(r"^0\d|:", node.value):
            raise InputError(
                f"{at}: YAML does not read {node.value} as a decimal number; rewrite it"
            )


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
