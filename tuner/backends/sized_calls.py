"""The rules for calling a kernel that has ranges or updates, which are the same on all hardware."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensor_ir.errors import ArgumentError
from tensor_ir.updates import room_conditions
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Point, dims_of
from tilewright_runtime.sizing import Condition
from tilewright_runtime.tensors import Tensor

MOST_KNOWN_CALLS = 1024  # a few KiB each; working one out again takes some tens of microseconds

_Shape = tuple[int, ...]


class SizedCalls:
    """Checks the calls of one kernel. `names` are the inputs that a call gives, and `fixed` the others."""

    def __init__(self, workload: Workload, names: Sequence[str], fixed: Mapping[str, Any]) -> None:
        self._workload, self._names, self._fixed = workload, names, fixed
        updates = workload.updates
        self.dim_ids = workload.dim_ids
        # For each output, the place among the inputs of the one that it updates.
        self.sources = [
            names.index(updates[y.name]) if y.name in updates else None for y in workload.outputs
        ]
        self.only_read = [place for place in range(len(names)) if place not in self.sources]

    def sizes_of(self, shapes: Sequence[_Shape], keywords: Mapping[str, Any]) -> dict[str, int]:
        """Gives each dim by its name, or raises ArgumentError if these shapes and keywords do not fit."""
        given = dict(zip(self._names, shapes, strict=True))
        given |= {name: tuple(array.shape) for name, array in self._fixed.items()}
        tensors = self._workload.inputs
        return self._workload.sizing.point_of(tensors, [given[t.name] for t in tensors], keywords)

    def point_of(self, named: Point) -> dict[str, int]:
        """Restates `sizes_of` in the canonical ids, in the order of a kernel's table."""
        return {canonical: named[name] for name, canonical in self.dim_ids.items()}

    def in_place(self, inputs: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
        """Gives the array of each output: the input itself for an update, and else the wanted one."""
        outputs = []
        for tensor, source, own in zip(self._workload.outputs, self.sources, wanted, strict=True):
            if source is not None and own is not None and own is not inputs[source]:
                raise ArgumentError(
                    f"{tensor.name} is written into {self._names[source]}, so out cannot give "
                    f"another array for it"
                )
            outputs.append(own if source is None else inputs[source])
        return outputs

    @cached_property
    def position_conditions(self) -> list[Condition]:
        """The conditions on the inputs that say where an update lies, in the canonical ids."""
        ids = set(self.dim_ids.values())
        conditions = room_conditions(self._workload.program)
        return [c for c in conditions if not ids.issuperset(d.name for d in dims_of(*c[:2]))]

    def require_room(self, point: Point, position: Callable[[str], int]) -> None:
        """Raises ArgumentError if an input puts the region of an update outside its tensor.

        `point` is in the canonical ids, and `position` reads the input of some name.
        """
        label, known = self._workload.labels.tensor, dict(point)
        for condition in self.position_conditions:
            wanted = (dim.name for dim in dims_of(*condition[:2]) if dim.name not in known)
            known |= {name: position(label(name)) for name in wanted}
            if not condition.holds_at(known):
                raise ArgumentError(condition.failure(known, label))

    def to_bind(self, tensor: Tensor, shape: _Shape) -> Tensor:
        """Gives what an array of this shape must match to be bound. Each call checks its run-time sizes."""
        if tensor.name in self._workload.updates.values():
            raise ArgumentError(f"{tensor.name} is updated in place, so it comes with each call")
        if len(shape) != len(tensor.shape):
            return tensor
        sizes = (n if dims_of(size) else size for size, n in zip(tensor.shape, shape, strict=True))
        return Tensor(tensor.name, tuple(sizes), tensor.dtype)
