"""A whole model, as a reader hands it to the compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from model_graph.builder import Network
from model_graph.nodes import Kind, Value
from tensor_ir.language.dims import Expected
from tilewright_runtime.sizes import Dim
from tilewright_runtime.sizing import Sizing

LOW_PRECISIONS = ("bfloat16", "int8", "int4")  # see `model_graph.precision`
PRECISIONS = ("float32", "tf32", *LOW_PRECISIONS)  # what a model may be compiled in


@dataclass(frozen=True)
class ModelGraph:
    """A network in which every node has a program, with its named inputs and outputs and its weights."""

    name: str
    network: Network  # its `outputs` are the values of `outputs`
    inputs: Mapping[str, Value]  # in the model's order, as are the outputs
    outputs: Mapping[str, Value]
    # Gives the elements of a constant that has no producer. They may be read from a file each time.
    elements: Callable[[Value], NDArray[Any]]
    sizing: Sizing = field(default_factory=Sizing)
    expected: Expected = field(default_factory=dict)  # as in a workload

    def main_dim(self) -> Dim:
        """Gives the range that changes the model's work the most."""
        return self.sizing.main_dim(sum(node.flops for node in self.network.nodes))


def stored_value(value: Value) -> Value:
    """Gives the value whose memory this one shares: what it is a reshape of, or else itself."""
    while (node := value.producer) and node.kind is Kind.RESHAPE:
        value = node.operands[0]
    return value
