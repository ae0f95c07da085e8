"""Says which operator of a model a node comes from, and names a kernel after those operators."""

from collections import Counter
from typing import NamedTuple

from model_graph.grouping import Group
from tensor_ir.limits import NAME_CHARACTERS

_NODE_NAME_CHARACTERS = 80  # a layer's name keeps this many from the end of its first operator's


class Origin(NamedTuple):
    """An origin is one operator of a model file. A reader gives it to each node that it becomes."""

    position: int  # among the model's operators
    name: str
    operator: str  # such as "MatMul"


def origins_of(group: Group) -> list[Origin]:
    """Gives the operators that a group does the work of, each once."""
    origins = (node.origin for node in group.nodes)
    return list(dict.fromkeys(origin for origin in origins if isinstance(origin, Origin)))


def layer_name(group: Group) -> str:
    """Names a group after its first operator and the kinds of all, like "fc (MatMul+Add*2)"."""
    if not (origins := origins_of(group)):
        return "copy"  # it holds only nodes that a pass has added
    counts = Counter(origin.operator for origin in origins)
    operators = "+".join(op if count == 1 else f"{op}*{count}" for op, count in counts.items())
    return label(f"{origins[0].name[-_NODE_NAME_CHARACTERS:]} ({operators})")


def label(text: str) -> str:
    """Makes text from a model short and printable enough for a name or a message."""
    return "".join(c if c.isprintable() else "?" for c in text[:NAME_CHARACTERS])
