"""Turns a kernel into the same nest in C, with its sizes as constants, and compiles it.

A `prange` becomes an OpenMP loop. Polly gets the plain nest, and finds threads and tiles by itself.
"""

import ast
import ctypes
import inspect
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir.loops.names import assigned_names, exposed_names

_COMMON = ["-O3", "-march=native", "-ffast-math", "-fPIC", "-c"]
# At its usual position in the pipeline, Polly 14 gives wrong results for four kernels.
_POLLY = ["polly", "polly-position=early", "polly-parallel", "polly-vectorizer=stripmine"]
COMPILERS = {
    "gcc": ["gcc", *_COMMON, "-fopenmp"],
    "polly": ["clang", *_COMMON, *(word for flag in _POLLY for word in ("-mllvm", f"-{flag}"))],
}
_ELEMENTS = {"float64": "double", "int64": "long"}
_PRELUDE = """\
#include <math.h>
#include <stdlib.h>
static inline double min(double a, double b) { return b < a ? b : a; }
static inline double max(double a, double b) { return b > a ? b : a; }
"""


def compiled(
    function: Callable[..., None], arguments: Sequence[Any], compiler: str, folder: Path
) -> Callable[..., None]:
    """Gives the kernel as a compiler builds it for arguments of these shapes."""
    source = folder / f"{function.__name__}_{compiler}.c"
    source.write_text(_Translator(function, arguments).text)
    built, library = source.with_suffix(".o"), source.with_suffix(".so")
    subprocess.run([*COMPILERS[compiler], source, "-o", built], check=True)
    subprocess.run(["gcc", "-shared", built, "-o", library, "-lgomp", "-lm"], check=True)
    kernel = ctypes.CDLL(str(library)).kernel

    def call(*given: Any) -> None:
        arrays = (ctypes.c_void_p(x.ctypes.data) for x in given if isinstance(x, np.ndarray))
        kernel(*arrays, *(ctypes.c_double(x) for x in given if isinstance(x, float)))

    return call


def _pointer(name: str, shape: Sequence[int], dtype: str = "float64") -> str:
    return f"{_ELEMENTS[dtype]} (*restrict {name}){''.join(f'[{size}]' for size in shape[1:])}"


class _Translator:
    """Writes one kernel. Whole numbers that follow from the shapes are worked out here, in `_known`."""

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        (tree,) = ast.parse(inspect.getsource(function)).body
        assert isinstance(tree, ast.FunctionDef)
        given = dict(zip((argument.arg for argument in tree.args.args), arguments, strict=True))
        self._known = {name: x for name, x in given.items() if not isinstance(x, float)}
        parameters = [
            _pointer(n, x.shape, x.dtype.name)
            for n, x in given.items()
            if isinstance(x, np.ndarray)
        ]
        parameters += [f"double {name}" for name, x in given.items() if isinstance(x, float)]
        body = "\n".join(self._block(tree.body, set(given)))
        self.text = f"{_PRELUDE}void kernel({', '.join(parameters)}) {{\n{body}\n}}\n"

    def _evaluated(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), {}, self._known)

    def _block(self, statements: Sequence[ast.stmt], declared: set[str]) -> Iterator[str]:
        declared, allocated = set(declared), []
        for node in statements:
            match node:
                case ast.For():
                    yield from self._loop(node, declared)
                case ast.If(test, body, orelse):
                    arms = ("\n".join(self._block(arm, declared)) for arm in (body, orelse))
                    yield f"if ({self._value(test)}) {{\n" + "\n} else {\n".join(arms) + "\n}"
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("np"), kind), [size])
                ):
                    shape = np.atleast_1d(self._evaluated(size)).tolist()
                    allocated.append(name)
                    allocation = "calloc(8, {}ul)" if kind == "zeros" else "malloc(8 * {}ul)"
                    yield f"{_pointer(name, shape)} = {allocation.format(np.prod(shape))};"
                case ast.Assign([target], value) if ".shape" in ast.unparse(value):
                    sizes = np.atleast_1d(self._evaluated(value)).tolist()
                    self._known |= dict(zip(assigned_names([target]), sizes, strict=True))
                case ast.Assign([target], value):
                    for place, own in zip(
                        getattr(target, "elts", [target]),
                        getattr(value, "elts", [value]),
                        strict=True,
                    ):
                        is_new = isinstance(place, ast.Name) and place.id not in declared
                        declared.update(assigned_names([place]))
                        yield f"{'double ' * is_new}{self._value(place)} = {self._value(own)};"
                case ast.AugAssign(target, operator, value):
                    yield f"{self._value(target)} {_symbol(operator)}= {self._value(value)};"
        yield from (f"free({name});" for name in allocated)

    def _loop(self, loop: ast.For, declared: set[str]) -> Iterator[str]:
        assert isinstance(loop.iter, ast.Call)
        name, bounds = ast.unparse(loop.target), [*map(self._value, loop.iter.args)]
        start, stop, step = ["0", bounds[0], "1"] if len(bounds) == 1 else [*bounds, "1"][:3]
        if ast.unparse(loop.iter.func) == "prange":
            sums = set(assigned_names(loop.body)) & exposed_names(loop.body)
            yield "#pragma omp parallel for" + "".join(f" reduction(+:{total})" for total in sums)
        yield f"for (long {name} = {start}; {name} {'>' if '-' in step else '<'} {stop}; {name} += {step}) {{"
        yield from (*self._block(loop.body, declared), "}")

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Subscript(ast.Attribute()):
                return str(self._evaluated(node))
            case ast.Subscript(ast.Name(name), index):
                return name + "".join(
                    f"[{self._value(x)}]" for x in getattr(index, "elts", [index])
                )
            case ast.Name(name):
                return str(self._known.get(name, name))
            case ast.BinOp(left, operator, right):
                return f"({self._value(left)} {_symbol(operator)} {self._value(right)})"
            case ast.Compare(left, [comparison], [right]):
                return f"({self._value(left)} {_symbol(comparison)} {self._value(right)})"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self._value(operand)})"
            case ast.IfExp(test, if_true, if_false):
                return f"({self._value(test)} ? {self._value(if_true)} : {self._value(if_false)})"
            case ast.Call(function, operands):
                name = ast.unparse(function).removeprefix("math.")
                return f"{name}({', '.join(map(self._value, operands))})"
        return ast.unparse(node)


def _symbol(operator: ast.operator | ast.cmpop) -> str:
    symbols = {
        ast.Add: "+",
        ast.Sub: "-",
        ast.Mult: "*",
        ast.Div: "/",
        ast.Lt: "<",
        ast.LtE: "<=",
        ast.Eq: "==",
    }
    return symbols[type(operator)]
