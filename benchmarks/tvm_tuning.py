"""TVM MetaSchedule on a case, from TVM's own operator definitions. It runs in a child process."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule

from benchmarks.cases import Case, conv_geometry

_BATCH = 32  # half of its default, so that its model starts to learn sooner


def _skip_foreign_intrinsics() -> None:
    """Each of its builders would spend half a minute parsing those of other hardware, and time out."""
    for hardware in ("arm_cpu", "cuda", "hexagon", "metal", "riscv_cpu", "rocm"):
        name = f"tvm.s_tir.tensor_intrin.{hardware}"
        sys.modules[name] = ModuleType(name)


def tvm_target(threads: int) -> Any:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})


def _definition(case: Case) -> Any:
    inputs = [te.placeholder(t.shape, t.dtype, t.name) for t in case.workload.inputs]
    if case.peer["form"] == "matmul":
        result = topi.nn.matmul(*inputs)
    elif case.peer["form"] == "softmax":
        result = topi.nn.softmax(*inputs)
    else:
        image, weights, bias = inputs
        strides, dilations, pads = conv_geometry(case.peer)
        summed = topi.nn.conv2d_nchw(image, weights, strides, pads, dilations)
        result = topi.nn.relu(
            te.compute(summed.shape, lambda n, f, y, x: summed[n, f, y, x] + bias[f])
        )
    function = te.create_prim_func([*inputs, result])
    # It may lay constant weights out as it likes, as we do. TOPI would let it do so for any B.
    free = [n for n, t in enumerate(case.workload.inputs) if t.constant and len(t.shape) > 1]
    return function.with_attr("layout_free_buffers", free)


class TuningService:
    def tune(self, case: Case, seconds: float, threads: int, folder: Path) -> None:
        """Writes `curve.json`: after each batch, the time, the trials and the best one's library.

        The batch that is under way when the time is up is finished, and counts.
        """
        _skip_foreign_intrinsics()
        builder = meta_schedule.builder.LocalBuilder(
            max_workers=threads, initializer=_skip_foreign_intrinsics
        )
        target, started = tvm_target(threads), time.monotonic()
        batches: list[tuple[float, list[tuple[float, Any]]]] = []

        @tvm.ir.utils.derived_object
        class Watch(meta_schedule.measure_callback.PyMeasureCallback):  # type: ignore[misc]
            def apply(self, *arguments: Any) -> None:
                *_, candidates, _, results = arguments
                latencies = (min(map(float, result.run_secs or [1e9])) for result in results)
                modules = (candidate.sch.mod for candidate in candidates)
                batches.append(
                    (time.monotonic() - started, list(zip(latencies, modules, strict=True)))
                )
                if batches[-1][0] > seconds:
                    raise RuntimeError("the time is up")  # it has no other way to stop

        callbacks = [*meta_schedule.MeasureCallback.create("default"), Watch()]
        try:
            with tempfile.TemporaryDirectory() as scratch:
                meta_schedule.tune_tir(
                    _definition(case), target, scratch, max_trials_global=10**6, seed=1, builder=builder,
                    num_trials_per_iter=_BATCH, measure_callbacks=callbacks, num_tuning_cores=threads,
                )  # fmt: skip
        except RuntimeError:
            if not batches or batches[-1][0] <= seconds:
                raise
        curve, best = [], None
        for done in range(1, len(batches) + 1):
            tried = list(itertools.chain.from_iterable(batch for _, batch in batches[:done]))
            _, leader = min(tried, key=lambda pair: pair[0])
            if leader is not best:
                best, library = leader, f"batch{done}.so"
                _export(best, target, folder / library)
            curve.append(
                {"seconds": batches[done - 1][0], "trials": len(tried), "library": library}
            )
        (folder / "curve.json").write_text(json.dumps(curve))


def _export(module: Any, target: Any, path: Path) -> None:
    """Beside the kernel goes a twin that takes its weights already laid out, which is the one timed."""
    tvm.compile(module, target).export_library(str(path))
    bare = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    if bare.script() != module.script():
        tvm.compile(bare, target).export_library(str(path.with_suffix(".packed.so")))
        shapes = [list(map(int, buffer.shape)) for buffer in bare["main"].params]
        path.with_suffix(".packed.json").write_text(json.dumps(shapes))
