"""Times a GPU kernel beside PyTorch, which calls cuBLAS, cuDNN or FlashAttention, or compiles its own."""

import functools
import importlib
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.arena import speedup
from benchmarks.gpu_contests import Contest, contest_named
from benchmarks.gpu_correctness import torch_on_gpu
from benchmarks.steps import SkippedError
from codegen.cuda.compiler import build_gpu
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.tensors import Tensor
from tuner.units import format_seconds

_ROUNDS = 9
_GRAPH_S, _MOST_CALLS = 5e-3, 50  # a graph repeats its call for about so long
_AGREEMENT = 1e-2  # of the largest value; only there to prove that both compute the same thing
_LARGEST_INTEGER = 127  # of a random input
_FILTER_RANK = 4


def prepare_torch(names: Sequence[str]) -> str:
    """Imports what the comparisons need, and lets `torch.compile` compile these contests."""
    torch = _configured_torch()
    importlib.import_module("torch._inductor.compile_fx")
    for name in names:
        tensors = Workload.parse(contest_named(name).work).inputs
        _peer(name)(*(_random_input(torch, tensor) for tensor in tensors))
    return f"PyTorch {torch.__version__}; compiled {', '.join(names) or 'nothing yet'}"


def compare(name: str, db: str | None) -> str:
    """Times a contest's stored winner beside its library, or with no database its predicted schedule."""
    contest = contest_named(name)
    with tempfile.TemporaryDirectory() as empty:
        kernel = tw.lookup(contest.work, target="cuda", db=db or Path(empty) / "absent.db")
    if db and kernel.match != "exact":
        raise SkippedError("tuning stored no winner")
    print(json.dumps({"workload": contest.work, "schedule": kernel.schedule.to_json()}))
    torch, peer = _configured_torch(), _peer(name)
    given = {tensor: _random_input(torch, tensor) for tensor in kernel.workload.inputs}
    constants = {tensor.name: value for tensor, value in given.items() if tensor.constant}
    inputs, varying = list(given.values()), [v for t, v in given.items() if not t.constant]
    bound = kernel.bind(**constants) if constants else kernel
    expected = peer(*inputs)
    out = torch.full(expected.shape, _LARGEST_INTEGER, dtype=expected.dtype, device="cuda")
    bound(*varying, out=out)
    error = float((out.double() - expected.double()).abs().max() / expected.double().abs().max())
    if not error <= _AGREEMENT:
        raise AssertionError(f"it differs from {contest.library} by {error:.2g}")

    calls = [lambda: bound(*varying, out=out), lambda: peer(*inputs)]
    moved_bytes = sum(tensor.nbytes for tensor in (*inputs, out))
    if contest.is_memory_bound:
        source, destination = torch.empty((2, moved_bytes // 2), dtype=torch.uint8, device="cuda")
        calls.append(lambda: destination.copy_(source))  # it reads and writes as many bytes in all
    ours, theirs, *copying = _alternating_rounds(torch, calls)
    share = speedup(ours, theirs)
    text = f"{_median(ours)} beside {_median(theirs)}: {share:.2f} of {contest.library}"
    if contest.goal:
        text += f", goal {contest.goal} {'met' if share >= contest.goal else 'MISSED'}"
    for copies in copying:
        rate = moved_bytes / statistics.median(copies) / 1e9
        text += f"; {speedup(ours, copies):.2f} of a copy at {rate:.0f} GB/s"
    return f"{text}; differs by {error:.1g}; {_resources(contest, kernel.schedule)}"


def _median(latencies_s: Sequence[float]) -> str:
    return format_seconds(statistics.median(latencies_s))


def _resources(contest: Contest, schedule: tw.Schedule) -> str:
    """Describes each launch of a schedule: its grid, its registers and its shared memory."""
    plan: Any = Task.parse(contest.work, host_gpu()).plan(schedule)
    binary = build_gpu(plan)
    return "; ".join(
        f"{launch.blocks} x {launch.threads} threads, {binary.usage[launch.name].registers} "
        f"registers, {binary.usage[launch.name].spilled_bytes} B spilled, "
        f"{launch.shared_bytes:,} B shared"
        for launch in binary.run
    )


def _configured_torch() -> Any:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool takes longer to start than it saves
    torch = torch_on_gpu()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch


@functools.cache
def _peer(name: str) -> Callable[..., Any]:
    """Gives the library's side of a contest, as a function of the inputs."""
    contest, torch = contest_named(name), _configured_torch()
    function = torch.compile(contest.peer, dynamic=False) if contest.is_compiled else contest.peer
    return functools.partial(function, torch)


def _random_input(torch: Any, tensor: Tensor) -> Any:
    options = {"dtype": getattr(torch, tensor.dtype), "device": "cuda"}
    if not options["dtype"].is_floating_point:
        return torch.randint(-_LARGEST_INTEGER, _LARGEST_INTEGER, tensor.shape, **options)
    values = torch.randn(tensor.shape, **options)
    if tensor.constant and values.ndim == _FILTER_RANK:  # as cuDNN wants them, once and for all
        return values.contiguous(memory_format=torch.channels_last)
    return values


def _alternating_rounds(torch: Any, calls: Sequence[Callable[[], object]]) -> list[Sequence[float]]:
    """Gives each call's latency in each round. All run from graphs, so none pays for Python."""
    single_s = [_replay_s(torch, _captured(torch, call, 1)) for call in calls]
    counts = [min(int(_GRAPH_S / call_s) + 1, _MOST_CALLS) for call_s in single_s]
    graphs = [(_captured(torch, call, n), n) for call, n in zip(calls, counts, strict=True)]
    rounds = [[_replay_s(torch, graph) / n for graph, n in graphs] for _ in range(_ROUNDS)]
    return list(zip(*rounds, strict=True))


def _captured(torch: Any, call: Callable[[], object], count: int) -> Any:
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            call()
    return graph


def _replay_s(torch: Any, graph: Any) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3
