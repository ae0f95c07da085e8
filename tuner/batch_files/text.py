"""Turns bytes into text, and text into values. The command line reads its arguments with these too."""

import json
import re
from collections.abc import Iterable
from typing import Any

from tensor_ir.errors import InputError, WorkloadError, shown

PER_SIDE = ("stride", "dilation", "pad", "output_pad")
LISTS = (*PER_SIDE, "shape", "perm", "sizes", "constants", "outputs")  # may hold several values
TEXT_PARAMETERS = (
    "name",
    "equation",
    "program",
    "loops",
)  # their values are never parsed as numbers or lists


def decode(data: bytes, what: str) -> str:
    """Decodes UTF-8, -16 or -32, with or without a byte-order mark, and makes each line end in LF."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{what} is not {error.encoding.upper()} text at line {line}; save it as UTF-8 "
            f"(a spreadsheet as CSV UTF-8)"
        ) from None
    if "\0" in text:
        raise InputError(f"{what} is not a text file")
    return re.sub("\r\n?", "\n", text).lstrip("\ufeff")


def parse_json(data: bytes | str, what: str) -> Any:
    """Parses JSON, or raises InputError. A key may be repeated only with the same value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise InputError(f"{what} gives {shown(key)} twice, with different values")
            fields[key] = value
        return fields

    try:
        return json.loads(data, object_pairs_hook=unique)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        if error.doc.strip():
            cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
        else:
            cause = "it is empty"
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding.upper()} text; save the file as UTF-8"
    except (ValueError, RecursionError):
        cause = "it nests too deeply, or has a number with thousands of digits"
    raise InputError(f"{what} is not valid JSON: {cause}")


def parse_parameters(words: Iterable[str]) -> dict[str, Any]:
    """Parses words like `m=512` and `pad=1,2` into a workload's fields."""
    parameters: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise WorkloadError(f"expected name=value, like m=512, not {shown(word)}")
        if name in parameters:
            raise WorkloadError(f"{shown(name)} is given twice")
        parameters[name] = text if name in TEXT_PARAMETERS else parse_value(name, text)
    return parameters


def parse_value(name: str, text: str) -> Any:
    """Parses a parameter's value as a person types it.

    It may be `512`, `true`, `relu`, `1,2` (a list), `i:64,j:32` (an object), or a JSON list or
    object.
    """
    if text.startswith(("[", "{")):
        return parse_json(text, f"the value of {name}")
    pairs = [re.split("[:=]", part, maxsplit=1) for part in text.split(",")]
    if all(len(pair) == 2 for pair in pairs):
        return {key.strip(): _scalar(value) for key, value in pairs}
    if name not in LISTS and re.fullmatch(r"\s*\d+\s*,\s*\d+\s*", text):
        return text  # such as 1,024, which as a list would be taken for the range 1..24
    return [_scalar(part) for part in text.split(",")] if "," in text else _scalar(text)


def _scalar(text: str) -> Any:
    """Reads a number, a boolean or null. Any other text is given back as it is."""
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)
