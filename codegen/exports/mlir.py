"""Exports an MLIR module, with the computation in linalg on tensors and the schedule as a transform
script.
"""

import itertools
import re
from collections import Counter
from dataclasses import replace

from codegen.exports.definitions import (
    RECURRENCE,
    Definition,
    definitions,
    lost_everywhere,
    reducing_from,
    reshaped,
    shapes_of,
)
from codegen.exports.formulas import identifier
from codegen.exports.integers import cpu_rewrite_obstacle
from codegen.exports.linalg import Function, is_mapped
from codegen.exports.subject import Subject
from tensor_ir.plan.nest import BasePlan, Plan, PlannedLoop, Storage
from tensor_ir.plan.planner import plan_graph

_USAGE = """
  {results} = @{prefix}({inputs})

@__transform_main tiles and fuses that function, down to operations of the size of a register tile,
which a consumer's own pipeline then vectorizes.

  iree-opt --transform-interpreter {prefix}.mlir

"""
_FUSING = (
    "a ban on fusing multiplies into adds: nothing here allows it, but IREE does it regardless"
)
_ANY = "!transform.any_op"
_MERGE_SLICES = (  # so that a tile of a shifted operand is a slice of its producer
    "transform.apply_patterns to %function "
    f"{{ transform.apply_patterns.tensor.merge_consecutive_insert_extract_slice }} : {_ANY}"
)


class _Script:
    """Collects the `lines` of the transform script. A *handle* is its name for an operation or a loop."""

    def __init__(self) -> None:
        self.lines = [
            f'%function = transform.structured.match ops{{["func.func"]}} in %module : ({_ANY}) -> {_ANY}'
        ]
        self._numbers = itertools.count()
        # By nest, these have the handle of its own loop at each depth, and those of the loops around it.
        self._loops: dict[str, list[str]] = {}
        self._around: dict[str, list[str]] = {}

    def _emit(self, operation: str, results: int, operands: int = 1) -> list[str]:
        handles = [f"%{next(self._numbers)}" for _ in range(results)]
        kinds = f"({', '.join([_ANY] * operands)}) -> ({', '.join([_ANY] * results)})"
        self.lines.append(f"{', '.join(handles)} = transform.{operation} : {kinds}")
        return handles

    def match(self, name: str) -> str:
        """Gives a handle to the operation that computes a tensor."""
        return self._emit(
            f'structured.match attributes {{stage = "{identifier(name)}"}} in %module', 1
        )[0]

    def fuse(self, producer: str, around: list[str]) -> str:
        """Moves a producer into the loops `around` it, outermost first, and gives its new handle.

        It goes one loop at a time, since each takes only what a slice in that very loop reads.
        """
        for loop in dict.fromkeys(around):
            self.lines.append(_MERGE_SLICES)
            producer = self._emit(
                f"structured.fuse_into_containing_op {producer} into {loop}", 2, 2
            )[0]
        return producer

    def tile(
        self, operation: str, axes: list[str], loops: list[PlannedLoop], parallel: int
    ) -> tuple[str, list[str]]:
        """Tiles an operation by `loops`, of which the first `parallel` become one `forall`.

        It gives the innermost operation and a handle for each loop, which is "" where none was needed.
        """
        handles: list[str] = []
        for group in filter(None, [loops[:parallel], *([loop] for loop in loops[parallel:])]):
            steps = {loop.axis: loop.step for loop in group if loop.trips > 1}
            if steps:
                kind = "forall" if parallel and not handles else "for"
                sizes = [steps.get(axis, 0) for axis in axes]
                operation, handle = self._emit(
                    f"structured.tile_using_{kind} {operation} tile_sizes {sizes}", 2
                )
            handles += [handle if steps else ""] * len(group)
        return operation, handles

    def schedule(self, definition: Definition, order: list[str]) -> None:
        """Places and tiles one nest, after its consumer. `order` has the axes of the nest's own operation."""
        nest, space = definition.nest, definition.nest.space
        operation, walking = self.match(nest.write.tensor), list(space.walking)
        outer: list[str] = []
        if consumer := definition.consumer:
            around = self._around[consumer.name] + self._loops[consumer.name][: definition.depth]
            outer = list(filter(None, around))
        self._around[nest.name] = outer
        operation = self.fuse(operation, outer)
        depth = reducing_from(nest) if nest.epilogue else len(walking)
        axes = definition.axes if nest.epilogue else order
        operation, handles = self.tile(operation, axes, walking[:depth], len(space.parallel))
        if nest.epilogue:
            operation = self.fuse(self.match(nest.name), outer + list(filter(None, handles)))
            handles += self.tile(operation, order, walking[depth:], 0)[1]
        self._loops[nest.name] = handles


def obstacle(plan: BasePlan) -> str | None:
    """Gives the reason why this export cannot express a plan, or None if it can."""
    graph = plan.graph
    if any(stage.dependences for stage in graph.stages):
        return RECURRENCE
    if graph.fault:
        return "it takes a tensor as an index"
    if others := sorted(graph.used_dtypes - {graph.dtype}):
        return f"it has {others[0]} values, and this export has only those of one float32 or float64 dtype"
    return cpu_rewrite_obstacle(plan)


def as_module(subject: Subject[Plan]) -> str:
    """Writes the function and its transform script. A plan with packs is first planned without them."""
    plan = subject.plan
    lost = [*lost_everywhere(plan), "the choice of the vector axis", _FUSING]
    if any(stage.packs for stage in plan.schedule.stages):
        lost.append("packing")
        unpacked = tuple(replace(stage, packs=()) for stage in plan.schedule.stages)
        plan = plan_graph(plan.graph, replace(plan.schedule, stages=unpacked), plan.target)
    if plan.bind:
        lost.append("working constants out only once; each call does it")
    function, script = Function(plan.graph.dtype, shapes_of(plan)), _Script()
    defined = definitions(plan)
    for definition in defined:
        _define(function, plan, definition)
    unfused: set[str] = set()  # what a nest at the root reads, or a body fetches, must exist whole
    copies = Counter[str]()  # fusing makes one of a producer for each read of it
    for definition in reversed(defined):
        nest = definition.nest
        if (
            definition.consumer
            and copies[nest.write.tensor] > 1
            and (nest.epilogue or nest.children)
        ):
            lost.append("the fusion of a stage that is read several times and has others inside it")
            definition = definition._replace(consumer=None)
        for read in nest.reads:
            copies[read.tensor] += copies[nest.write.tensor] if definition.consumer else 1
        if definition.consumer and nest.write.tensor in unfused:
            lost.append("the fusion of a stage that is read through padding or division")
            definition = definition._replace(consumer=None)
        is_stray = (
            definition.consumer is None and plan.buffers[nest.write.tensor].storage is Storage.LOCAL
        )
        unfused.update(read.tensor for read in nest.reads if is_stray or not is_mapped(read))
        script.schedule(definition, list(definition.nest.extents))
    inputs, outputs = (
        [subject.parameters[name].name for name in subject.names(role)] for role in ("in", "out")
    )
    parameters = ", ".join(f"%{name}: {function.type(function.shapes[name])}" for name in inputs)
    results = ", ".join(function.type(function.shapes[name]) for name in outputs)
    lines = [
        "module attributes {transform.with_named_sequence} {",
        f"  func.func @{subject.prefix}({parameters}) -> ({results}) {{",
        *(f"    {line}" for line in function.lines),
        f"    return {', '.join(f'%{name}' for name in outputs)} : {results}",
        "  }",
        "",
        f"  transform.named_sequence @__transform_main(%module: {_ANY} {{transform.readonly}}) {{",
        *(f"    {line}" for line in script.lines),
        "    transform.yield",
        "  }",
        "}",
    ]
    # Values were printed under their canonical ids; the function's own take the parameters' names.
    text = re.sub(
        r"(?<=%)\w+", lambda found: subject.parameter_of.get(found[0], found[0]), "\n".join(lines)
    )
    usage = _USAGE.format(
        prefix=subject.prefix,
        inputs=", ".join(subject.names("in")),
        results=", ".join(subject.names("out")),
    )
    return f"{subject.heading('//', usage + reshaped(subject), lost)}\n{text}\n"


def _define(function: Function, plan: Plan, definition: Definition) -> None:
    """Appends a nest's operation to the function, and a second one for its epilogue."""
    nest = definition.nest
    if not nest.epilogue:
        function.generic(
            nest.write.tensor, nest.extents, definition.axes, nest.formula, nest.reducer
        )
        return
    own = [axis.name for axis in plan.graph.stage[nest.name].axes]
    function.generic(nest.name, nest.extents, own, nest.formula, nest.reducer)
    extents = {axis: nest.extents[axis] for axis in definition.axes}
    function.generic(nest.write.tensor, extents, definition.axes, nest.epilogue)
