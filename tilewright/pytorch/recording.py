"""Records the ATen operators that one call of a PyTorch function runs, and says what they do."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.pytorch.tensors import Layout, is_plain, storages_of, tensors_in

_OWN_KERNELS = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
_QUESTIONS = {torch.ops.prim.device.default, torch.ops.prim.layout.default}  # to a fake tensor


class Operation(NamedTuple):
    """An operation is one run of an ATen operator."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    layouts: list[Layout | None]  # of each result when it was made; `squeeze_` may change it later


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """A Recorder adds this thread's operators to `operations` while it is entered. They run as usual.

    PyTorch's own tracers patch `nn.Module` and set flags for the whole process, which breaks the
    compiled functions that other threads are calling.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __enter__(self) -> "Recorder":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, target: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if target in _QUESTIONS:
            return target(*args, **kwargs)
        if _is_composite(target):  # these arrive whole in inference mode, and in parts otherwise
            with self:
                return target._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = target(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        layouts = [Layout.of(each) if is_plain(each) else None for each in results]
        self.operations.append(Operation(target, args, kwargs, result, layouts))
        return result


@functools.cache
def _is_composite(target: Any) -> bool:
    """Says whether an ATen operator has no kernel of its own, and only calls other operators."""

    def has(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key))

    return (
        target.namespace == "aten"
        and has(DispatchKey.CompositeImplicitAutograd)
        and not any(map(has, _OWN_KERNELS))
    )


def operator_name(call: Any) -> str:
    """Gives the name of a node's or an operation's operator, without its overload."""
    target = getattr(call.target, "overloadpacket", call.target)
    return str(getattr(target, "__name__", type(target).__name__))


def is_aten(node: Any) -> bool:
    """Says whether a node calls one of ATen's operators."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"


def arguments_of(call: Any) -> dict[str, Any]:
    """Gives the arguments of an ATen node or operation by name, with the defaults filled in."""
    declared = call.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, call.args, strict=False)) | dict(call.kwargs)


def written_by(operation: Operation) -> list[Any]:
    """Gives the tensors that an operation updates in place."""
    given = arguments_of(operation)
    return [
        tensor
        for argument in operation.target._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
        for tensor in tensors_in(given[argument.name])
    ]


def hidden_effect(operations: Sequence[Operation], given: frozenset[object]) -> str | None:
    """Says why the operations depend on more, or do more, than their schemas show.

    `given` has the storages that existed before them.
    """
    for operation in operations:
        name = operator_name(operation)
        if operation.target.namespace != "aten":
            return "it is a custom operator"
        arguments = arguments_of(operation)
        may_draw = torch.Tag.nondeterministic_seeded in operation.target.tags
        if may_draw and arguments.get("dropout_p") != 0:
            return "it draws random numbers; is the model in eval mode?"
        if "batch_norm" in name and arguments.get("training"):
            if arguments.get("running_mean") is not None:
                return "it is in training mode"
        elif name == "set_" or ("as_strided" in name and storages_of(operation.args) & given):
            return "it depends on how a tensor lies in memory"
    return None


def is_repeatable(operation: Operation) -> bool:
    """Says whether the operations after this one are the same whatever values its tensors hold."""
    tags, name = operation.target.tags, operator_name(operation)
    reads_values = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    if name == "index":  # its shape depends on values only if it is given a mask
        reads_values = any(index.itemsize == 1 for index in tensors_in(operation.args[1]))
    # The arguments of `as_strided` may hold a tensor's offset, which is not the same in each call.
    return not reads_values and "as_strided" not in name
