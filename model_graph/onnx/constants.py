"""Gives the elements of any constant of a model, and computes them only when they are asked for.

`folding` has worked out the small constants that shapes depend on. The others, such as a transposed
weight or a mask that follows from a shape, are computed here from the stored tensors, a node at a time.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_graph.nodes import UnsupportedError
from model_graph.onnx import limits, resizing
from model_graph.onnx.failures import first_line
from model_graph.onnx.folding import FOLDED, evaluate, has_hidden_work
from model_graph.onnx.shapes import Shapes
from model_graph.onnx.tensors import span
from model_graph.onnx.translation import UNKNOWN_SHAPES, Translation, operator_name
from model_graph.onnx.weights import Weights
from tensor_ir.errors import InputError, shown

# The operators whose work is bounded by the sizes of their tensors, or is counted by `_terms`.
_COMPUTED = FOLDED | {
    "Attention",
    "Einsum",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
}


class Constants:
    """Constants holds what is needed to compute the constants with the given `names`.

    Making one computes nothing. It checks that their external weights are there and that the work is
    within the limit, and raises InputError otherwise.
    """

    def __init__(
        self,
        translation: Translation,
        shapes: Shapes,
        weights: Weights,
        names: Iterable[str],
        what: str,
    ) -> None:
        self._translation, nodes = translation, translation.nodes
        self._resizes: dict[int, list[resizing.Step]] = {}  # by their nodes' positions
        self._nodes, self._shapes, self._weights, self._what = nodes, shapes, weights, what
        self._writers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
        self._readers = Counter(name for node in nodes for name in set(node.input))
        # Results that several nodes read are kept, so that no chain of nodes is run again and again.
        self._shared: dict[str, NDArray[Any]] = {}
        steps, stored = self._steps(names)
        # Why the node at this position cannot be computed.
        self.reasons = {n: reason for n in steps if (reason := self._reason(n))}
        for name in stored:
            weights.check(name)
        self._check_work(steps, stored)

    def elements(self, name: str) -> NDArray[Any]:
        """Gives a constant's elements. The caller must not write to them."""
        steps, _ = self._steps([name])
        computed: dict[str, NDArray[Any]] = {}

        def take(name: str) -> NDArray[Any]:
            for holder in (self._shared, self._shapes.values):
                if name in holder:
                    return holder[name]
            return computed.pop(name) if name in computed else self._weights.read(name)

        for number in steps:
            node = self._nodes[number]
            arrays = {read: take(read) for read in dict.fromkeys(node.input) if read}
            for made, array in self._run(number, arrays).items():
                (self._shared if self._readers[made] > 1 else computed)[made] = array
        return take(name)

    def _steps(self, names: Iterable[str]) -> tuple[list[int], list[str]]:
        """Gives the positions of the nodes that must run, in order, and the stored tensors they read."""
        pending, steps, stored = list(names), set[int](), dict[str, None]()
        while pending:
            name = pending.pop()
            if name in self._shapes.values or name in self._shared:
                continue
            if name in self._weights:
                stored[name] = None
            elif name not in self._writers:
                raise InputError(
                    f"{shown(name)} in {self._what} is sparse; store it as a dense tensor"
                )
            elif (number := self._writers[name]) not in steps:
                steps.add(number)
                pending += filter(None, self._nodes[number].input)
        return sorted(steps), list(stored)

    def _reason(self, number: int) -> str | None:
        """Says why a constant node cannot be computed, if it cannot."""
        node, shapes = self._nodes[number], self._shapes
        if problem := shapes.problems.get(number):
            return problem
        if node.op_type == "Resize":
            return self._plan_resize(number)
        if node.op_type not in _COMPUTED:
            return "all its inputs are constant, and it cannot be computed in advance"
        if any(shapes.shape(name) is None for name in (*node.input, *node.output) if name):
            return UNKNOWN_SHAPES
        known = [shapes.values.get(name) for name in node.input if name]
        if self._terms(node) > limits.COMPUTED_TERMS or has_hidden_work(
            node.op_type, known, self._size(node.output[0])
        ):
            return "all its inputs are constant, and it is too much work to compute in advance"
        return None

    def _plan_resize(self, number: int) -> str | None:
        """Keeps the steps of a resize, or says why it has none. ONNX's evaluator can take hours for one."""
        try:
            call = self._translation.call(number)
            self._resizes[number] = resizing.steps_of(call)
            call.attributes.refuse_unread()
        except UnsupportedError as error:
            return str(error)
        return None

    def _terms(self, node: Any) -> int:
        """Gives a bound on the number of terms that a product sums, and 0 for any other node."""
        if node.op_type == "Einsum":
            return math.prod(map(self._size, node.input))
        if node.op_type not in ("MatMul", "Gemm", "Attention"):
            return 0
        # A product of m x k and k x n elements has m x n results, and so m x k x n terms.
        return math.isqrt(math.prod(map(self._size, (*node.input[:2], node.output[0]))))

    def _size(self, name: str) -> int:
        return span(self._shapes.shape(name) or ())

    def _check_work(self, steps: Sequence[int], stored: Sequence[str]) -> None:
        nodes = [self._nodes[number] for number in steps]
        total = sum(self._size(name) for node in nodes for name in node.output)
        total += sum(self._scores(node) for node in nodes if node.op_type == "Attention")
        limit = limits.COMPUTED_ELEMENTS + limits.COMPUTED_PER_STORED * sum(map(self._size, stored))
        if total > limit:
            raise InputError(
                f"{self._what} computes {total:,} constant elements; the limit for it is {limit:,}"
            )

    def _scores(self, attention: Any) -> int:
        """Gives a bound on the number of scores that lie between attention's two products."""
        keys = self._shapes.shape(attention.input[1]) if len(attention.input) > 1 else None
        return self._size(attention.output[0]) * math.prod((keys or ())[-2:-1])

    def _run(self, number: int, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Computes one node, and gives its outputs by their names."""
        node = self._nodes[number]
        if number in self._resizes:
            x = arrays[node.input[0]]
            resized = reduce(lambda array, step: step.applied(array), self._resizes[number], x)
            return {node.output[0]: resized.astype(x.dtype)}
        inputs, outputs = (list(filter(None, names)) for names in (node.input, node.output))
        about = f"the constant {shown(outputs[0])} ({operator_name(node)}) in {self._what}"
        tensors = list(map(self._shapes.tensor, inputs))
        try:
            results = evaluate(node, self._shapes.opset, tensors, [arrays[name] for name in inputs])
        except MemoryError:
            raise
        except Exception as error:  # the evaluator's operators raise all kinds
            raise InputError(f"{about} cannot be computed: {first_line(error)}") from None
        made = {}
        for name, result in zip(outputs, results, strict=True):
            tensor = self._shapes.tensor(name)
            if result.shape != tensor.shape:
                raise InputError(f"{about} has the shape {result.shape}, and not {tensor.shape}")
            made[name] = np.asarray(result, tensor.array_dtype)
        return made
