"""Loads a model into Tilewright, ONNX Runtime or OpenVINO, each at its best settings for latency.

python -m benchmarks.model_runtimes RUNTIME MODEL FEED.npz THREADS DIMS_AS_JSON

As a program it prints a line at the first answer, and then its peak memory in bytes. It imports
little besides the runtime, so that both figures are the runtime's own. It needs Linux.
"""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Feed: TypeAlias = Mapping[str, Any]
Run: TypeAlias = Callable[[Feed], Sequence[Any]]
Call: TypeAlias = Callable[[], Sequence[Any]]  # runs the model on the feed, and gives its outputs


class Job(NamedTuple):
    """A job is an ONNX file, with a number for each of its symbolic sizes and an input."""

    path: Path
    dims: dict[str, int]
    feed: Feed


def _tilewright(path: str, feed: Feed, threads: int, dims: Mapping[str, int]) -> Call:
    """Loads a saved model, which has its threads and sizes compiled in."""
    import tilewright as tw

    model = tw.load(path)
    return lambda: model.run(feed)


def _onnxruntime(path: str, threads: int, dims: Mapping[str, int] | None = None) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()  # every graph optimization is on by default
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, size in (dims or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: list(session.run(None, feed))


def openvino_session(
    path: str, threads: int, fixed_for: Feed | None = None, hint: str = "f32"
) -> Run:
    request = openvino_request(path, threads, fixed_for, hint)
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def openvino_request(
    file: str | bytes, threads: int, fixed_for: Feed | None = None, hint: str = "f32"
) -> Any:
    """Compiles an ONNX file, given as its path or its bytes."""
    # Importing OpenVINO sends a usage report if it can import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    if fixed_for:
        model.reshape({name: list(array.shape) for name, array in fixed_for.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": hint,  # unasked, it takes bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or two virtual cores may count as one
    }
    return core.compile_model(model, "CPU", settings).create_infer_request()


# These leave a model's sizes open, and the `LOADERS` fix them for one feed.
SESSIONS: dict[str, Callable[[str, int], Run]] = {
    "onnxruntime": _onnxruntime,
    "openvino": openvino_session,
}
LOADERS: dict[str, Callable[[str, Feed, int, Mapping[str, int]], Call]] = {
    "tilewright": _tilewright,
    "onnxruntime": lambda path, feed, threads, dims: partial(
        _onnxruntime(path, threads, dims), feed
    ),
    "openvino": lambda path, feed, threads, _: partial(openvino_session(path, threads, feed), feed),
}


def peak_bytes() -> int:
    # `getrusage` would give the peak of the parent process, if that is higher.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    runtime, path, feed_path, threads, dims = sys.argv[1:]
    call = LOADERS[runtime](path, dict(np.load(feed_path)), int(threads), json.loads(dims))
    call()
    print("answered", flush=True)
    call()  # ONNX Runtime plans its memory from the first run, and allocates that on the second
    print(peak_bytes())


if __name__ == "__main__":
    main()
