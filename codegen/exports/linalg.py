"""Writes a formula over some axes as one `linalg.generic` on tensors, for the MLIR export.

A read whose indices are simple enough becomes an operand with an indexing map. The body fetches any
other with `tensor.extract`.
"""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from codegen.exports.formulas import identifier
from tensor_ir.expression import Const, IndexTest, IndexValue, Read
from tensor_ir.index import Atom, Index, Wrapped
from tensor_ir.plan.formula import Apply, Formula

_UNARY = {
    name: f"math.{name}"
    for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "floor", "sin", "cos")
}
_FLOAT = _UNARY | {
    "abs": "math.absf", "neg": "arith.negf", "add": "arith.addf", "sub": "arith.subf", "mul": "arith.mulf",
    "div": "arith.divf", "maximum": "arith.maximumf", "minimum": "arith.minimumf", "pow": "math.powf",
}  # fmt: skip
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INDEX_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}


class _Operand(NamedTuple):
    """An operand of a `linalg.generic` is a tensor value, its type, and the results of its map."""

    name: str
    type: str
    indices: list[Index]


class _Reducer(NamedTuple):
    """A reducer is the value that a total starts as, and the function that takes a term into it."""

    identity: float
    function: str


_REDUCERS = {
    "sum": _Reducer(0.0, "add"),
    "max": _Reducer(-float("inf"), "maximum"),
    "min": _Reducer(float("inf"), "minimum"),
}
_FLOAT32_MAX = 3.4028235e38


class Function:
    """Collects the `lines` of an MLIR function's body, and the `shapes` of the tensors that it has."""

    def __init__(self, dtype: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._element, self.shapes = f"f{dtype.removeprefix('float')}", dict(shapes)
        self._numbers, self.lines = itertools.count(), list[str]()
        self._axes: list[str] = []

    def type(self, shape: Sequence[int]) -> str:
        return f"tensor<{''.join(f'{size}x' for size in shape)}{self._element}>"

    def generic(
        self,
        result: str,
        extents: Mapping[str, int],
        written: Sequence[str],
        formula: Formula,
        reducer: str | None = None,
    ) -> None:
        """Appends the operation that computes the tensor `result`, whose dimensions are the axes
        `written`.

        Its loops are in the order of `extents`. Its attribute `stage` is the result's name, by which
        the transform script finds it.
        """
        self._axes, self.shapes[result] = list(extents), tuple(extents[axis] for axis in written)
        own = self.type(self.shapes[result])
        start = self._emit(f"tensor.empty() : {own}")
        if reducer:
            identity = self._number(_REDUCERS[reducer].identity)
            start = self._emit(
                f"linalg.fill ins({identity} : {self._element}) outs({start} : {own}) -> {own}"
            )
        operands = {read: self._operand(read, extents) for read in formula.reads if is_mapped(read)}
        ins = list(operands.values())
        walked = {*written, *(index.variable for operand in ins for index in operand.indices)}
        window = [axis for axis in extents if axis not in walked]
        if window:  # only an operand can give an axis its extent, so these get an empty one
            kind = self.type([extents[axis] for axis in window])
            empty = self._emit(f"tensor.empty() : {kind}")
            ins.append(_Operand(empty, kind, list(map(Index.of, window))))
        outer, self.lines = self.lines, []
        value = self._formula(formula, {read: f"%element{n}" for n, read in enumerate(operands)})
        if reducer:
            value = self._apply(_REDUCERS[reducer].function, ["%total", value])
        body, self.lines = [*self.lines, f"linalg.yield {value} : {self._element}"], outer
        maps = [self._map(operand.indices) for operand in ins]
        maps.append(self._map(list(map(Index.of, written))))
        kinds = ", ".join('"parallel"' if axis in written else '"reduction"' for axis in extents)
        given = (
            f"ins({', '.join(i.name for i in ins)} : {', '.join(i.type for i in ins)}) "
            if ins
            else ""
        )
        arguments = ", ".join(
            f"{name}: {self._element}"
            for name in (*(f"%element{n}" for n in range(len(ins))), "%total")
        )
        self.lines += [
            (
                f"%{identifier(result)} = linalg.generic {{indexing_maps = "
                f"[{', '.join(maps)}], iterator_types = [{kinds}]}}"
            ),
            f'    {given}outs({start} : {own}) attrs = {{stage = "{identifier(result)}"}} {{',
            f"^bb0({arguments}):",
            *(f"  {line}" for line in body),
            f"}} -> {own}",
        ]

    def _emit(self, operation: str) -> str:
        """Appends an operation, and gives the name of its result."""
        name = f"%{next(self._numbers)}"
        self.lines.append(f"{name} = {operation}")
        return name

    def _number(self, value: float) -> str:
        """Emits a constant as its bits, which can also spell an infinity or NaN."""
        packed = struct.pack(">d", value)
        if self._element == "f32":
            packed = struct.pack(">f", value if abs(value) < _FLOAT32_MAX else value * float("inf"))
        return self._emit(
            f"arith.constant 0x{packed.hex().upper()} : {self._element}  // {value!r}"
        )

    def _map(self, indices: Sequence[Index]) -> str:
        def term(atom: Atom, factor: int) -> str:
            axis = identifier(str(atom))
            return axis if factor == 1 else f"{axis} * {factor}"

        results = (" + ".join(term(*pair) for pair in index.terms) for index in indices)
        return f"affine_map<({', '.join(map(identifier, self._axes))}) -> ({', '.join(results)})>"

    def _operand(self, read: Read, extents: Mapping[str, int]) -> _Operand:
        """Makes a read into an operand. Tiling mishandles a constant in a map, so a slice takes it out."""
        name, whole = f"%{identifier(read.tensor)}", self.shapes[read.tensor]
        sizes = [index.bounds(extents)[1] - index.offset + 1 for index in read.indices]
        kept = [size for size, index in zip(sizes, read.indices, strict=True) if index.terms]
        if tuple(kept) != whole:
            offsets, ones = [index.offset for index in read.indices], [1] * len(whole)
            name = self._emit(
                f"tensor.extract_slice {name}{offsets} {sizes} {ones} "
                f": {self.type(whole)} to {self.type(kept)}"
            )
        indices = [index - index.offset for index in read.indices if index.terms]
        return _Operand(name, self.type(kept), indices)

    def _index(self, index: Index) -> str:
        """Emits the arithmetic of an index inside the body."""
        total = self._emit(f"arith.constant {index.offset} : index")
        for atom, factor in index.terms:
            if isinstance(atom, str):
                value = self._emit(f"linalg.index {self._axes.index(atom)} : index")
            elif not isinstance(atom, Wrapped):
                raise ValueError("this format takes no run-time sizes")
            elif atom.op == "clamp":
                value = self._on_indices(
                    "maxsi", self._on_indices("minsi", self._index(atom.inner), atom.by - 1), 0
                )
            else:
                form = (
                    f"affine_map<(x) -> (x {'floordiv' if atom.op == 'div' else 'mod'} {atom.by})>"
                )
                value = self._emit(f"affine.apply {form}({self._index(atom.inner)})")
            total = self._on_indices(
                "addi", total, self._on_indices("muli", value, factor) if factor != 1 else value
            )
        return total

    def _on_indices(self, operation: str, left: str, right: str | int) -> str:
        right = right if isinstance(right, str) else self._index(Index((), right))
        return self._emit(f"arith.{operation} {left}, {right} : index")

    def _gathered(self, read: Read) -> str:
        """Emits a read that the body fetches itself, with its fill where it lies in the padding."""
        pairs = list(zip(read.indices, self.shapes[read.tensor], strict=True))
        places = [
            self._index(index.clamped(size) if read.border else index) for index, size in pairs
        ]
        kind = self.type(self.shapes[read.tensor])
        value = self._emit(
            f"tensor.extract %{identifier(read.tensor)}[{', '.join(places)}] : {kind}"
        )
        if not read.border:
            return value
        for index, size in pairs:
            is_inside = self._on_indices("cmpi ult,", self._index(index), size)
            value = self._apply("where", [is_inside, value, self._number(read.fill)])
        return value

    def _formula(self, formula: Formula, mapped: Mapping[Read, str]) -> str:
        """Emits a formula's steps and gives its result. `mapped` names the reads that are operands."""
        values: list[str] = []
        for step in formula.steps:
            match step:
                case Const(number):
                    value = self._number(number)
                case IndexValue(index):
                    whole = self._emit(f"arith.index_cast {self._index(index)} : index to i64")
                    value = self._emit(f"arith.sitofp {whole} : i64 to {self._element}")
                case IndexTest(comparison, index):
                    value = self._on_indices(
                        f"cmpi {_INDEX_TESTS[comparison]},", self._index(index), 0
                    )
                case Read():
                    value = mapped.get(step) or self._gathered(step)
                case Apply("pow", (base, exponent)) if formula.steps[exponent] == Const(2.0):
                    value = self._apply("mul", [values[base], values[base]])
                case Apply("pow", (base, exponent)) if formula.steps[exponent] == Const(3.0):
                    square = self._apply("mul", [values[base], values[base]])
                    value = self._apply("mul", [square, values[base]])
                case Apply(function, arguments):
                    value = self._apply(function, [values[argument] for argument in arguments])
            values.append(value)
        return values[-1]

    def _apply(self, function: str, values: list[str]) -> str:
        """Emits a function of the language."""
        listed = ", ".join(values)
        if function in _FLOAT:
            return self._emit(f"{_FLOAT[function]} {listed} : {self._element}")
        if function in _FLOAT_TESTS:
            return self._emit(f"arith.cmpf {_FLOAT_TESTS[function]}, {listed} : {self._element}")
        match function:
            case "where":
                return self._emit(f"arith.select {listed} : {self._element}")
            case "and" | "or":
                return self._emit(f"arith.{function}i {listed} : i1")
            case "not":
                return self._emit(f"arith.xori {listed}, {self._emit('arith.constant true')} : i1")
            case "relu":
                return self._apply("maximum", [values[0], self._number(0)])
            case "sigmoid":
                one, decay = self._number(1), self._apply("exp", [self._apply("neg", values)])
                return self._apply("div", [one, self._apply("add", [one, decay])])
        return values[0]  # a cast to the dtype that it has


def is_mapped(read: Read) -> bool:
    """Tells whether a read can be an operand with an indexing map. Otherwise the body fetches it."""
    terms = [term for index in read.indices for term in index.terms]
    is_simple = all(isinstance(atom, str) and factor > 0 for atom, factor in terms)
    return is_simple and not read.border and len({atom for atom, _ in terms}) == len(terms)
