"""Finds where it matters that two tensors of a captured graph share their memory.

A kernel makes a new tensor, where PyTorch may make a view or write in place. That is the same only
as long as nobody can tell the difference.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.pytorch.aten.operators import OPERATORS, UNPROMOTED_OPERATORS
from tilewright.pytorch.capture import facts
from tilewright.pytorch.recording import is_aten, operator_name
from tilewright_runtime.sizes import capacities


def remove_private_updates(graph: Any) -> None:
    """Makes each update in place that nobody else can see into an ordinary operator.

    In `conv(x).relu_()`, `relu_` becomes `relu`, which can join the convolution's kernel.
    """
    sharers: dict[object, list[Any]] = defaultdict(list)  # the nodes so far, for each storage
    renamed: dict[object, object] = {}
    for node in graph.nodes:
        if node.op == "output":
            continue
        own = facts(node)
        recorded = own.storages
        own.storages = frozenset(renamed.get(storage, storage) for storage in recorded)
        aliases = [alias for storage in own.storages for alias in sharers[storage]]
        if (twin := _out_of_place(node)) and _is_private(node, aliases):
            node.target, own.reason, own.is_barrier = twin, None, False
            if not twin.is_view:
                fresh = object()  # the result no longer shares its operand's storage
                renamed |= dict.fromkeys(recorded, fresh)
                own.storages, own.is_rewritten = frozenset([fresh]), True
        for storage in own.storages:
            sharers[storage].append(node)


def _out_of_place(node: Any) -> Any:
    """Gives the operator that computes the value which an ATen update writes, if it has a program."""
    name, layout = operator_name(node), facts(node).layout
    if not (is_aten(node) and name.endswith("_") and name[:-1] in OPERATORS and layout):
        return None
    # An update narrows its result to the dtype of the tensor that it writes.
    operands = (facts(operand).layout for operand in node.all_input_nodes)
    dtypes = (layout.dtype, torch.bool)
    if name[:-1] in UNPROMOTED_OPERATORS or not all(
        each and each.dtype in dtypes for each in operands
    ):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1]), node.target._overloadname, None)


def _is_private(update: Any, aliases: Sequence[Any]) -> bool:
    """Says whether an update writes all of a temporary tensor, of which no earlier view is used later."""
    if not aliases or any(each in aliases for each in set(update.all_input_nodes[1:])):
        return False
    whole, written = facts(aliases[0]).layout, facts(update).layout
    if not (whole and written and math.prod(whole.shape) == math.prod(written.shape)):
        return False
    steps = zip(capacities(written.shape), written.strides, strict=True)
    if any(size > 1 and not stride for size, stride in steps):  # it is broadcast
        return False
    return all(
        alias.op == "call_function"
        and not facts(alias).is_barrier
        and all(user is update or (user < update and not _is_fence(user)) for user in alias.users)
        for alias in aliases
    )


def _is_fence(node: Any) -> bool:
    """Says whether a node ends a stretch: it is a barrier, or the graph's output."""
    return bool(node.op == "output" or facts(node).is_barrier)


def stretches(graph: Any) -> list[list[Any]]:
    """Cuts the graph's calls into stretches at each barrier. Only calls in one stretch may change places."""
    found: list[list[Any]] = [[]]
    for node in graph.nodes:
        if _is_fence(node):
            found.append([])
        elif node.op == "call_function":
            found[-1].append(node)
    return [stretch for stretch in found if stretch]


def shares_memory(node: Any) -> bool:
    """Says whether a node's result lies in the memory of one of its operands."""
    return any(facts(node).storages & facts(read).storages for read in node.all_input_nodes)


def storages_at_barriers(graph: Any) -> set[object]:
    """Gives the memory that a call of the graph may write to."""
    barriers = (node for node in graph.nodes if node.op != "output" and facts(node).is_barrier)
    return {
        storage
        for barrier in barriers
        for node in barrier.all_input_nodes
        for storage in facts(node).storages
    }
