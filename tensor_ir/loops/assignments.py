"""Reads assignments: to scalars, to elements, to whole arrays, and of new arrays to names."""

import ast

from tensor_ir import limits
from tensor_ir.loops import functions
from tensor_ir.loops.affine import Affine, constant
from tensor_ir.loops.expressions import Expressions, Meaning, element_or_view
from tensor_ir.loops.scope import Scalar, Scope, View
from tensor_ir.loops.source import ALLOCATIONS, excerpt
from tensor_ir.loops.statements import Array, SourceLoop
from tensor_ir.loops.values import Element, Value, converted, elements, where, whole


class Assignments:
    """Adds the statements of assignments to a scope."""

    def __init__(self, scope: Scope, expressions: Expressions) -> None:
        self._scope, self._expressions = scope, expressions

    def assign(self, targets: list[ast.expr], node: ast.expr) -> None:
        meaning = self.evaluated(node, excerpt(targets[0]))
        if len(targets) > 1 or isinstance(meaning, list):
            meaning = self._held(meaning)
        for target in targets:
            self._bind(target, meaning, node)

    def update(self, target: ast.expr, operator: ast.operator, node: ast.expr) -> None:
        """Reads an assignment such as `x += 1`."""
        values = self._expressions.value(target), self._expressions.value(node)
        self._bind(target, functions.binary(operator, *values), node)

    def evaluated(self, node: ast.expr, label: str) -> Meaning:
        """Gives an expression's meaning. Unlike a part of one, it may make a new array."""
        match node:
            case ast.Tuple(items):
                return [self.evaluated(item, label) for item in items]
            case ast.Call(ast.Attribute(owner, "copy"), [], []):
                source = self._expressions.view(owner)
                return self._new_array(label, source.shape, source.array.dtype, source)
            case ast.Call(function) if ast.unparse(function) in ALLOCATIONS:
                return self._allocated(node, label)
        return self._expressions.meaning(node)

    def set_scalar(self, name: str, value: Value, home: str | None = None) -> None:
        """Assigns a variable, which takes the value's dtype. It keeps its home, unless one is given."""
        old = self._scope.bindings.get(name)
        usual = old.home if isinstance(old, Scalar) else self._scope.homes.get(name, name)
        scalar = Scalar(home or usual, value.dtype)
        self._scope.assign(scalar, value)
        self._scope.bindings[name] = scalar

    def hold(self, value: Value, label: str = "held") -> Scalar:
        """Keeps a value in a new variable."""
        scalar = Scalar(self._scope.fresh_name(label), value.dtype)
        self._scope.assign(scalar, value)
        return scalar

    def _held(self, meaning: Meaning) -> Meaning:
        """Keeps what is to be assigned, since the first targets may overwrite what the others need."""
        if isinstance(meaning, list):
            return [self._held(item) for item in meaning]
        if isinstance(meaning, View | str) or not elements(meaning):
            return meaning
        return self.hold(meaning).element

    def _bind(self, target: ast.expr, meaning: Meaning, node: ast.expr) -> None:
        scope = self._scope
        match target, meaning:
            case ast.Tuple(targets), list() if len(targets) == len(meaning):
                for own, item in zip(targets, meaning, strict=True):
                    self._bind(own, item, node)
            case ast.Name(name), View() if scope.predicate is None:
                scope.bindings[name] = meaning
            case ast.Name(name), _:
                self.set_scalar(name, self._current(meaning, node))
            case ast.Subscript(), _:
                place = self._expressions.meaning(target)
                if isinstance(place, View):
                    self._fill(
                        place,
                        meaning if isinstance(meaning, View) else self._current(meaning, node),
                    )
                elif isinstance(place, Element):
                    self._store(place, self._current(meaning, node))
                else:
                    raise scope.refusal(f"`{excerpt(target)}` cannot be assigned")
            case _:
                raise scope.refusal(f"`{excerpt(node)}` does not fit `{excerpt(target)}`")

    def _current(self, meaning: Meaning, node: ast.expr) -> Value:
        """Gives a meaning as a value, and for one that was held, what it equals if that is still known."""
        value = self._expressions.as_value(meaning, node)
        if isinstance(value, Element) and value.array.startswith("held#"):
            return self._scope.value_of(Scalar(*value.array.split(":")))
        return value

    def _store(self, target: Element, value: Value) -> None:
        scope, value = self._scope, converted(value, target.dtype)
        if scope.predicate:
            value = where(scope.value_of(scope.predicate), value, target)
        self._split_at_crossings(target, value)
        scope.write(target, value)

    def _split_at_crossings(self, target: Element, value: Value) -> None:
        """Splits a statement where its writes cross a row that all its instances read.

        In `D[i, j] = min(D[i, j], D[i, k] + D[k, j])`, only the instances with `i == k` change row `k`.
        Once those stand apart, the others can run in parallel.
        """
        scope = self._scope
        crossings = []
        for read in (e for e in elements(value) if e.array == target.array):
            gaps = [a - b for a, b in zip(target.subscripts, read.subscripts, strict=True)]
            axes = [axis for axis, gap in enumerate(gaps) if gap != constant(0)]
            crossings += (
                [(axes[0], gaps[axes[0]])]
                if len(axes) == 1 and len(gaps[axes[0]].terms) > 1
                else []
            )
        for _, gap in sorted(
            crossings, key=lambda crossing: crossing[0]
        ):  # a row's pieces stay together
            least, greatest = scope.range_of(gap)
            if least < greatest and least <= 0 <= greatest:
                scope.decide(scope.at_least_zero(-gap - 1))
                scope.decide(scope.at_least_zero(-gap))

    def _allocated(self, call: ast.Call, label: str) -> View:
        """Reads a call such as `numpy.zeros((n, m), dtype=A.dtype)`."""
        expressions = self._expressions
        kind, _, is_like = ast.unparse(call.func).removeprefix("numpy.").partition("_")
        names = ["a" if is_like else "shape", *(["fill_value"] if kind == "full" else []), "dtype"]
        given = dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
        if len(given) < len(call.args) or not set(names[:-1]) <= set(given) <= set(names):
            raise self._scope.refusal(f"`{excerpt(call)}` may only have {', '.join(names)}")
        fills: dict[str, Value] = {"zeros": whole(0), "ones": whole(1)}
        fill = expressions.value(given["fill_value"]) if kind == "full" else fills.get(kind)
        dtype: Meaning = fill.dtype if fill and kind == "full" else "float64"
        if is_like:
            model = expressions.view(given["a"])
            shape, dtype = model.shape, model.array.dtype
        else:
            shape = expressions.shape(given["shape"])
        dtype = expressions.meaning(given["dtype"]) if "dtype" in given else dtype
        if not isinstance(dtype, str):
            raise self._scope.refusal(f"`{excerpt(given['dtype'])}` is not a supported dtype")
        return self._new_array(label, shape, dtype, fill)

    def _new_array(
        self, label: str, shape: tuple[int, ...], dtype: str, source: View | Value | None
    ) -> View:
        label = label if label.isidentifier() else "new"
        array = Array(self._scope.fresh_name(label), shape, dtype, label)
        self._scope.arrays[array.name] = array
        if source is not None:
            self._fill(View(array), source)
        return View(array)

    def _fill(self, target: View, source: View | Value) -> None:
        """Adds the loops that copy an array, or that set every element to one value."""
        scope = self._scope
        if not isinstance(source, View):
            source = self.hold(source).element if elements(source) else source
        elif source.shape != target.shape:
            raise scope.refusal(f"the shapes {source.shape} and {target.shape} differ")
        domain, loops = scope.domain, scope.loops
        counters = [Affine.of(len(loops) + axis) for axis in range(len(target.shape))]
        if len(loops) + len(counters) > limits.LOOP_DEPTH:
            raise scope.refusal(f"its loops are more than {limits.LOOP_DEPTH} deep")
        ends = (constant(size - 1) - c for size, c in zip(target.shape, counters, strict=True))
        scope.domain = domain.intersect(scope.at_least_zero(*counters, *ends))
        scope.loops += tuple(SourceLoop(scope.next_position(), "n") for _ in counters)
        place = element_or_view(target, counters)
        value = element_or_view(source, counters) if isinstance(source, View) else source
        assert isinstance(place, Element) and not isinstance(value, View)
        self._store(place, value)
        scope.domain, scope.loops = domain, loops
