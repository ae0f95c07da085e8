"""A workload: the user's description, checked, with its canonical program and keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from tensor_ir import limits
from tensor_ir.canonical import (
    Labels,
    canonicalize,
    describe,
    describe_family,
    describe_outline,
    digest,
)
from tensor_ir.errors import VariableSizeError, WorkloadError, shown
from tensor_ir.expression import NIBBLE, reads
from tensor_ir.fields import choice, flag, listed, record
from tensor_ir.gathers import gathers_in, require_inputs_as_tables
from tensor_ir.graph import build_graph
from tensor_ir.language.admission import admit_stages
from tensor_ir.language.dims import (
    Dims,
    Expected,
    is_identifier,
    parse_conditions,
    parse_dims,
    parse_expected,
    parse_size,
)
from tensor_ir.language.indices import Shapes
from tensor_ir.language.parser import Listing, parse_program
from tensor_ir.language.source import STORED, TYPED
from tensor_ir.ops import OPS, build_op
from tensor_ir.program import Numerics, Program, Stage
from tensor_ir.updates import check_updates, room_conditions
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import MOST_DIMS, Dim, Point, Size, dims_of, written_shape
from tilewright_runtime.sizing import Condition, Sizing
from tilewright_runtime.tensors import DTYPE_BYTES, Tensor

FORMS = ("op", "program", "loops")  # a description has one of these fields
# The fields that an op and a program may both have.
_SHARED_FIELDS = (
    "name",
    "dtype",
    "constants",
    "outputs",
    "numerics",
    "dims",
    "requires",
    "expected",
    "updates",
)


@dataclass(frozen=True, eq=False)
class Workload:
    """A workload is a computation whose sizes are numbers or ranges. Make one with `Workload.parse`.

    Two that differ only in names, spacing or the order of declarations have the same `key`.
    """

    name: str
    inputs: tuple[Tensor, ...]  # the caller's names, in the caller's order
    outputs: tuple[Tensor, ...]
    lines: tuple[str, ...]  # the program's text, with the caller's names
    program: Program = field(repr=False)  # canonical
    labels: Labels = field(repr=False)  # the caller's names for the canonical ones
    sizing: Sizing = field(
        default_factory=Sizing, repr=False
    )  # with the caller's names, as is the rest
    updates: Mapping[str, str] = field(default_factory=dict, repr=False)
    expected: Expected = field(
        default_factory=dict, repr=False
    )  # it steers tuning, and is in no key
    fixed_dims: Point = field(default_factory=dict, repr=False)  # the lines may use these too
    # Only for people: the op and its parameters, like "softmax m=64 n=1000", if an op built it.
    from_op: str = field(default="", repr=False)
    # Workloads that compute the same and were merged into this one, which keeps their names.
    twins: tuple[Workload, ...] = field(default=(), repr=False)

    @staticmethod
    def parse(description: object) -> Workload:
        """Checks a description in any of its forms: a named op, a program or plain loops."""
        if isinstance(description, Workload):
            return description
        fields = _in_one_form(description)
        if "loops" in fields:
            from tensor_ir.loops.workload import LoopWorkload  # only loops need isl

            return LoopWorkload.from_fields(fields)
        if "op" in fields:
            return Workload._from_op(fields)
        record("a workload", fields, ["program"], ["inputs", *_SHARED_FIELDS])
        return Workload._checked(fields, partial(parse_program, fields["program"], bounds=TYPED))

    @staticmethod
    def from_stages(stages: Sequence[Stage], fields: Mapping[str, Any]) -> Workload:
        """Makes a workload of stages that operators have built, under the same rules as `parse`.

        `fields` are those of a description in program form, without the `program` itself.
        """
        return Workload._checked(fields, partial(admit_stages, stages))

    @staticmethod
    def _from_op(fields: Mapping[str, Any]) -> Workload:
        """Builds a named op. A shared field that is given replaces the op's own."""
        shared = {key: value for key, value in fields.items() if key in _SHARED_FIELDS}
        parameters = {k: v for k, v in fields.items() if k != "op" and k not in shared}
        given = {key: value for key, value in shared.items() if value is not None}
        dims = _dims(given.pop("dims", {}))
        try:
            built = build_op(fields["op"], parameters, dims)
        except VariableSizeError as error:
            raise WorkloadError(f"{fields['op']} cannot take these ranges: {error}") from None
        for dim in (dim for stage in built.stages for dim in stage.dims()):
            if dims.setdefault(dim.name, dim.size) != dim.size:
                raise WorkloadError(f"{dim.name} is a range of its own, and also one of the dims")
        requires = [*built.requires, *listed("requires", given.pop("requires", []))]
        inputs = {
            x: {"shape": shape, "dtype": built.dtypes.get(x)} for x, shape in built.inputs.items()
        }
        defaults = {
            "name": fields["op"], "inputs": inputs, "constants": built.constants, "outputs": built.outputs,
        }  # fmt: skip
        described = defaults | given | {"dims": dims, "requires": requires}
        workload = Workload.from_stages(built.stages, described)
        return replace(workload, from_op=_op_line(fields["op"], parameters))

    @staticmethod
    def _checked(
        fields: Mapping[str, Any], listing_for: Callable[[Shapes, Dims], Listing]
    ) -> Workload:
        """Checks the fields, and the program that `listing_for` gives for the inputs' shapes."""
        try:
            return Workload._assembled(fields, listing_for)
        except VariableSizeError as error:
            raise WorkloadError(f"the program cannot take these ranges: {error}") from None

    @staticmethod
    def _assembled(
        fields: Mapping[str, Any], listing_for: Callable[[Shapes, Dims], Listing]
    ) -> Workload:
        dims = _dims(fields.get("dims") or {})
        dtype = checked_dtype(fields.get("dtype") or "float32")
        inputs = _inputs(fields.get("inputs", {}), dtype, fields.get("constants") or [], dims)
        lines, stages, conditions = listing_for(
            {tensor.name: tensor.shape for tensor in inputs}, dims
        )
        read = {
            element.tensor
            for stage in stages
            for element in reads(stage.body)
            if element.tensor != stage.name
        }
        if unread := [tensor.name for tensor in inputs if tensor.name not in read]:
            raise WorkloadError(f"input {unread[0]} is never read; use it or remove it")
        chosen = fields.get("outputs")
        if chosen is None:
            chosen = [stage.name for stage in stages if stage.name not in read]
            chosen += [name for name in _updates(fields) if name in read - set(chosen)]
        updated = {y: t.dtype for y, x in _updates(fields).items() for t in inputs if t.name == x}
        outputs = _outputs(chosen, stages, dtype, updated)
        program = Program(inputs, tuple(stages), outputs, _numerics(fields.get("numerics") or {}))
        for tensor in (*outputs, *(Tensor(s.name, s.shape, program.dtype) for s in stages)):
            _check_size(tensor)
        program = _with_updates(program, _updates(fields))
        conditions = [*conditions, *room_conditions(program)]
        sizing = _sizing(
            program, dims, conditions + parse_conditions(fields.get("requires") or [], dims)
        )
        program = replace(program, sizing=sizing)
        if program.updates:
            build_graph(program)  # this refuses a program that needs what it overwrites
        if any(gathers_in(program)):
            require_inputs_as_tables(program)
            build_graph(program)  # this finds the dtypes, and refuses an index that is no integer
        elif any(NIBBLE in line for line in lines):
            build_graph(program)  # this refuses a nibble of what is no integer
        name = checked_name(fields.get("name") or outputs[-1].name)
        expected = parse_expected(fields.get("expected") or {}, sizing.dims)
        fixed = {name: size for name, size in dims.items() if not isinstance(size, Size)}
        return Workload(
            name,
            inputs,
            outputs,
            lines,
            *canonicalize(program),
            sizing,
            dict(program.updates),
            expected,
            fixed,
        )

    @staticmethod
    def from_definition(name: str, definition: Mapping[str, Any]) -> Workload:
        """Reads back what `describe` wrote. The names are then the canonical ones."""
        if "loops" in definition:
            from tensor_ir.loops.workload import LoopWorkload

            return LoopWorkload.from_definition(name, definition)
        inputs, ranged = definition["inputs"], definition.get("shapes", {})
        fields = {
            "name": name,
            "inputs": {x: {"shape": ranged.get(x, shape), "dtype": kind} for x, shape, kind, _ in inputs},
            "constants": [key for key, *_, is_constant in inputs if is_constant],
            "outputs": dict(definition["outputs"]),
            **{key: definition.get(key) for key in ("numerics", "dims", "requires", "updates")},
        }  # fmt: skip
        return Workload._checked(
            fields, partial(parse_program, definition["program"], bounds=STORED)
        )

    @cached_property
    def key(self) -> str:
        """Gives the digest of the canonical program, under which results are stored."""
        return digest(describe(self.program))

    @cached_property
    def family_key(self) -> str:
        """Gives a key that is the same for this computation at every size."""
        return digest(describe_family(self.program))

    @cached_property
    def range_key(self) -> str:
        """Gives a key that a workload with ranges shares with all that have fixed sizes inside them."""
        return digest(describe_outline(self.program))

    @cached_property
    def dim_ids(self) -> dict[str, str]:
        """Gives the canonical id of each dim by the caller's name, in the canonical order."""
        return {self.labels.tensors[dim.name]: dim.name for dim in self.program.sizing.dims}

    def narrowed(self, dims: Iterable[Dim]) -> Workload:
        """Gives the workload with narrower ranges for these dims, which have their canonical ids."""
        canonical = list(dims)
        named = {(name := self.labels.tensors[d.name]): d._replace(name=name) for d in canonical}
        values = {name: dim.size for name, dim in named.items()}
        return replace(
            self,
            inputs=tuple(tensor.resized(values) for tensor in self.inputs),
            outputs=tuple(tensor.resized(values) for tensor in self.outputs),
            program=self.program.narrowed(canonical),
            sizing=self.sizing.narrowed(named.values()),
            expected={},
            from_op=self.from_op.partition(" ")[0],
            twins=(),
        )

    def to_json(self) -> dict[str, Any]:
        """Gives the workload in program form, with the caller's names. `parse` reads it back."""
        optional = {
            "dims": {**self.fixed_dims, **{name: [a, b] for name, a, b in self.sizing.dims}},
            "requires": list(map(str, self.sizing.conditions)),
            "expected": {name: list(values) for name, values in self.expected.items()},
            "updates": dict(self.updates),
        }
        return {
            "name": self.name,
            "program": list(self.lines),
            "inputs": {
                t.name: {"shape": written_shape(t.shape), "dtype": t.dtype} for t in self.inputs
            },
            "constants": [tensor.name for tensor in self.inputs if tensor.constant],
            "outputs": {tensor.name: tensor.dtype for tensor in self.outputs},
            "numerics": asdict(self.program.numerics),
        } | {key: value for key, value in optional.items() if value}


def _in_one_form(description: object) -> Mapping[str, Any]:
    """Gives the description back if it is an object with just one of an op, a program and loops."""
    if not isinstance(description, Mapping):
        raise WorkloadError(
            f"a workload is an object with an op or a program, not {shown(description)}"
        )
    if sum(form in description for form in FORMS) != 1:
        raise WorkloadError(
            f"a workload has either an op ({', '.join(OPS)}) or a program or loops with their inputs"
        )
    return description


def _op_line(op: str, parameters: Mapping[str, object]) -> str:
    """Writes an op with its parameters as the command line takes them."""
    words = [op, *(f"{name}={_typed(v)}" for name, v in parameters.items() if v is not None)]
    return "".join(filter(str.isprintable, " ".join(words)))[: limits.OP_LINE_CHARACTERS]


def _typed(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{_typed(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_typed, value))
    return str(value).lower() if isinstance(value, bool) else str(value).replace(" ", "")


def checked_name(name: object) -> str:
    if not isinstance(name, str) or len(name) > limits.NAME_CHARACTERS or not name.isprintable():
        raise WorkloadError(
            f"name must be one line of at most {limits.NAME_CHARACTERS} characters, with no control "
            f"or invisible ones, not {shown(name)}"
        )
    return name


def checked_dtype(value: object) -> str:
    """Gives a dtype's name, from the name itself or from a NumPy dtype or scalar type."""
    name = getattr(value, "__name__", None) or getattr(value, "name", value)
    return choice("dtype", name, DTYPE_BYTES)


def _inputs(declared: object, dtype: str, constants: object, dims: Dims) -> tuple[Tensor, ...]:
    """Checks the fields `inputs` and `constants`. `dtype` is for an input that states none."""
    if not isinstance(declared, Mapping):
        raise WorkloadError(f"inputs must map each name to a shape, not {shown(declared)}")
    if len(declared) > limits.INPUTS:
        raise WorkloadError(f"there are {len(declared)} inputs; the limit is {limits.INPUTS}")
    tensors = [
        checked_input(_input_name(name, dims), value, dtype, dims)
        for name, value in declared.items()
    ]
    names = [constants] if isinstance(constants, str) else listed("constants", constants)
    fixed = {choice("constant", name, declared) for name in names}
    if ranged := [t.name for t in tensors if t.name in fixed and dims_of(*t.shape)]:
        raise WorkloadError(f"{ranged[0]} is a constant, so none of its sizes can be a range")
    return tuple(replace(tensor, constant=tensor.name in fixed) for tensor in tensors)


def _input_name(name: object, dims: Dims) -> str:
    if not (isinstance(name, str) and is_identifier(name)):
        raise WorkloadError(f"input name {shown(name)} must be an identifier, like X or bias")
    if name == "out":
        raise WorkloadError("an input cannot be called out, which is a kernel's output argument")
    if name in dims:
        raise WorkloadError(f"{name} is both an input and one of the dims; rename one")
    return name


def checked_input(name: str, value: object, dtype: str, dims: Dims) -> Tensor:
    """Checks one input, whose `value` is a shape or an object with a shape and a dtype."""
    if isinstance(value, Mapping):
        fields = record(f"input {name}", value, ["shape"], ["dtype"])
        value, dtype = fields["shape"], checked_dtype(fields.get("dtype") or dtype)
    sizes = listed(f"the shape of {name}", value)
    if len(sizes) > limits.RANK:
        raise WorkloadError(f"{name} has rank {len(sizes)}; the limit is {limits.RANK}")
    tensor = Tensor(name, tuple(parse_size(f"each size of {name}", n, dims) for n in sizes), dtype)
    _check_size(tensor)
    return tensor


def _outputs(
    chosen: object, stages: list[Stage], dtype: str, updated: Mapping[str, str]
) -> tuple[Tensor, ...]:
    """Checks the field `outputs`, which lists stages or maps each to its dtype.

    One that is only listed has `dtype`, unless `updated` has that of the input which it updates.
    """
    shapes = {stage.name: stage.shape for stage in stages}
    if isinstance(chosen, Mapping):
        pairs = list(chosen.items())
    else:
        pairs = [(name, updated.get(str(name), dtype)) for name in listed("outputs", chosen)]
    names = [choice("output", name, shapes) for name, _ in pairs]
    if not names or len(set(names)) < len(names):
        raise WorkloadError("outputs must list at least one stage, and each only once")
    return tuple(Tensor(name, shapes[name], checked_dtype(kind)) for name, kind in pairs)


def _dims(declared: object) -> dict[str, int]:
    dims = parse_dims(declared)
    for name in dims:
        if not is_identifier(name) or name == "out":
            raise WorkloadError(
                f"the size {shown(name)} must be an identifier, like t, and not out"
            )
    return dims


def _updates(fields: Mapping[str, Any]) -> Mapping[str, str]:
    updates = fields.get("updates") or {}
    if not (isinstance(updates, Mapping) and all(isinstance(x, str) for x in updates.values())):
        raise WorkloadError(f"updates must map outputs to inputs, not {shown(updates)}")
    return updates


def _with_updates(program: Program, updates: Mapping[str, str]) -> Program:
    outputs, inputs = ([t.name for t in own] for own in (program.outputs, program.inputs))
    pairs = ((choice("output", y, outputs), choice("input", x, inputs)) for y, x in updates.items())
    program = replace(program, updates=tuple(pairs))
    check_updates(program)
    return program


def _sizing(program: Program, dims: Dims, conditions: Sequence[Condition]) -> Sizing:
    """Checks that each range is used, and that some call can meet all the conditions on them."""
    declared = dims_of(*dims.values())
    used = dims_of(*(size for tensor in program.inputs for size in tensor.shape))
    used += (dim for stage in program.stages for dim in stage.dims()) if declared else ()
    if unused := [dim.name for dim in declared if dim not in used]:
        raise WorkloadError(f"the size {unused[0]} is never used; use it or remove it from dims")
    if len(declared) > MOST_DIMS:
        raise WorkloadError(f"{len(declared)} sizes are ranges; the limit is {MOST_DIMS}")
    # A position that is an input is checked by each call, and is no part of the sizing.
    own = [c for c in conditions if set(dims_of(c.lesser, c.greater)) <= set(declared)]
    sizing = Sizing.of(declared, own)
    if len(sizing.conditions) > limits.CONDITIONS:
        raise WorkloadError(f"its reads put more than {limits.CONDITIONS} conditions on the sizes")
    if sizing.nearest({}) is None:
        raise WorkloadError(
            f"no sizes were found that meet {' and '.join(map(str, sizing.conditions))}"
        )
    return sizing


def _numerics(value: object) -> Numerics:
    fields = record("numerics", value, [], ["tf32", "rewrites"])
    return Numerics(**{key: flag(f"numerics.{key}", item) for key, item in fields.items()})


def _check_size(tensor: Tensor) -> None:
    if tensor.size_bytes > limits.TENSOR_BYTES:
        raise WorkloadError(
            f"{tensor.name} with shape {list(tensor.shape)} takes about "
            f"2**{math.log2(tensor.size_bytes):.1f} bytes; the limit is 2**40 (1 TiB)"
        )
