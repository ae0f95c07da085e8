"""Reads a study file: the parameters of someone else's program, and how to build, run and time it."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_graph.origins import label
from tensor_ir.canonical import digest
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import choice, listed, record, whole_number
from tensor_ir.workload import checked_name
from tuner.batch_files.text import decode, parse_json
from tuner.batch_files.yaml_text import parse_yaml
from tuner.budget import MAX_SECONDS
from tuner.parameters.space import ParameterSpace
from tuner.programs import templates

FOLDER, OUTPUT = "folder", "output"  # the placeholders that are no parameters

_OPTIONAL = (
    "name", "constraints", "build", "metric", "unit", "check", "env", "repeats", "build_seconds",
    "run_seconds", "sources",
)  # fmt: skip
_TEXT_FIELDS = ("name", "build", "run", "check", "metric", "env", "sources")
_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_MAX_REPEATS, _MAX_RANGE = 1000, 100_000
_KEY_DIGITS = 8
_SOURCE_SUFFIXES = (
    ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".cl", ".hip", ".f", ".f90", ".rs",
    ".go", ".zig", ".py", ".jl", ".js", ".java", ".sh", ".ll", ".mlir", ".s",
)  # fmt: skip


@dataclass(frozen=True)
class StudyFile:
    """A checked study file. Its commands are lists of words that may hold placeholders."""

    key: str  # its trials are stored under this, which changes with its commands and sources
    folder: Path  # that holds the file; the commands run there
    parameters: dict[str, list[Any]]
    constraints: list[str]
    build: list[str]  # empty if there is nothing to build
    run: list[str]
    check: list[str] | re.Pattern[str] | None  # a command, or what the output must contain
    env: dict[str, str]
    metric: re.Pattern[str] | None  # without one, the wall time counts
    unit_s: float
    repeats: int | None  # None leaves these three to the study
    build_seconds: float | None
    run_seconds: float | None
    unused: list[str]  # parameters that no command reads


def read_study_file(data: bytes, path: Path, name: str | None = None) -> StudyFile:
    """Reads and checks a file's bytes. `name` replaces the file's own."""
    text = decode(data, str(path))
    if path.suffix.lower() == ".json":
        documents = [parse_json(text, str(path))]
    else:
        documents = parse_yaml(text, str(path), _TEXT_FIELDS, has_only_true_and_false=True)
    if len(documents) != 1:
        raise InputError(f"{path} must hold one study, and it has {len(documents)}")
    try:
        fields = record("a study", documents[0], ["parameters", "run"], _OPTIONAL, InputError)
        given = {key: value for key, value in fields.items() if value is not None}
        return _checked(given | ({} if name is None else {"name": name}), path.absolute())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(fields: Mapping[str, Any], path: Path) -> StudyFile:
    parameters, constraints = _parameters(fields.get("parameters")), fields.get("constraints", [])
    ParameterSpace(parameters, constraints)
    build = _command("build", fields["build"]) if "build" in fields else []
    run, check = _command("run", fields.get("run")), _check(fields.get("check"))
    env = _variables(fields.get("env", {}))
    checking = check if isinstance(check, list) else []
    used = set[str]()
    for word in (*build, *run, *env.values()):
        used |= templates.names_in(word, [*parameters, FOLDER])
    for word in checking:
        templates.names_in(word, [*parameters, FOLDER, OUTPUT])
    _require_program((build or run)[0], path.parent, env)
    if "unit" in fields and "metric" not in fields:
        raise InputError("unit is that of the metric, and there is none")
    repeats = fields.get("repeats")
    return StudyFile(
        key=_key(fields, path, [*build, *run, *checking]),
        folder=path.parent,
        parameters=parameters,
        constraints=[constraints] if isinstance(constraints, str) else constraints,
        build=build,
        run=run,
        check=check,
        env=env,
        metric=_metric(fields["metric"]) if "metric" in fields else None,
        unit_s=_UNITS[choice("unit", fields.get("unit", "s"), _UNITS, InputError)],
        repeats=None
        if repeats is None
        else whole_number("repeats", repeats, 1, _MAX_REPEATS, InputError),
        build_seconds=_seconds("build_seconds", fields.get("build_seconds")),
        run_seconds=_seconds("run_seconds", fields.get("run_seconds")),
        unused=[name for name in parameters if name not in used],
    )


def _parameters(given: object) -> dict[str, list[Any]]:
    if not isinstance(given, Mapping):
        raise InputError(
            f"parameters maps each name to its values, like {{TILE: [16, 32]}}, not {shown(given)}"
        )
    for name in given:
        if not (isinstance(name, str) and re.fullmatch(templates.NAME, name)):
            raise InputError(f"a parameter's name is one word, like TILE, not {shown(name)}")
        if name in (FOLDER, OUTPUT):
            raise InputError(f"{{{name}}} is a path that each trial gets; rename that parameter")
    return {name: _values(name, values) for name, values in given.items()}


def _values(name: str, given: object) -> list[Any]:
    """Gives a parameter's values, from a list or from a range of whole numbers like `1..64`."""
    ends = isinstance(given, str) and re.fullmatch(r"(-?\d{1,18}) ?\.\. ?(-?\d{1,18})", given)
    if not ends:
        if not isinstance(given, list):
            raise InputError(
                f"{name} needs a list like [16, 32] or a range like 1..64, not {shown(given)}"
            )
        return given
    if not 0 <= int(ends[2]) - int(ends[1]) < _MAX_RANGE:
        raise InputError(f"the range of {name} must rise, and have at most {_MAX_RANGE:,} values")
    return list(range(int(ends[1]), int(ends[2]) + 1))


def _command(what: str, given: object) -> list[str]:
    if not (isinstance(given, list) and given):
        raise InputError(
            f"{what} is a list of words, like [gcc, -O3, kernel.c], since no shell reads it; "
            f"it is not {shown(given)}"
        )
    return [_word(what, word) for word in given]


def _word(what: str, word: object) -> str:
    if not isinstance(word, str | int | float) or "\0" in str(word):
        raise InputError(
            f"{what} has {shown(word)}, which is not a word; put one with braces or a colon in quotes"
        )
    return str(word)


def _variables(given: object) -> dict[str, str]:
    if not (isinstance(given, Mapping) and all(re.fullmatch(r"\w+", str(name)) for name in given)):
        raise InputError(f"env maps the names of variables to their values, not {shown(given)}")
    return {str(name): _word("env", value) for name, value in given.items()}


def _check(given: object) -> list[str] | re.Pattern[str] | None:
    if given is None:
        return None
    return _command("check", given) if isinstance(given, list) else _pattern("check", given)


def _pattern(what: str, given: object) -> re.Pattern[str]:
    if not (isinstance(given, str) and given):
        raise InputError(f"{what} is a regular expression in quotes, not {shown(given)}")
    try:
        return re.compile(given, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{what} is not a regular expression: {error}") from None


def _metric(given: object) -> re.Pattern[str]:
    if (pattern := _pattern("metric", given)).groups != 1:
        raise InputError(
            f"metric needs one pair of brackets around the number, as in 'seconds: ([0-9.e-]+)', "
            f"and it has {pattern.groups}"
        )
    return pattern


def _seconds(what: str, given: Any) -> float | None:
    if given is not None and not (type(given) in (int, float) and 0 < given <= MAX_SECONDS):
        raise InputError(f"{what} must be above 0 and at most {MAX_SECONDS:,}, not {shown(given)}")
    return None if given is None else float(given)


def _require_program(word: str, folder: Path, env: Mapping[str, str]) -> None:
    """Refuses a first command that no configuration could start, rather than store its failures."""
    place = str(folder / word) if "/" in word else word
    if "{" not in word and not shutil.which(place, path=env.get("PATH")):
        raise InputError(f"there is no program {shown(word)} that can be run")


def _key(fields: Mapping[str, Any], path: Path, words: list[str]) -> str:
    """Names a study after all that decides its results, so an edited program is measured afresh.

    Its parameters and its limits may change. Without a `name` it belongs to its folder.
    """
    name = checked_name(fields.get("name") or label(path.stem))
    if "sources" in fields:
        sources = [
            _word("sources", word) for word in listed("sources", fields["sources"], InputError)
        ]
    else:
        named = [word for word in words if word.lower().endswith(_SOURCE_SUFFIXES)]
        sources = [word for word in named if os.path.isfile(path.parent / word)]  # noqa: PTH113
    deciding = {key: fields.get(key) for key in ("build", "run", "check", "metric", "unit", "env")}
    place = None if "name" in fields else str(path.parent.resolve())
    contents = [_checksum(path.parent / source) for source in sources]
    return f"{name} {digest([deciding, contents, place])[:_KEY_DIGITS]}"


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read the source {path}: {error.strerror}") from None
