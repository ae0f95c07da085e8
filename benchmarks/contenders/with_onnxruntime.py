"""ONNX Runtime, fully optimised, with constants as initializers and bound inputs and output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.cases import Case, conv_geometry
from benchmarks.contenders import Variants
from tilewright_runtime.cpu.loader import Array


class _Graph:
    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._number(value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, [f"node{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def _number(self, value: float) -> str:
        name = f"number{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.array(value, self._dtype), name))
        return name


def onnx_model(case: Case) -> tuple[bytes, dict[str, Array]] | None:
    """Gives the case as an ONNX file with its inputs, or None if it has no such form."""
    form, inputs, out = _FORMS.get(case.peer["form"]), case.inputs(), case.new_output()
    if form is None or (out.dtype == np.float64 and case.peer["form"] in ("conv2d", "dense")):
        return None
    graph = _Graph(out.dtype)
    result = form(graph, {**case.peer, "rank": out.ndim}, *inputs)
    for tensor in case.workload.inputs:
        if tensor.constant:
            graph.initializers.append(numpy_helper.from_array(inputs.pop(tensor.name), tensor.name))
    *given, produced = (
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in (inputs | {result: out}).items()
    )
    body = helper.make_graph(graph.nodes, case.name, given, [produced], graph.initializers)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return model.SerializeToString(), inputs


def variants(case: Case, threads: int, source: str) -> Variants:
    if not (found := onnx_model(case)):
        return
    (model, inputs), out = found, case.new_output()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(
        session.get_outputs()[0].name, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data
    )

    def call() -> Any:
        session.run_with_iobinding(binding)
        return out

    yield call


def _activated(g: _Graph, peer: Any, x: str) -> str:
    name = peer.get("activation") or "none"
    return (
        x
        if name == "none"
        else g("Mul", x, g("Sigmoid", x))
        if name == "silu"
        else g(name.title(), x)
    )


def _matmul(g: _Graph, peer: Any, a: str, b: str) -> str:
    swap = [*range(peer["rank"] - 2), peer["rank"] - 1, peer["rank"] - 2]
    a = g("Transpose", a, perm=swap) if peer.get("trans_a") else a
    return g("MatMul", a, g("Transpose", b, perm=swap) if peer.get("trans_b") else b)


def _conv2d(g: _Graph, peer: Any, x: str, *weights: str) -> str:
    strides, dilations, pads = conv_geometry(peer)
    is_nhwc = peer.get("layout") == "nhwc"
    x = g("Transpose", x, perm=[0, 3, 1, 2]) if is_nhwc else x
    y = g(
        "Conv",
        x,
        *weights,
        strides=strides,
        dilations=dilations,
        pads=pads,
        group=peer.get("groups", 1),
    )
    y = _activated(g, peer, y)
    return g("Transpose", y, perm=[0, 2, 3, 1]) if is_nhwc else y


def _attention(g: _Graph, peer: Any, q: str, k: str, v: str) -> str:
    scores = g("Div", g("MatMul", q, g("Transpose", k, perm=[0, 2, 1])), 8)
    return g("MatMul", g("Softmax", scores), v)


_FORMS: dict[str, Callable[..., str]] = {
    "matmul": _matmul,
    "dense": lambda g, peer, x, w, bias: _activated(g, peer, g("Add", g("MatMul", x, w), bias)),
    "conv2d": _conv2d,
    "einsum": lambda g, peer, *inputs: g("Einsum", *inputs, equation=peer["equation"]),
    "softmax": lambda g, peer, x: g("Softmax", x),
    "layer_norm": lambda g, peer, *inputs: g("LayerNormalization", *inputs),
    "attention": _attention,
    "sum_squares": lambda g, peer, x: g("ReduceSumSquare", x, keepdims=0),
    "add_scale": lambda g, peer, a, b: g("Mul", g("Add", a, b), 0.5),
    "transpose": lambda g, peer, a: g("Transpose", a),
}
