"""Works out every tensor's shape, node by node, and the values of the small ones that shapes depend on."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper, shape_inference

from search_space.errors import InputError, alternatives, shown

_FOLDED_ELEMENTS = 2048
_NEVER_FOLDED = ("Bernoulli", "Dropout", "Multinomial", "Random", "Regex", "String")


def load_model(data: bytes, what: str) -> Any:
    try:
        model = onnx.load_model_from_string(data)
    except (DecodeError, ValueError):
        model = None
    if model is None or not (model.graph.node and model.graph.output and model.opset_import):
        is_pointer = data.startswith(b"version https://git-lfs")
        cause = (
            "it is a Git LFS pointer; fetch the file"
            if is_pointer
            else "it is cut short, or another kind of file"
        )
        raise InputError(f"{what} is not an ONNX model: {cause}")
    texts = (
        text
        for node in model.graph.node
        for text in (node.op_type, node.domain, node.name, *node.input, *node.output)
    )
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{what} is damaged: a node has a name that is not UTF-8")
    if model.functions:
        with suppress(RuntimeError, onnx.checker.ValidationError):
            return inliner.inline_local_functions(model)
    return model


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


class Shapes:
    def __init__(self, model: Any, dimensions: Mapping[str, int], what: str) -> None:
        graph = model.graph
        self.opset = max(
            (o.version for o in model.opset_import if is_standard(o.domain)), default=1
        )
        self.types: dict[str, Any] = {}
        self.values: dict[str, np.ndarray[Any, Any]] = {}
        self.constants: set[str] = set()
        self._dimensions, self._what = dimensions, what
        self._declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            self._take_tensor(tensor.name, tensor)
        self._take_inputs([info for info in graph.input if info.name not in self.constants])
        for node in graph.node:
            self._take_node(node)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return _static_shape(self.types[name], {}) if name in self.types else None

    def dtype(self, name: str) -> str:
        try:
            return str(helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type))
        except KeyError:
            return "an unknown type"

    def _take_tensor(self, name: str, tensor: Any) -> None:
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.constants.add(name)
        if not _is_external(tensor) and math.prod(tensor.dims) <= _FOLDED_ELEMENTS:
            with suppress(ValueError, TypeError, KeyError):
                self.values[name] = numpy_helper.to_array(tensor)

    def _take_inputs(self, inputs: list[Any]) -> None:
        """A size with no name goes by its input's name and its position, like `image.0`."""
        symbols: dict[str, str] = {}
        for info in inputs:
            self.types[info.name] = own = onnx.TypeProto()
            own.CopyFrom(info.type)
            for position, size in enumerate(own.tensor_type.shape.dim):
                if not size.HasField("dim_value") or size.dim_value < 0:
                    symbol = size.dim_param or f"{info.name}.{position}"
                    symbols.setdefault(symbol, info.name)
                    size.dim_value = self._dimensions.get(symbol, 1)
        for symbol in self._dimensions:
            if symbol not in symbols:
                raise InputError(
                    f"{self._what} has no symbolic size {shown(symbol)}; {alternatives(symbol, symbols)}"
                )
        if missing := [symbol for symbol in symbols if symbol not in self._dimensions]:
            named = ", ".join(
                f"{shown(symbol)} (of {shown(symbols[symbol])})" for symbol in missing[:9]
            )
            raise InputError(
                f"{self._what} leaves sizes open: {named}; set each, like --dim {missing[0][:60]}=1"
            )

    def _take_node(self, node: Any) -> None:
        inputs, outputs = (
            [name for name in node.input if name],
            [name for name in node.output if name],
        )
        attributes = {attribute.name: attribute for attribute in node.attribute}
        is_ours = is_standard(node.domain) and bool(outputs)
        if is_ours and node.op_type == "Constant" and "value" in attributes:
            return self._take_tensor(outputs[0], attributes["value"].t)
        if (
            is_ours
            and node.op_type in ("Shape", "Size")
            and inputs
            and (shape := self.shape(inputs[0])) is not None
        ):
            start, end = (
                attributes[key].i if key in attributes else None for key in ("start", "end")
            )
            sizes = shape[start:end] if node.op_type == "Shape" else min(math.prod(shape), 2**62)
            return self._take_tensor(outputs[0], numpy_helper.from_array(np.array(sizes, np.int64)))
        if is_ours and all(name in self.types for name in inputs):
            self._infer(node, inputs)
        for name in outputs:
            declared = self._declared.get(name)
            if (
                self.shape(name) is None
                and declared
                and (shape := _static_shape(declared, self._dimensions)) is not None
            ):
                self.types[name] = helper.make_tensor_type_proto(
                    declared.tensor_type.elem_type, shape
                )
        is_plain = not any(a.HasField("g") or a.graphs or _is_external(a.t) for a in node.attribute)
        if (
            is_ours
            and is_plain
            and not node.op_type.startswith(_NEVER_FOLDED)
            and self.constants.issuperset(inputs)
        ):
            self.constants.update(outputs)
            self._fold(node, inputs, outputs)
        return None

    def _infer(self, node: Any, inputs: list[str]) -> None:
        known = {
            name: numpy_helper.from_array(self.values[name], name)
            for name in inputs
            if name in self.values
        }
        with suppress(
            onnx.defs.SchemaError,
            shape_inference.InferenceError,
            onnx.checker.ValidationError,
            ValueError,
        ):
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            types, opsets = (
                {name: self.types[name] for name in inputs},
                [helper.make_opsetid("", self.opset)],
            )
            if schema.has_type_and_shape_inference_function:
                self.types |= shape_inference.infer_node_outputs(
                    schema, node, types, known, opset_imports=opsets
                )
            elif inputs:  # the few that are defined by a function keep their input's shape
                self.types[node.output[0]] = self.types[inputs[0]]

    def _fold(self, node: Any, inputs: list[str], outputs: list[str]) -> None:
        shapes = [self.shape(name) for name in outputs]
        if not all(name in self.values for name in inputs) or any(
            shape is None or math.prod(shape) > _FOLDED_ELEMENTS for shape in shapes
        ):
            return
        if (
            node.op_type == "ConstantOfShape"
            and math.prod(shapes[0] or ()) > 8
            and "float" in self.dtype(outputs[0])
        ):
            return  # it stands in for weights
        from onnx.reference import (
            ReferenceEvaluator,
        )  # it takes a second, and many models need none

        with suppress(Exception), np.errstate(all="ignore"):  # its operators raise all kinds
            feeds = {name: self.values[name] for name in inputs}
            ends = (
                [helper.make_value_info(name, self.types[name]) for name in own]
                for own in (feeds, outputs)
            )
            graph = helper.make_graph([node], "one node", *ends)
            results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(outputs, feeds)
            self.values |= {
                name: np.asarray(result) for name, result in zip(outputs, results, strict=True)
            }


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data)


def _static_shape(kind: Any, dimensions: Mapping[str, int]) -> tuple[int, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    sizes = [
        size.dim_value if size.HasField("dim_value") else dimensions.get(size.dim_param, -1)
        for size in kind.tensor_type.shape.dim
    ]
    return tuple(sizes) if min(sizes, default=0) >= 0 else None
