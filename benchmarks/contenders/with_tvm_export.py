"""TVM running our schedule. `source` is the exported module's path."""

import runpy
from typing import Any

from benchmarks.cases import Case
from benchmarks.contenders import Variants


def variants(case: Case, threads: int, source: str) -> Variants:
    module, inputs, out = runpy.run_path(source), case.inputs(), case.new_output()
    main, packed = module["load"](*(inputs[t.name] for t in case.workload.inputs if t.constant))
    shapes = [list(map(int, buffer.shape)) for buffer in module["define"]()["main"].params]
    tensors = [
        *map(module["tensor"], inputs.values(), shapes),
        *packed,
        module["tensor"](out, shapes[-1]),
    ]
    main(*tensors)
    result = tensors[-1].numpy().reshape(out.shape)

    def call() -> Any:
        main(*tensors)
        return result

    yield call
