"""Tunes a GPU workload, and times it beside PyTorch, which calls cuBLAS and cuDNN for its part."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tilewright as tw
from benchmarks.arena import speedup
from benchmarks.gpu_correctness import torch_on_gpu
from benchmarks.steps import SkippedError
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tilewright.units import format_seconds

_ROUNDS, _CALLS = 9, 20
_AGREEMENT = 1e-2  # of the largest value; only there to prove that both compute the same thing
_PRODUCT = {"op": "matmul", "m": 4096, "n": 4096, "k": 4096}
_ROWS = {"m": 8192, "n": 4096}  # 128 MiB in and 128 MiB out: five times an H100's L2


class Contest(NamedTuple):
    name: str
    work: dict[str, Any]
    library: str
    peer: Callable[..., Any]  # of torch, and the inputs
    goal: float | None = None  # as a share of the library's speed, or of a plain copy's bandwidth
    is_memory_bound: bool = False
    budget_share: float = 1.0


CONTESTS = [  # the most telling first
    Contest("float16 4096^3", _PRODUCT | {"dtype": "float16"}, "cuBLAS", lambda t, a, b: a @ b, 0.55),
    Contest("float32 4096^3", _PRODUCT, "cuBLAS", lambda t, a, b: a @ b, 0.85),
    Contest("softmax", {"op": "softmax", **_ROWS}, "PyTorch", lambda t, x: t.softmax(x, 1), 0.8, True),
    Contest(
        "layer_norm", {"op": "layer_norm", **_ROWS}, "PyTorch",
        lambda t, x, gamma, beta: t.nn.functional.layer_norm(x, gamma.shape, gamma, beta), 0.8, True, 0.6,
    ),
    Contest(
        "add_scale",
        {"program": ["C[i] = A[i] + B[i]", "D[i] = C[i] * 0.5"], "inputs": {"A": [2**25], "B": [2**25]}},
        "PyTorch", lambda t, a, b: (a + b) * 0.5, 0.8, True, 0.6,
    ),
    Contest(
        "transpose", {"op": "transpose", "shape": list(_ROWS.values())}, "PyTorch",
        lambda t, x: x.T.contiguous(), 0.8, True, 0.6,
    ),
    Contest(
        "conv 3x3, batch 16",
        {"op": "conv2d", "n": 16, "c": 64, "h": 56, "w": 56, "k": 64, "r": 3, "s": 3, "pad": 1},
        "cuDNN", lambda t, x, w: t.nn.functional.conv2d(x, w, padding=1), budget_share=0.6,
    ),
]  # fmt: skip


def tune(work: dict[str, Any], seconds: float, db: str) -> str:
    reports: list[tw.Progress] = []
    kernel = tw.tune(work, seconds, target="cuda", db=db, progress=reports.append)
    text = format_seconds(kernel.latency_s or 0)
    if reports:
        text += f" after {reports[-1].trials} trials, of which {reports[-1].failures} failed"
    return text


def save_trials(db: Path, path: Path) -> str:
    """Writes the database's trials out as text. The database itself got each one as it finished."""
    # They are imported here so that the first steps can run on a machine without SQLAlchemy.
    from db.connection import Database
    from db.results import Results

    count = 0
    with Database(db) as database, path.open("w") as file:
        for entry in CONTESTS:
            for trial in Results(database).trials(Task.parse(entry.work, host_gpu())):
                record: dict[str, Any] = {
                    "workload": entry.work,
                    "target": host_gpu().to_json(),
                    "status": trial.status,
                    "latency_s": trial.latency_s,
                    "detail": trial.detail,
                    "schedule": trial.schedule.to_json(),
                }
                print(json.dumps(record), file=file)
                count += 1
    return f"{count} in {path.name} and {db.name}"


def compare(name: str, db: str) -> str:
    """Times the stored winner of the contest with this name beside its library."""
    (entry,) = (entry for entry in CONTESTS if entry.name == name)
    kernel = tw.lookup(entry.work, target="cuda", db=db)
    if kernel.match != "exact":
        raise SkippedError("tuning stored no winner")
    torch = torch_on_gpu()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    tensors = kernel.workload.inputs + kernel.workload.outputs
    *inputs, out = (
        torch.randn(t.shape, dtype=getattr(torch, t.dtype), device="cuda") for t in tensors
    )
    expected = entry.peer(torch, *inputs).float()
    error = float((kernel(*inputs, out=out).float() - expected).abs().max() / expected.abs().max())
    if not error <= _AGREEMENT:
        raise AssertionError(f"it differs from {entry.library} by {error:.2g}")

    moved_bytes = sum(tensor.size_bytes for tensor in tensors)
    source, destination = torch.empty((2, moved_bytes // 2), dtype=torch.uint8, device="cuda")
    calls = [
        lambda: kernel(*inputs, out=out),
        lambda: entry.peer(torch, *inputs),
        lambda: destination.copy_(source),  # it reads and writes as many bytes in all
    ]
    graphs = [_captured(torch, call) for call in calls]
    rounds = [[_latency_s(torch, graph) for graph in graphs] for _ in range(_ROUNDS)]
    ours, theirs, copying = zip(*rounds, strict=True)
    share = speedup(ours, copying if entry.is_memory_bound else theirs)
    text = (
        f"{format_seconds(statistics.median(ours))}, {speedup(ours, theirs):.2f} of {entry.library}"
    )
    if entry.is_memory_bound:
        text += (
            f", {share:.2f} of a copy at {moved_bytes / statistics.median(copying) / 1e9:.0f} GB/s"
        )
    if entry.goal:
        text += f"; goal {entry.goal} {'met' if share >= entry.goal else 'MISSED'}"
    return text


def _captured(torch: Any, call: Callable[[], object]) -> Any:
    """In a graph, neither side pays for Python."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS):
            call()
    return graph


def _latency_s(torch: Any, graph: Any) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3 / _CALLS
