"""Restates a plan for the scheduling languages: TVM, Halide and MLIR.

Those first define every tensor and then say where it is computed, so the tree of nests becomes a flat
list of definitions.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from codegen.exports.subject import Subject
from tensor_ir.plan.nest import BasePlan, Nest, Plan, Storage
from tilewright_runtime.tensors import INTEGERS, Tensor

# None of these languages can express a recurrence.
RECURRENCE = "a stage reads its own earlier elements"
# What a heading calls each field of `MemoryChoices`, in order.
_MEMORY_CHOICES = (
    "rolling buffers",
    "padded rows",
    "prefetching",
    "streaming stores",
    "narrow panels",
)


class Definition(NamedTuple):
    """A definition is one nest, as the tensor that it writes and the place where it runs."""

    nest: Nest
    shape: tuple[int, ...]  # of all that it writes
    consumer: Nest | None  # it runs inside the first `depth` loops of this, or at the root
    depth: int
    is_constant: bool  # whether it runs in bind

    @property
    def axes(self) -> list[str]:
        """The axes that are not reduced, in the order of the dimensions that it writes."""
        return self.nest.write.variables()

    @property
    def reduced(self) -> list[str]:
        return [axis for axis in self.nest.space.ranges if axis not in self.axes]


def reducing_from(nest: Nest) -> int:
    """Gives how many of a reduction's loops lie outside all of its reducing ones."""
    return next(
        n for n, loop in enumerate(nest.space.loops) if n == nest.space.tile_depth or loop.reduces
    )


def register_tile(nest: Nest, axis: str) -> int:
    """Gives the elements of a whole register tile along an axis, with every lane of its vectors."""
    space = nest.space
    copies = math.prod(loop.trips for loop in space.unrolled if loop.axis == axis)
    return copies * space.lanes if space.vector and space.vector.axis == axis else copies


def definitions(plan: Plan) -> list[Definition]:
    """Lists the plan's nests, with producers first.

    A sibling writes a whole tensor, so it counts as a nest at the root.
    """

    def below(
        nest: Nest, consumer: Nest | None, depth: int, is_constant: bool
    ) -> Iterator[Definition]:
        """Yields the definitions of the nests placed in this one, and then its own."""
        late = {read.tensor for read in nest.epilogue.reads} if nest.epilogue else set()
        # These languages run an epilogue after the reduction's loops, so what it reads cannot be inside them.
        is_needed_late = any(child.write.tensor in late for _, child in nest.children)
        rooted: list[Nest] = []  # siblings, and what they read
        for _, child in reversed(nest.children):
            reads = (read for other in rooted for inner in other.walk() for read in inner.reads)
            is_local = plan.buffers[child.write.tensor].storage is Storage.LOCAL
            if not is_local or any(read.tensor == child.write.tensor for read in reads):
                rooted.append(child)
        for child_depth, child in nest.children:
            if is_needed_late and not child.is_pack:
                child_depth = min(child_depth, reducing_from(nest))
            yield from below(child, None if child in rooted else nest, child_depth, is_constant)
        shape = tuple(nest.extents[axis] for axis in nest.write.variables())
        yield Definition(nest, shape, consumer, depth, is_constant)

    found = [d for nest in plan.bind + plan.run for d in below(nest, None, 0, nest in plan.bind)]
    by_tensor, ordered = {d.nest.write.tensor: d for d in found}, dict[str, Definition]()

    def add(definition: Definition) -> None:
        for read in definition.nest.reads:
            if read.tensor in by_tensor and read.tensor not in ordered:
                add(by_tensor[read.tensor])
        ordered.setdefault(definition.nest.write.tensor, definition)

    for definition in found:
        add(definition)
    return list(ordered.values())


def shapes_of(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Gives the shape of every tensor and panel, by name."""
    return plan.graph.shapes | {d.nest.write.tensor: d.shape for d in definitions(plan)}


def lost_everywhere(plan: Plan) -> Iterator[str]:
    """Yields the parts of this schedule that none of the scheduling languages is told."""
    for launch in plan.bind + plan.run:
        for nest in launch.walk():
            choices = zip(nest.memory, _MEMORY_CHOICES, strict=True)
            yield from (what for is_chosen, what in choices if is_chosen)
            if nest is not launch and plan.buffers[nest.write.tensor].storage is not Storage.LOCAL:
                yield "one pass for sibling stages"
    yield "the number of threads, and our math functions and their handling of NaN"
    if not plan.graph.used_dtypes.isdisjoint(INTEGERS):
        yield "the wrapping of integers that overflow"


def results(subject: Subject[Plan]) -> list[Tensor]:
    """Gives the outputs in the caller's order, and then the flag of an index out of range, if any."""
    outputs, fault = [subject.parameters[n] for n in subject.names("out")], subject.plan.graph.fault
    return [*outputs, Tensor(fault, (), "int32")] if fault else outputs


def flag_note(plan: Plan) -> str:
    """Gives a note for the heading if the last of the `results` is the flag."""
    if not plan.graph.fault:
        return ""
    return "A last int32 output is 1 if an index from data is out of range. run then raises ValueError.\n"


def reshaped(subject: Subject[BasePlan]) -> str:
    """Gives a note for the heading if the plan sees a tensor in another shape than the caller does."""
    shapes = subject.plan.graph.shapes
    changed = [
        f"{n} as {list(shapes[t.name])}"
        for n, t in subject.parameters.items()
        if shapes[t.name] != t.shape
    ]
    if not changed:
        return ""
    return f"The definition sees {', '.join(changed)}: the same elements in the same order.\n"
