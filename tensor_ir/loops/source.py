"""Turns a function's syntax tree into its normal form, which stands alone and is safe to compile.

In the normal form, constants from outside are written out, and library names are spelled in full, such as
`numpy.zeros`. Decorators, annotations, defaults, docstrings and messages are gone. It holds only the
syntax and the library names that are listed here, so compiling it can run nothing of its author's.
"""

import ast
import copy
import math
import textwrap
from collections.abc import Mapping
from typing import TypeAlias

from tensor_ir import limits
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.loops.names import assigned_names
from tensor_ir.loops.statements import NotAffineError
from tensor_ir.loops.values import DTYPES, LIBRARY_FUNCTIONS

# What the names from outside a function stand for: a number, or the full name of a library's object.
Outside: TypeAlias = Mapping[str, str | float]

MODULES = ("math", "numba", "numpy")
RANGES = ("range", "numba.prange")
ALLOCATIONS = tuple(
    f"numpy.{name}{like}" for name in ("empty", "zeros", "ones", "full") for like in ("", "_like")
)
CASTS = {
    "float": "float64", "int": "int64", "bool": "bool", "numpy.bool_": "bool",
    **{f"{module}.{dtype}": dtype for module in ("numpy", "numba") for dtype in DTYPES[:-1]},
}  # fmt: skip
_IN_BOTH = ("sqrt", "fabs", "floor", "ceil", "copysign", "isnan", "isinf", "isfinite")
FUNCTIONS = frozenset([
    "len", "abs", "min", "max", "pow", "round",
    *(f"{module}.{name}" for module in ("math", "numpy") for name in (*_IN_BOTH, *LIBRARY_FUNCTIONS)),
    *(f"numpy.arc{name[1:]}" for name in LIBRARY_FUNCTIONS if name.startswith("a")),
    *(f"numpy.{name}" for name in ("abs", "absolute", "minimum", "maximum", "power", "square", "rint")),
])  # fmt: skip
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf}
_KNOWN = FUNCTIONS | {*RANGES, *ALLOCATIONS, *CASTS}
_ARRAY_ATTRIBUTES = ("shape", "size", "ndim", "dtype", "copy")
_USUAL_IMPORTS = {"np": "numpy", "prange": "numba.prange", **{name: name for name in MODULES}}
_PLAIN_SYNTAX = (
    ast.For, ast.If, ast.Assign, ast.AugAssign, ast.Return, ast.Pass, ast.Continue, ast.BinOp, ast.UnaryOp,
    ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword, ast.Subscript, ast.Slice, ast.Tuple,
    ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context,
)  # fmt: skip
_SYNTAX_IN_WORDS = {
    ast.While: "a while loop, whose number of trips is not known beforehand",
    ast.Break: "a break, so the loop's number of trips is not known beforehand",
}


def parse_source(text: object) -> ast.FunctionDef:
    """Gives the normal form of a text that has one function, and perhaps imports and constants."""
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    if not isinstance(text, str):
        raise WorkloadError(f"loops must be the text of a Python function, not {shown(text)}")
    if len(text) > limits.PROGRAM_CHARACTERS:
        raise WorkloadError(
            f"the function has {len(text):,} characters; the limit is {limits.PROGRAM_CHARACTERS:,}"
        )
    outside: dict[str, str | float] = dict(_USUAL_IMPORTS)
    functions = []
    for node in _parsed(text):
        match node:
            case ast.FunctionDef():
                functions.append(node)
            case ast.Import(names):
                outside |= {alias.asname or alias.name: alias.name for alias in names}
            case ast.ImportFrom(module, names):
                outside |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in names}
            case ast.Assign([ast.Name(name)], ast.Constant(int() | float() as number)):
                outside[name] = number
            case ast.Assign(
                [ast.Name(name)], ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number))
            ):
                outside[name] = -number
            case ast.Expr(ast.Constant(str())):
                pass
            case _:
                raise NotAffineError(
                    "only imports and numbers such as N = 100 may stand beside the function",
                    node.lineno,
                )
    if len(functions) != 1:
        raise WorkloadError(f"loops must define one function, and it defines {len(functions)}")
    return normal_form(functions[0], outside)


def _parsed(text: str) -> list[ast.stmt]:
    """Parses a text, which may be indented as a whole, as when it is cut from a class."""
    try:
        return ast.parse(textwrap.dedent(text.removeprefix("\ufeff").replace("\r\n", "\n"))).body
    except SyntaxError as error:
        raise NotAffineError(f"this is not Python: {error.msg}", error.lineno) from None
    except (RecursionError, MemoryError):
        raise WorkloadError(f"the function is nested more than {limits.NESTING} deep") from None
    except ValueError as error:
        raise WorkloadError(f"the function is not Python: {error}") from None


def normal_form(function: ast.FunctionDef, outside: Outside) -> ast.FunctionDef:
    """Gives a function's normal form, whose nodes keep their lines, or raises NotAffineError."""
    given = function.args
    if given.vararg or given.kwarg:
        raise NotAffineError("it takes *args or **kwargs", function.lineno)
    _require_shallow(function)
    parameters = [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    own = {*parameters, *assigned_names(function.body)}
    if taken := own & set(MODULES):
        raise NotAffineError(f"a variable is called {taken.pop()}; rename it", function.lineno)
    if len(set(parameters)) < len(parameters):
        raise NotAffineError("two of its parameters have the same name", function.lineno)
    normaliser = _Normaliser(own, outside)
    body = [normaliser.visit(statement) for statement in copy.deepcopy(function.body)]
    return ast.copy_location(function_of(function.name, parameters, body), function)


def function_of(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    """Makes the syntax tree of a function with plain parameters."""
    function = ast.parse("def f(): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.name, function.body = name, body
    function.args.args = [ast.arg(parameter) for parameter in parameters]
    return ast.fix_missing_locations(function)


def with_numbered_names(function: ast.FunctionDef) -> ast.FunctionDef:
    """Renames a normal form's variables to `v0, v1, ...`, so that its names make no difference."""
    function = copy.deepcopy(function)
    own = [*(argument.arg for argument in function.args.args), *assigned_names(function.body)]
    numbered = {name: f"v{number}" for number, name in enumerate(dict.fromkeys(own))}
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            node.id = numbered.get(node.id, node.id)
    body = [node for node in function.body if not isinstance(node, ast.Pass)] or function.body[:1]
    return function_of("loops", [numbered[argument.arg] for argument in function.args.args], body)


def _require_shallow(function: ast.FunctionDef) -> None:
    """Refuses a tree so deep that recursion over it might overflow."""
    level: list[ast.AST] = [function]
    for _ in range(limits.NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise NotAffineError(f"it is nested more than {limits.NESTING} deep", function.lineno)


class _Normaliser(ast.NodeTransformer):
    """Rewrites the statements of one function, whose variables are `own`."""

    def __init__(self, own: set[str], outside: Outside) -> None:
        self._own, self._outside = own, outside

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, _PLAIN_SYNTAX):
            what = _SYNTAX_IN_WORDS.get(type(node), f"`{excerpt(node)}`, which is not supported")
            raise NotAffineError(f"it has {what}", getattr(node, "lineno", None))
        return super().generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node if isinstance(node.value, int | float | None) else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if isinstance(node.value, ast.Constant):
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(plain, node))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Assert(self.visit(node.test)), node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.copy_location(ast.Assert(ast.Constant(False)), node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self._own:
            return node
        return self._outer(node, self._outside.get(node.id, node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        root, _, rest = ast.unparse(node).partition(".")
        if isinstance(node.ctx, ast.Load):
            if root.isidentifier() and root not in self._own:
                return self._outer(node, f"{self._outside.get(root, root)}.{rest}")
            if node.attr in _ARRAY_ATTRIBUTES:
                node.value = self.visit(node.value)
                return node
        return self.generic_visit(node)

    def _outer(self, node: ast.expr, meaning: str | float) -> ast.AST:
        """Writes out what a name from outside the function stands for."""
        if isinstance(meaning, str):
            module, _, name = meaning.partition(".")
            meaning = _CONSTANTS.get(name, meaning) if module in ("math", "numpy") else meaning
        if isinstance(meaning, str) and (meaning not in _KNOWN or meaning in self._own):
            raise NotAffineError(
                f"it uses {excerpt(node)}, which is no argument, number or supported function",
                node.lineno,
            )
        text = meaning if isinstance(meaning, str) else ast.unparse(ast.Constant(meaning))
        written = ast.parse(text, mode="eval").body
        for part in ast.walk(written):
            ast.copy_location(part, node)
        return written


def excerpt(node: ast.AST) -> str:
    """Gives the start of a node's text, for a message."""
    first_line = ast.unparse(node).partition("\n")[0]
    return first_line if len(first_line) <= 60 else f"{first_line[:57]}..."
