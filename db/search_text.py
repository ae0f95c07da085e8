"""Writes the text in which a search of the results looks, and splits a user's query into terms.

A result has two texts. For `conv2d name="Stem 1" c=3 h=224 ...` they are, in part:

    names     stem1 conv2d
    details   x w y float32 c=3 h=224 x3x224x224x x64x3x7x7x

A size lies between two x's, so that a search for 24 does not find 224.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensor_ir.errors import InputError

MAX_TERMS = 12
_SIZES = re.compile(r"\d+(x\d+)*")
_READ = re.compile(r"\w\[([^][]*)\]")
_MOST_WINDOWS = 3


class Term(NamedTuple):
    """One word of a query, as it is looked for in each of the two texts."""

    in_names: str
    in_details: str


def folded(text: str) -> str:
    """Gives text without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", _caseless(text)) or text.strip()


def terms(query: str) -> list[Term]:
    """Splits a query like `Conv2D 56 x 56, k = 64` into words that must all be found."""
    text = re.sub(r"(?<=\d)\s*[x*]\s*(?=\d)", "x", _caseless(query))
    words = dict.fromkeys(re.findall(r"[^\s,\[\]]+", re.sub(r"\s*=\s*", "=", text)))
    if len(words) > MAX_TERMS:
        raise InputError(f"the search has {len(words)} words; the limit is {MAX_TERMS}")
    return [Term(word, _as_detail(word)) for word in map(folded, words)]


def index_texts(
    definition: Mapping[str, Any], aliases: Iterable[tuple[str, str, str | None]]
) -> dict[str, str]:
    """Gives the two texts of a canonical definition that was asked for under these aliases."""
    names, details, ops = list[str](), list[str](), list[str]()
    for name, from_op, workload in aliases:
        op, *parameters = from_op.split(" ")
        names.append(name)
        ops += [op] if op else []
        details += parameters
        if workload:
            description = json.loads(workload)
            details += [*description["inputs"], *description.get("outputs", ())]
            details += description.get("dims", ())
    for _, shape, dtype, _ in definition["inputs"]:
        details += [dtype, f"x{'x'.join(map(str, shape))}x"]
    names += ops or _resembled_ops(definition.get("program", ()))
    return {"names": _joined(names), "details": _joined(details)}


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\N{MULTIPLICATION SIGN}", "x")


def _as_detail(word: str) -> str:
    if _SIZES.fullmatch(word):
        return f"x{word}x"
    return f" {word} " if re.search(r"=\d+$", word) else word


def _joined(words: Iterable[str]) -> str:
    return f" {' '.join(dict.fromkeys(map(folded, words)))} "


def _resembled_ops(lines: Iterable[str]) -> list[str]:
    """Names the ops that a canonical program looks like, for one that no op is known to have built.

    That lets a search for `conv2d` find the layers of a model, and the results of old releases.
    """
    found = []
    for line in lines:
        windows = min(max(map(_windows, _READ.findall(line)), default=0), _MOST_WINDOWS)
        if "sum[" in line and "] * " in line.replace(") * ", "] * "):
            found.append(f"conv{windows}d" if windows else "matmul")
        elif windows and ("max[" in line or "sum[" in line):
            found.append(f"{'max' if 'max[' in line else 'avg'}_pool{windows}d")
    return found


def _windows(indices: str) -> int:
    """Counts the indices of a read that slide: those that add a reduced axis to an output's axis."""
    return sum(
        bool(re.search(r"a\d", index) and re.search(r"r\d", index) and "//" not in index)
        for index in indices.split(",")
    )
