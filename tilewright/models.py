"""`compile_model`, which turns an ONNX file into one native program."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from model_graph.model import LOW_PRECISIONS, PRECISIONS
from tensor_ir.errors import InputError, TargetError, shown
from tensor_ir.fields import choice
from tensor_ir.language.dims import model_dims, parse_expected
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS
from tilewright.progress import result_line
from tilewright.sources import Source, Unwatched
from tilewright.storage import Location, find_target
from tilewright_runtime.model import Model
from tilewright_runtime.sizes import dims_of
from tuner.budget import Budget
from tuner.models.compiling import Tuning
from tuner.outcome import Progress

if TYPE_CHECKING:
    from tuner.models.onnx_files import CompiledFile


def compile_model(
    path: str | os.PathLike[str],
    *,
    dims: Mapping[str, int | str | Sequence[int]] | None = None,
    expected: Mapping[str, Sequence[int]] | None = None,
    seconds: float | None = None,
    precision: str = "float32",
    sample: Mapping[str, Any] | None = None,
    target: BaseTarget | Mapping[str, Any] | str = "cpu",
    threads: int | None = None,
    db: Location | None = None,
    server: str | None = None,
    token: str | None = None,
    progress: Callable[[str], object] | bool | None = None,
) -> Model:
    """Compiles an ONNX file into a model that runs in one native call or one CUDA graph, and checks it.

    `dims` has a number, a range like `(1, 512)` or a formula like `"past + tokens"` for each symbolic
    size, and `expected` may list usual values of the ranges. Without `seconds` nothing is tuned, and
    each layer gets what a lookup gives.
    With them, the layers are tuned for so long and stored in `db` or on `server`,
    so a second compile reuses them, also after Ctrl-C. `progress` is True for lines on stderr, or a
    function that is given each line. With `precision="tf32"`, a GPU may round the factors of float32
    products to use its tensor cores. "bfloat16", "int8" and "int4" round the factors of products with
    weights, and the model's `accuracy` then has the error against float32 on the `sample` input.
    """
    return compile_onnx(
        path,
        dims,
        seconds,
        precision,
        target,
        threads,
        db,
        server,
        token,
        progress,
        expected,
        sample,
    ).model


def compile_onnx(
    path: str | os.PathLike[str],
    dims: Mapping[str, int | str | Sequence[int]] | None,
    seconds: float | None,
    precision: str,
    target: BaseTarget | Mapping[str, Any] | str,
    threads: int | None,
    db: Location | None,
    server: str | None,
    token: str | None,
    progress: Callable[[str], object] | bool | None,
    expected: Mapping[str, Sequence[int]] | None = None,
    sample: Mapping[str, Any] | None = None,
) -> "CompiledFile":
    """Does the work of `compile_model`, and also gives what an export of the model needs."""
    from tuner.models.onnx_files import compile_file  # here, since ONNX is optional

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a model is given as the path of its ONNX file, not {shown(path)}")
    choice("precision", precision, PRECISIONS, InputError)
    if sample is not None and precision not in LOW_PRECISIONS:
        raise InputError(
            f"a sample is for measuring a lower precision: {', '.join(LOW_PRECISIONS)}"
        )
    if server is not None and db is not None:
        raise InputError("server and db exclude each other: the server has its own database")
    sizes, report = model_dims(dims), _reporter(progress)
    usual = parse_expected(expected or {}, dims_of(*sizes.values()), InputError)
    hardware, source = find_target(target, threads, db), Source(db, server, token)
    if dims_of(*sizes.values()) and not KINDS[hardware.kind].takes_ranged_models:
        raise TargetError(
            f"only a CPU's models take a size that is a range, and {hardware.name} is no CPU"
        )
    tuning = None
    if seconds is not None:
        tune = partial(source.tune, target=hardware, watcher=_Reporting(report))
        tuning = Tuning(cast(float, Budget.parse(seconds).seconds), tune, not server)
    with source.builder(hardware, will_tune=tuning is not None) as builder:
        return compile_file(
            Path(path).expanduser(), sizes, builder, tuning, report, precision, usual, sample
        )


def _reporter(progress: object) -> Callable[[str], object]:
    if callable(progress):
        return progress
    if not (progress is None or isinstance(progress, bool)):
        raise InputError(f"progress must be True, False or a function, not {shown(progress)}")
    return partial(print, file=sys.stderr, flush=True) if progress else lambda line: None


class _Reporting(Unwatched):
    """Reports a workload's result after each slice of the tuning."""

    def __init__(self, report: Callable[[str], object]) -> None:
        self._report, self._started, self._trials = report, time.monotonic(), 0

    def progress(self, position: int, progress: Progress) -> None:
        if progress.phase != "finals":
            self._trials += 1

    def result(self, position: int, result: dict[str, Any]) -> None:
        self._report(result_line(time.monotonic() - self._started, self._trials, result))
