"""Halide, scheduled by its Adams2019 autoscheduler: the peer for image pipelines."""

from pathlib import Path
from typing import Any

import halide

from benchmarks.cases import Case
from benchmarks.contenders import Variants


def variants(case: Case, threads: int, source: str) -> Variants:
    if case.peer["form"] != "blur_edge":
        return
    (image,), out = case.inputs().values(), case.new_output()
    plugin = next(Path(halide.__file__).parent.parent.glob("halide*/**/*autoschedule_adams2019.*"))
    halide.load_plugin(str(plugin))
    source, target = halide.Buffer(image), halide.get_jit_target_from_environment()
    edges = _blur_edge(source).set_estimates([halide.Range(0, size) for size in out.shape[::-1]])
    pipeline = halide.Pipeline(edges)
    settings = halide.AutoschedulerParams("Adams2019", {"parallelism": str(threads)})
    pipeline.apply_autoscheduler(target, settings)
    compiled, result = pipeline.compile_to_callable([], target), halide.Buffer(out)

    def call() -> Any:
        compiled(result)
        return out, source

    yield lambda: call()[0]


def _blur_edge(image: Any) -> Any:
    x, y = halide.Var("x"), halide.Var("y")
    h, b, dx, dy, gx, gy, edges = map(halide.Func, ("h", "b", "dx", "dy", "gx", "gy", "edges"))
    h[x, y] = (image[x, y] + image[x + 1, y] + image[x + 2, y]) / 3
    b[x, y] = (h[x, y] + h[x, y + 1] + h[x, y + 2]) / 3
    dx[x, y] = b[x + 2, y] - b[x, y]
    dy[x, y] = b[x, y + 2] - b[x, y]
    gx[x, y] = dx[x, y] + 2 * dx[x, y + 1] + dx[x, y + 2]
    gy[x, y] = dy[x, y] + 2 * dy[x + 1, y] + dy[x + 2, y]
    edges[x, y] = halide.sqrt(gx[x, y] * gx[x, y] + gy[x, y] * gy[x, y])
    return edges
