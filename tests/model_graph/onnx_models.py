"""Short ways to write ONNX models, and to run what the reader makes of them."""

import functools
import json

import numpy as np
from onnx import helper, numpy_helper, parser

from model_graph.onnx.importing import Import
from model_graph.onnx.parts import parts_of
from tensor_ir.task import Task
from tests.building import require_module
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for


def model(text, opset=17, **weights):
    """A model in ONNX's text form. A weight is given by its shape, or as an array."""
    made = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]> {text}')
    for name, given in weights.items():
        array = np.ones(given, np.float32) if isinstance(given, tuple) else np.asarray(given)
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def model_of(nodes, inputs, opset=17, outputs=("y",), constants=None, functions=()):
    """A model of these nodes. `inputs` and `constants` map names to arrays."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("custom", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def read(made, **sizes):
    return Import(made.SerializeToString(), "model", sizes)


def read_for_cpus(made):
    """The import that has every operator that a compiled model has."""
    return Import(made.SerializeToString(), "model", {}, is_for_cpus=True)


def reasons(imported):
    return {entry["name"]: entry["reason"] for entry in imported.coverage().skipped}


def checked(made, **sizes):
    """The imported model, after `--check` has passed on all of it."""
    require_module("onnxruntime")
    from tuner.onnx_check import check_import

    imported = read(made, **sizes)
    assert [problem for _, problem in check_import(imported) if problem] == []
    return imported


def run_kernels(imported, feeds, run_other=None):
    """The model's outputs as our kernels compute them, on the space's first schedules.

    `run_other` gives the value of any tensor that is neither fed nor made by a kernel.
    """
    stored = {t.name: numpy_helper.to_array(t) for t in imported.model.graph.initializer}
    arrays = stored | imported.shapes.values | feeds

    def array_of(name):
        value = imported.values.get(name)
        while value and value.name not in arrays and value.producer:
            is_reshape = value.producer.kind.name == "RESHAPE"
            value = value.producer.operands[0] if is_reshape else None
        if value and value.name in arrays:
            return np.reshape(arrays[value.name], imported.values[name].shape)
        return run_other(name)

    for part in parts_of(imported):
        assert part.is_whole
        kernels = [_kernel(fused.workload) for fused in part.kernels]
        arrays |= part.run(kernels, {name: array_of(name) for name in part.inputs})
    return [array_of(info.name) for info in imported.model.graph.output]


def run_onnxruntime(made, feeds):
    require_module("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(made.SerializeToString(), options).run(None, feeds)


def _kernel(workload):
    return _compiled(json.dumps(workload.to_json() | {"name": "kernel"}))


@functools.lru_cache(maxsize=512)
def _compiled(description):
    task = Task.parse(json.loads(description), threads=1)
    schedule = space_for(task.workload.program, task.target).seeds()[0]
    return CpuKernel(Answer(task, schedule, "predicted"))
