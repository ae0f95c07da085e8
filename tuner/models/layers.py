"""One kernel of a compiled model, and the values that it reads and writes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from measure.building import AnyBinary
from model_graph.image_layout import ImageLayout
from model_graph.nodes import Value
from tuner.answer import Answer


class Layer(NamedTuple):
    """A compiled workload at its place in a model. Layers that compute the same share a `binary`."""

    answer: Answer  # its workload has this layer's name, and tensors in the order of these lists
    binary: AnyBinary
    inputs: list[Value]
    outputs: list[Value]
    layouts: Mapping[Value, ImageLayout]  # of its values that do not have their channels first
    dims: Sequence[str] = ()  # the model's names for those in its kernel's table
