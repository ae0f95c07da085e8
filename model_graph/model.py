"""A whole model, as a reader hands it to the compiler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from model_graph.builder import Network
from model_graph.nodes import Kind, Value

PRECISIONS = ("float32", "tf32")  # what a model may be compiled in


@dataclass(frozen=True)
class ModelGraph:
    """A network in which every node has a program, with its named inputs and outputs and its weights."""

    name: str
    network: Network  # its `outputs` are the values of `outputs`
    inputs: Mapping[str, Value]  # in the model's order, as are the outputs
    outputs: Mapping[str, Value]
    # Gives the elements of a constant that has no producer. They may be read from a file each time.
    elements: Callable[[Value], NDArray[Any]]


def stored_value(value: Value) -> Value:
    """Gives the value whose memory this one shares: what it is a reshape of, or else itself."""
    while (node := value.producer) and node.kind is Kind.RESHAPE:
        value = node.operands[0]
    return value
