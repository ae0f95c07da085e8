"""Fixes the floats that Dynamo has made into inputs, as long as they have not been seen to change.

With `dynamic=True` that is every float of a module, such as a norm's epsilon. No region could span
an operator that takes one.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

# For each frame that Dynamo compiles: each float's value by its name, or None once it has changed.
_seen: dict[int, dict[str, float | None]] = {}


def is_float_input(node: Any) -> bool:
    """Says whether a node of Dynamo's graph takes a float out of the tensor that it was passed in."""
    example = node.meta.get("example_value")
    is_item = node.target == "item" and node.args[0].op == "placeholder"
    return is_item and isinstance(example, torch.SymFloat) and not free_unbacked_symbols(example)


def fix_steady_floats(module: Any, attempt: Any) -> None:
    """Has Dynamo guard the floats' values. `attempt` is its id for the compile that is under way."""
    if not attempt.frame_compile_id:
        _seen.pop(attempt.frame_id, None)
    for node in filter(is_float_input, module.graph.nodes):
        seen, name = _seen.setdefault(attempt.frame_id, {}), node.args[0].name
        number = node.meta["example_value"].node
        if seen.setdefault(name, number.hint) == number.hint:
            number.guard_float("", 0)
        else:
            seen[name] = None
