"""Works out every tensor's shape, node by node, and the values of the small ones that shapes depend on.

A shape is either right or unknown. It is never guessed.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from model_graph.onnx import size_folding
from model_graph.onnx.branches import with_branches_taken
from model_graph.onnx.folding import Folding
from model_graph.onnx.graphs import CONTRIBUTED, is_standard, subgraphs
from model_graph.onnx.inference import Inference, Tensors, form_of
from model_graph.onnx.tensors import UNKNOWN_DTYPE, PastLimitError, Tensor, is_external
from model_graph.origins import label
from tensor_ir.errors import InputError, alternatives, shown
from tensor_ir.language.dims import formula_of
from tilewright_runtime.sizes import dims_of
from tilewright_runtime.sizing import Sizing

# Operators whose names start with one of these are not constant, even if all their inputs are.
_NEVER_CONSTANT = ("Bernoulli", "Dropout", "Multinomial", "Random", "Regex", "String")
_NUMBER_ATTRIBUTES = {
    "value_int": ("i", np.int64), "value_ints": ("ints", np.int64),
    "value_float": ("f", np.float32), "value_floats": ("floats", np.float32),
}  # fmt: skip
_LAST_OPSET = 2**31 - 1  # ONNX keeps it in a C int
_SHOWN_SYMBOLS, _SHOWN_SYMBOL_CHARACTERS = 9, 60  # in the message about sizes that are left open


class Shapes:
    """Holds what is known about each tensor of a model, by its name.

    Making one goes through the nodes once, in order, and replaces each If whose condition it finds by
    its branch. `dimensions` must have a number or a run-time size for each symbolic size of the
    model's inputs, unless that is a formula of the others, such as `past + tokens`.
    """

    def __init__(self, model: Any, dimensions: Mapping[str, int], what: str) -> None:
        graph = model.graph
        versions = [opset.version for opset in model.opset_import if is_standard(opset.domain)]
        self.opset: int = max(versions, default=1)
        if not 1 <= self.opset <= _LAST_OPSET:
            raise InputError(f"{what} is damaged: its opset is {self.opset}")
        self.types: dict[str, Any] = {}  # each is a TypeProto
        self.values: dict[str, np.ndarray[Any, Any]] = {}  # the elements of small constants
        self.constants: set[str] = set()  # tensors whose elements do not depend on an input's
        self.problems: dict[int, str] = {}  # why the node at this position can have no program
        self._tensors: dict[str, Tensor] = {}
        self._dimensions, self._what = dict(dimensions), what
        self._folded_sizes: dict[Hashable, Tensors] = {}
        self._inference, self._folding = Inference(self.opset), Folding(self.opset)
        self._declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        self._stale: set[str] = set()  # tensors from which on the file's shapes are out of date
        self._take_initializers(graph)
        self._take_inputs([info for info in graph.input if info.name not in self.constants])
        for number, node in enumerate(with_branches_taken(graph, self.values)):
            with self._naming(next(filter(None, node.output), "")):
                self._take_node(number, node)

    @property
    def sizing(self) -> Sizing:
        """The model's ranges, and what its sizes must meet for the shapes to be these."""
        return Sizing.of(dims_of(*self._dimensions.values()), self._inference.conditions)

    def known(self, name: str) -> np.ndarray[Any, Any] | None:
        """Gives a tensor's elements if they are few, and are constants or run-time sizes."""
        return self._tensors[name].known if name in self._tensors else None

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def dtype(self, name: str) -> str:
        return self._tensors[name].dtype if name in self._tensors else UNKNOWN_DTYPE

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """Turns a PastLimitError into an InputError that names the tensor."""
        try:
            yield
        except PastLimitError as error:
            raise InputError(f"{shown(name)} in {self._what} {error}") from None

    def _keep(self, name: str, tensor: Tensor) -> None:
        self._tensors[name], self.types[name] = tensor, tensor.type
        self.values.pop(name, None)  # of an earlier initializer with this name
        if tensor.elements is not None:
            self.values[name] = tensor.elements

    def _take_initializers(self, graph: Any) -> None:
        """Records the tensors that are stored in the file, all of which are constant."""
        for stored in graph.initializer:
            with self._naming(stored.name):
                self._keep(stored.name, Tensor.of_constant(stored))
        for sparse in graph.sparse_initializer:
            with self._naming(sparse.values.name):
                self._keep(
                    sparse.values.name, Tensor.of_sizes(sparse.values.data_type, sparse.dims)
                )
        self.constants.update(self._tensors)

    def _take_inputs(self, inputs: list[Any]) -> None:
        """Records the model's inputs with their symbolic sizes set, and refuses any that is left open.

        A size with no name goes by its input's name and its position, like `image.0`.
        """
        symbols: dict[str, str] = {}  # each with the first input that has it
        for info in inputs:
            with self._naming(info.name):
                Tensor.of_type(info.type, {})  # refuses a huge rank before each size gets a name
                own = onnx.TypeProto()
                own.CopyFrom(info.type)
                for position, size in enumerate(own.tensor_type.shape.dim):
                    if not size.HasField("dim_value") or size.dim_value < 0:
                        size.dim_param = size.dim_param or f"{info.name}.{position}"
                        symbols.setdefault(size.dim_param, info.name)
                sizes = {
                    s.dim_param: self._size_named(s.dim_param) for s in own.tensor_type.shape.dim
                }
                self._keep(info.name, Tensor.of_type(own, sizes))
        self._check_symbols(symbols)

    def _size_named(self, symbol: str) -> int:
        """Gives the caller's size for a symbol or what follows from the others, and else 1."""
        is_open = symbol and symbol not in self._dimensions
        if is_open and (size := formula_of(symbol, self._dimensions)) is not None:
            self._dimensions[symbol] = size
        return self._dimensions.get(symbol, 1)

    def _check_symbols(self, symbols: Mapping[str, str]) -> None:
        """Raises InputError unless the caller has set exactly these symbolic sizes."""
        used = {
            dim.name for dim in dims_of(*(self._dimensions.get(symbol, 1) for symbol in symbols))
        }
        for symbol in self._dimensions:
            if symbol not in symbols and symbol not in used:
                known = alternatives(symbol, map(label, symbols))
                raise InputError(f"{self._what} has no symbolic size {shown(symbol)}; {known}")
        if missing := [symbol for symbol in symbols if symbol not in self._dimensions]:
            named = ", ".join(
                f"{shown(symbol)} (of {shown(symbols[symbol])})"
                for symbol in missing[:_SHOWN_SYMBOLS]
            )
            raise InputError(
                f"{self._what} leaves sizes open: {named}; "
                f"set each, like --dim {label(missing[0][:_SHOWN_SYMBOL_CHARACTERS])}=1"
            )

    def _take_node(self, number: int, node: Any) -> None:
        """Records a node's outputs, with the shapes that the file declares where inference finds none.

        Once a declared shape has differed from an inferred one, those that follow from it are not
        trusted.
        """
        is_stale = not self._stale.isdisjoint(node.input)
        for name, found in zip(node.output, self._outputs(number, node), strict=True):
            if not name:
                continue
            declared = self._declaration(self._declared.get(name))
            is_known = found is not None and found.shape is not None
            if is_stale or (found and is_known and declared and declared.shape != found.shape):
                self._stale.add(name)
            elif declared and not is_known and not self._has_ranged_input(node):
                found = declared
            if found:
                self._keep(name, found)

    def _has_ranged_input(self, node: Any) -> bool:
        """Says whether a size that the file declares for a node's output may hold for only one input."""
        return any(self._tensors[name].is_ranged for name in node.input if name in self._tensors)

    def _declaration(self, kind: Any) -> Tensor | None:
        """Gives the tensor that the file declares, if the declaration has every size."""
        tensor = None if kind is None else Tensor.of_type(kind, self._dimensions)
        return tensor if tensor and tensor.shape is not None else None

    def _outputs(self, number: int, node: Any) -> Tensors:
        """Works out a node's outputs from its inputs, and notes whether they are constant."""
        unknown = [None] * len(node.output)
        if (node.domain, node.op_type, len(node.output)) == (CONTRIBUTED, "MatMulNBits", 1):
            return [self._block_product(node)]
        if not is_standard(node.domain) or not any(node.output):
            return unknown
        if graphs := subgraphs(node):
            self.problems[number] = "there is no program for it"
            return self._agreed_outputs(graphs, node) if node.op_type == "If" else unknown
        names = [name for name in node.input if name]
        if len(node.output) == 1 and (constant := self._stated_constant(node, names)):
            self.constants.update([] if constant.is_ranged else node.output)
            return [constant]
        is_constant = (
            self.constants.issuperset(names)
            and not node.op_type.startswith(_NEVER_CONSTANT)
            and not any(is_external(attribute.t) for attribute in node.attribute)
        )
        if is_constant:
            self.constants.update(filter(None, node.output))
        if not all(name in self._tensors for name in names):
            return unknown
        inputs = [self._tensors[name] if name else None for name in node.input]
        outputs, problem = self._inference.infer(node, inputs)
        if problem:
            self.problems[number] = problem
        if is_constant:
            return self._folding.fold(node, inputs, outputs)
        return self._with_sizes(node, inputs, outputs)

    def _block_product(self, node: Any) -> Tensor | None:
        """Gives the output of a MatMulNBits, for which ONNX has no schema."""
        x = self._tensors.get(node.input[0]) if node.input else None
        columns = next((attribute.i for attribute in node.attribute if attribute.name == "N"), 0)
        if not (x and x.shape and columns > 0):
            return None
        return Tensor.of_sizes(x.element_type, (*x.shape[:-1], columns))

    def _with_sizes(self, node: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Folds arithmetic on run-time sizes. An output in which none is left is a constant."""
        given, made = [x for x in inputs if x], [y for y in outputs if y and y.is_small]
        if not given or any(x.known is None for x in given) or len(made) < len(outputs):
            return outputs
        key = form_of(node), tuple(x.key for x in given)
        if key not in self._folded_sizes:
            is_sized = any(x.sizes is not None for x in given)
            self._folded_sizes[key] = (
                size_folding.folded(node, self.opset, given, made) if is_sized else made
            )
        folded = self._folded_sizes[key]
        self.constants.update(
            n for n, y in zip(node.output, folded, strict=True) if y and y.elements is not None
        )
        return folded

    def _agreed_outputs(self, branches: list[Any], node: Any) -> Tensors:
        """Gives those outputs of an If for which all branches declare the same type and sizes."""
        if any(len(branch.output) != len(node.output) for branch in branches):
            return [None] * len(node.output)
        agreed = []
        for infos in zip(*(branch.output for branch in branches), strict=True):
            stated = [self._declaration(info.type) for info in infos]
            types = {tensor.type_key if tensor else None for tensor in stated}
            agreed.append(stated[0] if len(types) == 1 else None)
        return agreed

    def _stated_constant(self, node: Any, inputs: list[str]) -> Tensor | None:
        """Gives the output of a Constant, or of a Shape or Size whose input has a known shape."""
        if node.op_type not in ("Constant", "Shape", "Size"):
            return None
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant":
            if "value" in attributes:
                return Tensor.of_constant(attributes["value"].t)
            for name, (field, dtype) in _NUMBER_ATTRIBUTES.items():
                if name in attributes:
                    return _tensor_of(np.array(getattr(attributes[name], field), dtype))
        elif inputs and (shape := self.shape(inputs[0])) is not None:
            start, end = (attributes[k].i if k in attributes else None for k in ("start", "end"))
            sizes = shape[start:end] if node.op_type == "Shape" else math.prod(shape)
            listed = np.array(sizes, object)
            return Tensor.of_sizes(onnx.TensorProto.INT64, listed.shape).holding_sizes(listed)
        return None


def _tensor_of(elements: np.ndarray[Any, Any]) -> Tensor:
    tensor = Tensor.of_sizes(onnx.helper.np_dtype_to_tensor_dtype(elements.dtype), elements.shape)
    return tensor.holding(elements) if tensor.is_small else tensor
