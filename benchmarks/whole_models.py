"""Compares compiled models with ONNX Runtime and OpenVINO, on the same ONNX files, in float32.

pip install --no-deps openvino
python -m benchmarks.onnx_models models
python -m benchmarks.whole_models models/*.onnx --batch 1 8 --seconds 120

Each model is compiled with an empty database and saved. Each runtime then has a process of its own,
and they take turns. The batch is the symbolic first size of a model's inputs, and `--dim` gives any
others. OpenVINO is not in the `bench` extra, since it would bring its telemetry package along.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks import model_runtimes
from benchmarks.arena import _wait_until_idle, speedup
from benchmarks.model_runtimes import LOADERS, Job
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from measure.lock import machine_lock
from measure.timing import turn_s
from tensor_ir.targets.host_cpu import host_target
from tuner.models.evaluation import Evaluation

_OURS, _REFERENCE = "tilewright", "onnxruntime"
_TURN_S = 0.15
_LEAST_ROUNDS = 3
_TIMEOUT_S = 900  # for a step of any runtime, beyond the seconds of tuning
_AGREEMENT = 1e-3  # of the largest output; a peer that is further off is not computing in float32
_COLUMNS = (
    "model", "batch", "Tilewright", "ONNX Runtime", "OpenVINO", "over the faster", "error", "compiling",
    "first answer", "ONNX Runtime's", "peak memory", "ONNX Runtime's",
)  # fmt: skip


class Start(NamedTuple):
    """What a new process takes to run a model."""

    first_answer_s: float  # from starting Python
    peak_bytes: int


class NoResultError(Exception):
    """A model has no figures. The message says which runtime failed, and how."""


class RuntimeService:
    """What each child runs: it compiles a model, or holds one in a runtime and times it."""

    def compile(self, job: Job, seconds: float | None, threads: int, saved: Path) -> float:
        """Saves the compiled model, and gives the seconds that compiling took."""
        import tilewright as tw

        database, started = saved.with_suffix(".db"), time.monotonic()
        model = tw.compile_model(
            job.path, dims=job.dims, seconds=seconds, threads=threads, db=database
        )
        compile_s = time.monotonic() - started
        model.save(saved)
        return compile_s

    def load(self, runtime: str, path: Path, job: Job, threads: int) -> list[Any]:
        """Loads the model, and gives its outputs."""
        self._call = LOADERS[runtime](str(path), job.feed, threads, job.dims)
        outputs = [np.array(output) for output in self._call()]
        _wait_until_idle()
        return outputs

    def turn(self) -> float:
        latency_s = float(turn_s(self._call, _TURN_S))
        _wait_until_idle()
        return latency_s


def _job(path: Path, batch: int, others: Mapping[str, int]) -> Job:
    """Fixes a model's sizes and draws its inputs. Integers that pick no rows of a table are all 1."""
    graph = onnx.load(path, load_external_data=False).graph
    weights, table_sizes = {one.name for one in graph.initializer}, Evaluation(path).table_sizes()
    dims, feed, rng = dict[str, int](), {}, np.random.default_rng(0)
    for info in (info for info in graph.input if info.name not in weights):
        sizes = info.type.tensor_type.shape.dim
        for position, name in enumerate(size.dim_param for size in sizes):
            if name and name not in dims:
                if position and name not in others:
                    raise SystemExit(f"{path} has the size {name}; give it with --dim {name}=N")
                dims[name] = others.get(name, batch)
        shape = [dims.get(size.dim_param, size.dim_value) for size in sizes]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if dtype.kind == "f":
            feed[info.name] = np.asarray(rng.standard_normal(shape), dtype)
        elif info.name in table_sizes:
            feed[info.name] = rng.integers(0, table_sizes[info.name], shape, dtype)
        else:
            feed[info.name] = np.ones(shape, dtype)
    return Job(path, dims, feed)


def _child() -> Child:
    return Child("benchmarks.whole_models:RuntimeService", {})


def _ask(runtime: str, child: Child, *request: Any, timeout_s: float = _TIMEOUT_S) -> Any:
    try:
        return child.request(*request, timeout_s=timeout_s)
    except (RequestFailedError, ChildDiedError, ChildTimeoutError) as error:
        is_refusal = isinstance(error, RequestFailedError) and request[0] == "compile"
        raise NoResultError(
            f"{'refused' if is_refusal else f'{runtime} failed'}: {error}"
        ) from None


def _compile(job: Job, saved: Path, options: argparse.Namespace) -> float:
    """Compiles in a new process, so that no model profits from the caches of an earlier one."""
    child, request = _child(), ("compile", job, options.seconds, options.threads, saved)
    try:
        return float(_ask(_OURS, child, *request, timeout_s=_TIMEOUT_S + (options.seconds or 0)))
    finally:
        child.stop()


def _contest(
    job: Job, paths: Mapping[str, Path], options: argparse.Namespace
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Gives each runtime's latency in each round, and its error against the reference."""
    children = {runtime: _child() for runtime in paths}
    latencies: dict[str, list[float]] = {runtime: [] for runtime in paths}
    with ExitStack() as stack:
        for child in children.values():
            stack.callback(child.stop)
            child.start()
        outputs = {
            runtime: _ask(runtime, child, "load", runtime, paths[runtime], job, options.threads)
            for runtime, child in children.items()
        }
        order, end = list(children), time.monotonic() + options.timing_seconds
        while len(latencies[_OURS]) < _LEAST_ROUNDS or time.monotonic() < end:
            for runtime in order:
                latencies[runtime].append(_ask(runtime, children[runtime], "turn"))
            order.append(order.pop(0))
    return latencies, {name: _error(own, outputs[_REFERENCE]) for name, own in outputs.items()}


def _error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """Gives the largest error, as a share of the largest element of the output that has it."""
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(found, expected, strict=True))
    return float(np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs]))


def _start(runtime: str, path: Path, feed_path: Path, job: Job, threads: int) -> Start:
    arguments = (runtime, str(path.resolve()), str(feed_path), str(threads), json.dumps(job.dims))
    command = [sys.executable, "-m", model_runtimes.__name__, *arguments]
    started = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ) as process:
        assert process.stdout
        process.stdout.readline()
        first_answer_s, peak = time.monotonic() - started, process.stdout.read()
    if process.returncode:
        raise NoResultError(f"{runtime} failed in a new process, with status {process.returncode}")
    return Start(first_answer_s, int(peak))


def measure(job: Job, options: argparse.Namespace) -> tuple[float, list[str]]:
    """Gives our speed over the faster peer's, and the row's figures. Raises NoResultError."""
    with tempfile.TemporaryDirectory() as folder:
        saved, feed_path = Path(folder, "model.tw"), Path(folder, "feed.npz")
        paths = dict.fromkeys(LOADERS, job.path) | {_OURS: saved}
        compile_s = _compile(job, saved, options)
        np.savez(feed_path, **job.feed)
        with machine_lock():
            latencies, errors = _contest(job, paths, options)
            starts = [
                _start(runtime, paths[runtime], feed_path, job, options.threads)
                for runtime in (_OURS, _REFERENCE)
            ]
    peers = [runtime for runtime in paths if runtime != _OURS]
    ratio = min(speedup(latencies[_OURS], latencies[peer]) for peer in peers)
    medians = {name: f"{1e3 * statistics.median(own):.2f} ms" for name, own in latencies.items()}
    for peer in peers:
        if not errors[peer] <= _AGREEMENT:
            medians[peer] += f" (error {errors[peer]:.0e})"
    return ratio, [
        *medians.values(),
        f"{ratio:.2f}",
        f"{errors[_OURS]:.0e}",
        f"{compile_s:.1f} s",
        *(f"{start.first_answer_s:.2f} s" for start in starts),
        *(f"{start.peak_bytes / 1e6:.0f} MB" for start in starts),
    ]


def _print_row(cells: Sequence[str]) -> None:
    padded = [*cells, *[""] * (len(_COLUMNS) - len(cells))]
    print(
        "|",
        " | ".join(" ".join(cell.replace("|", "/").split()) for cell in padded),
        "|",
        flush=True,
    )


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    return name, int(size)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files")
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--dim", action="append", type=_dimension, default=[], metavar="NAME=N")
    parser.add_argument("--seconds", type=float, help="of tuning for each row; none by default")
    parser.add_argument("--timing-seconds", type=float, default=5, help="of rounds for each row")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if missing := [path for path in options.models if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    if not importlib.util.find_spec("openvino"):
        parser.error("OpenVINO is missing: pip install --no-deps openvino")
    return options


def main() -> None:
    options = _parse_options()
    tuning = f"{options.seconds:g} s of tuning" if options.seconds else "no tuning"
    print(f"{host_target().name}, {options.threads} threads, float32, {tuning}\n")
    _print_row(_COLUMNS)
    print("|---" * len(_COLUMNS) + "|")
    ratios, rows = [], 0
    for path in options.models:
        jobs = (_job(path, batch, dict(options.dim)) for batch in options.batch)
        # A model whose batch is fixed gets one row.
        for job in {tuple(job.dims.values()): job for job in jobs}.values():
            rows += 1
            try:
                ratio, cells = measure(job, options)
                ratios.append(ratio)
            except NoResultError as error:
                cells = [str(error)]
            batch = next((len(array) for array in job.feed.values() if array.ndim), 1)
            _print_row([path.stem, str(batch), *cells])
    if ratios:
        print(
            f"\nOver the faster runtime, in {len(ratios)} of {rows} rows: geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}."
        )


if __name__ == "__main__":
    main()
