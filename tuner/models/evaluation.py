"""Evaluates an ONNX file in NumPy, without the reader's translation or the generator.

The nodes run one at a time in ONNX's reference evaluator, so that a weight is read only when it is
needed and a tensor is freed after its last reader. Floats of 16 bits are computed in float32, as
they are within a kernel.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from model_graph.onnx.expansions import opset_for
from model_graph.onnx.failures import first_line
from model_graph.onnx.graphs import CONTRIBUTED, is_standard, read_names
from model_graph.onnx.loading import load_model
from model_graph.onnx.weights import Weights
from model_graph.origins import label
from tuner.models.numpy_operators import OPERATORS, Array
from tuner.models.numpy_quantized import INTEGER_OPERATORS, block_matmul
from tuner.models.numpy_rounding import rounded_factors

_NARROW_FLOATS = ("float16", "bfloat16")
_READING_ONLY_SIZES = ("Shape", "Size")
_KEEPING_ELEMENTS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class EvaluationError(Exception):
    """A node cannot be evaluated on these inputs. The message names it and says why."""


class Evaluation:
    """An evaluation computes any of a model's tensors from any of those before them.

    In a lower `precision` it rounds the factors of the nodes at the positions in `rounded`, which has the
    dimension of their weights that runs along the outputs.
    """

    def __init__(
        self, path: Path, precision: str = "float32", rounded: Mapping[int, int] | None = None
    ) -> None:
        self._precision, self._rounded = precision, rounded or {}
        model = load_model(path.read_bytes(), path.name)
        self._weights = Weights(model.graph, path.parent, path.name)
        self._opsets = {
            "" if is_standard(o.domain) else o.domain: o.version for o in model.opset_import
        }
        self._nodes = list(model.graph.node)
        self._writers = {
            name: n for n, node in enumerate(self._nodes) for name in node.output if name
        }
        self._tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
        self._input_types = {
            info.name: info.type.tensor_type.elem_type for info in model.graph.input
        }
        # Sizes are the same for inputs of one shape. Kept, they spare a run of a few nodes from going back to
        # the far earlier tensor whose shape one of them needs.
        self._sizes: dict[str, Array] = {}

    def forget_sizes(self) -> None:
        """Makes it ready for inputs of other shapes."""
        self._sizes.clear()

    def computes(self, name: str) -> bool:
        """Says whether one of the model's nodes writes a tensor of this name."""
        return name in self._writers

    def input_dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(self._input_types[name])
        return dtype

    def table_sizes(self) -> dict[str, int]:
        """Gives, for each tensor that picks rows of a weight, the rows of the smallest such weight."""
        sizes: dict[str, int] = {}
        for node in reversed(self._nodes):
            if node.op_type == "Gather" and node.input[0] in self._tables:
                axis = next((one.i for one in node.attribute if one.name == "axis"), 0)
                name, size = node.input[1], self._tables[node.input[0]][axis]
            elif node.op_type in _KEEPING_ELEMENTS and node.output[0] in sizes:
                name, size = node.input[0], sizes[node.output[0]]
            else:
                continue
            sizes[name] = min(size, sizes.get(name, size))
        return sizes

    def run(
        self,
        wanted: Sequence[str],
        given: Mapping[str, Array],
        perturb: Callable[[Any], Any] = lambda array: array,
    ) -> list[Array]:
        """Computes the wanted tensors, by only the nodes that lie between the given ones and them.

        `perturb` is applied to each given tensor that is read, and to all that is computed from one.
        Raises EvaluationError if a node fails, as for an index that is out of range.
        """
        steps = [(node, read_names(node)) for node in self._nodes_between(given, wanted)]
        readers = Counter([*wanted, *(name for _, names in steps for name in names)])
        varying = {name for name in readers if name in given}
        tensors = {name: perturb(_widened(given[name])) for name in readers if name in given}
        for node, names in steps:
            inputs = {
                name: tensors[name] if name in tensors else self._constant(name) for name in names
            }
            if (axis := self._rounded.get(self._writers.get(node.output[0], -1))) is not None:
                x, weights = (inputs[name] for name in node.input[:2])
                with np.errstate(all="ignore"):
                    factors = rounded_factors(
                        self._precision, x, weights, axis, node.op_type == "Conv"
                    )
                inputs.update(zip(node.input, factors, strict=False))
            outputs = self._run_node(
                node, inputs, [name for name in node.output if name in readers]
            )
            if node.op_type in _READING_ONLY_SIZES:
                self._sizes |= outputs
            elif not varying.isdisjoint(names):
                varying.update(outputs)
                outputs = {name: perturb(array) for name, array in outputs.items()}
            tensors |= {name: array for name, array in outputs.items() if name not in given}
            for name in names:
                readers[name] -= 1
                if not readers[name]:
                    tensors.pop(name, None)
        return [tensors[name] if name in tensors else self._constant(name) for name in wanted]

    def _nodes_between(self, given: Mapping[str, Array], wanted: Iterable[str]) -> list[Any]:
        numbers, pending = set[int](), list(wanted)
        while pending:
            name = pending.pop()
            is_at_hand = name in given or name in self._sizes or name in self._weights
            if is_at_hand or name not in self._writers:
                continue
            if (number := self._writers[name]) not in numbers:
                numbers.add(number)
                pending += read_names(self._nodes[number])
        return [self._nodes[number] for number in sorted(numbers)]

    def _constant(self, name: str) -> Any:
        if name in self._sizes:
            return self._sizes[name]
        if name not in self._weights:
            raise EvaluationError(f"{label(name)} has no elements that can be read")
        return _widened(self._weights.read(name))

    def _run_node(self, node: Any, inputs: Mapping[str, Any], outputs: list[str]) -> dict[str, Any]:
        graph = helper.make_graph(
            [node],
            "one node",
            [_declaration(name, array) for name, array in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
        )
        if is_standard(node.domain):
            graph.node[0].domain = ""
        try:
            if node.op_type in ("Div", "Mod"):
                _require_defined_quotient(inputs[node.input[1]])
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                opsets = self._opsets | {"": opset_for(node.op_type, self._opsets.get("", 1))}
                evaluator = ReferenceEvaluator(graph, opsets=opsets, new_ops=_REPLACEMENTS)
                results = evaluator.run(None, inputs)
        except MemoryError:
            raise
        except Exception as error:  # the evaluator's operators raise all kinds
            name = label(f"{node.name or node.output[0]} ({node.op_type})")
            raise EvaluationError(f"{name}: {first_line(error)}") from error
        return dict(zip(outputs, map(_widened, results), strict=True))


def _require_defined_quotient(divisor: Array) -> None:
    if divisor.dtype.kind in "iu" and not divisor.all():
        raise ZeroDivisionError("an integer is divided by zero")


def _widened(array: Any) -> Any:
    is_narrow = isinstance(array, np.ndarray) and array.dtype.name in _NARROW_FLOATS
    return array.astype(np.float32) if is_narrow else array


def _declaration(name: str, array: Any) -> Any:
    """Declares a node's input. An operator that ONNX defines as a function needs its type."""
    if not isinstance(array, np.ndarray):  # a sequence of tensors
        return helper.make_empty_tensor_value_info(name)
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape)


def _replacement(name: str, function: Callable[..., Any], domain: str = "") -> type:
    """Wraps a NumPy operator for the evaluator, which then uses it in functions and subgraphs too."""

    def run(self: Any, *inputs: Array, **with_defaults: Any) -> tuple[Array]:
        # The evaluator's defaults are those of the newest opset, so only the node's own are passed.
        own = {one.name: with_defaults[one.name] for one in self.onnx_node.attribute}
        result = function(*inputs, opset=self.run_params["opsets"][""], **own)
        return (np.asarray(result, np.int32 if name.endswith("Integer") else inputs[0].dtype),)

    return type(name, (OpRun,), {"_run": run, "op_domain": domain})


_REPLACEMENTS = [
    *(_replacement(name, function) for name, function in (OPERATORS | INTEGER_OPERATORS).items()),
    _replacement("MatMulNBits", block_matmul, CONTRIBUTED),
]
