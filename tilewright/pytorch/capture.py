"""From Dynamo's graph to ATen operators at fixed shapes, with no update in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from search_space.network.nodes import UnsupportedError

aten = torch.ops.aten


def operator_name(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", node.target).__name__)


def capture(module: Any, arguments: Sequence[Any]) -> Any:
    """Its placeholders are the tensors among the arguments. Raises UnsupportedError."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]

    def call(*given: Any) -> Any:
        rest = iter(given)
        return module(*(next(rest) if isinstance(a, torch.Tensor) else a for a in arguments))

    try:
        with torch.no_grad():
            traced = make_fx(torch.func.functionalize(call), tracing_mode="fake")(
                *map(torch.Tensor.detach, tensors)
            )
    except (
        Exception
    ) as error:  # tracing raises all kinds, and eager will say so if it is the model's fault
        raise UnsupportedError(
            f"it cannot be traced: {str(error).strip().splitlines()[0][:200]}"
        ) from None
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if node.op == "call_function":
            _check(node)
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = (
                    aten.reshape.default
                )  # our results may have other strides than PyTorch's
    return traced


def is_update(node: Any) -> bool:
    """Of an argument. These come last, and are all that is left of updates in place."""
    return bool(node.target is aten.copy_.default and node.args[0].op == "placeholder")


def _check(node: Any) -> None:
    name = operator_name(node)
    if not isinstance(node.target, torch._ops.OpOverload):
        if name != "getitem":
            raise UnsupportedError(f"it has {name}, which is no plain operator")
        return
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    if is_random and ("attention" not in name or arguments_of(node).get("dropout_p")):
        raise UnsupportedError(f"{name} draws random numbers; is the model in eval mode?")
    if "as_strided" in name or (node.target._schema.is_mutable and not is_update(node)):
        raise UnsupportedError(f"{name} depends on how a tensor lies in memory")
    if arguments_of(node).get("training") or name == "_native_batch_norm_legit_functional":
        raise UnsupportedError(f"{name} is in training mode")


def arguments_of(node: Any) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    declared = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
