"""`compile_model`, which turns an ONNX file into one native program."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from db.connection import Database
from tensor_ir.errors import InputError, TargetError, shown
from tensor_ir.fields import choice, whole_number
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.cpu import Target
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import require_runnable
from tensor_ir.workload import Workload
from tilewright.progress import result_line
from tilewright.sources import Source, Unwatched
from tilewright.storage import Location, database_location, existing_database, find_target
from tilewright_runtime.model import Model
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.budget import Budget
from tuner.kernels import answer_of
from tuner.models.building import KernelBuilder
from tuner.outcome import Progress


def compile_model(
    path: str | os.PathLike[str],
    *,
    dims: Mapping[str, int] | None = None,
    seconds: float | None = None,
    precision: str = "float32",
    target: BaseTarget | Mapping[str, Any] | str = "cpu",
    threads: int | None = None,
    db: Location | None = None,
    server: str | None = None,
    token: str | None = None,
    progress: Callable[[str], object] | bool | None = None,
) -> Model:
    """Compiles an ONNX file into a model that runs in one native call, and checks it against the file.

    `dims` has a number for each symbolic size. Without `seconds` nothing is tuned, and each layer gets
    what a lookup gives. With them, the layers are tuned for so long and stored in `db` or on `server`,
    so a second compile reuses them, also after Ctrl-C. `progress` is True for lines on stderr, or a
    function that is given each line.
    """
    from tuner.models.compiling import Tuning, compile_file  # here, since ONNX is optional

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a model is given as the path of its ONNX file, not {shown(path)}")
    choice("precision", precision, ["float32"], InputError)
    if server is not None and db is not None:
        raise InputError("server and db exclude each other: the server has its own database")
    sizes, report = _sizes(dims), _reporter(progress)
    hardware, source = _model_target(target, threads, db), Source(db, server, token)
    tuning = None
    if seconds is not None:
        tune = partial(source.tune, target=hardware, watcher=_Reporting(report))
        tuning = Tuning(cast(float, Budget.parse(seconds).seconds), tune)
        if not server:  # so that what cannot work fails before the model is read
            backend_for(hardware).require_tunable(hardware)
            with Database(database_location(db)) as database:
                database.require_writable()
    with existing_database(db) as found:
        location = database_location(db) if found else None
    ask_server = partial(_served_answers, source, hardware) if server else None
    with KernelBuilder(hardware, location, ask_server) as builder:
        return compile_file(Path(path).expanduser(), sizes, builder, tuning, report)


def _sizes(dims: object) -> dict[str, int]:
    if dims is None:
        return {}
    if not isinstance(dims, Mapping):
        raise InputError(f"dims must map each symbolic size to a number, not {shown(dims)}")
    return {
        name: whole_number(f"the size {shown(name)}", n, error=InputError)
        for name, n in dims.items()
    }


def _model_target(description: object, threads: int | None, db: Location | None) -> Target:
    """Resolves a target that models can be compiled for. Packing and checking run its code here."""
    target = find_target(description, threads, db)
    if not backend_for(target).links_models:
        raise TargetError(f"whole models compile only for CPUs, and not for {target.name}")
    require_runnable(target, host_target(), "compile a model")
    return cast(Target, target)


def _reporter(progress: object) -> Callable[[str], object]:
    if callable(progress):
        return progress
    if not (progress is None or isinstance(progress, bool)):
        raise InputError(f"progress must be True, False or a function, not {shown(progress)}")
    return partial(print, file=sys.stderr, flush=True) if progress else lambda line: None


def _served_answers(
    source: Source, target: Target, workloads: Sequence[Workload]
) -> list[Answer | None]:
    return [answer_of(kernel) if kernel else None for kernel in source.served(workloads, target)]


class _Reporting(Unwatched):
    """Reports a workload's result after each slice of the tuning."""

    def __init__(self, report: Callable[[str], object]) -> None:
        self._report, self._started, self._trials = report, time.monotonic(), 0

    def progress(self, position: int, progress: Progress) -> None:
        if progress.phase != "finals":
            self._trials += 1

    def result(self, position: int, result: dict[str, Any]) -> None:
        self._report(result_line(time.monotonic() - self._started, self._trials, result))
