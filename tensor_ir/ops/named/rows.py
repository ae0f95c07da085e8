"""The named ops that normalise each row: softmax, the norms, and attention."""

from collections.abc import Sequence
from typing import NamedTuple

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.expression import Axis, Expr, Reduce
from tensor_ir.fields import flag, whole_number
from tensor_ir.language.dims import size_or_range
from tensor_ir.ops import rows
from tensor_ir.ops.formulas import Formula, mask_later_keys, sqrt
from tensor_ir.ops.named.builder import ProgramBuilder, place_of
from tilewright_runtime.sizes import is_ranged, least

_EPSILON_BOUND = 1e30


class _Rows(NamedTuple):
    """Takes each step of an operator as an expression over `axes`. Rows run along the last one."""

    program: ProgramBuilder
    axes: Sequence[Axis]

    def map(self, formula: Formula, *operands: Expr) -> Expr:
        return formula(*operands)

    def reduce(self, reducer: str, x: Expr) -> Expr:
        return Reduce(reducer, (self.axes[-1],), x)

    def named(self, name: str, x: Expr) -> Expr:
        is_one_per_row = isinstance(x, Reduce) and x.axes == (self.axes[-1],)
        axes = self.axes[:-1] if is_one_per_row else self.axes
        return self.program.stage(name, axes, x).read(place_of(axes))


def softmax(m: object, n: object) -> ProgramBuilder:
    """Builds the softmax of each of the `m` rows of X."""
    steps, x = _matrix(m, n)
    steps.named("Y", rows.softmax(steps, x))
    return steps.program


def layer_norm(m: object, n: object, eps: object = 1e-5) -> ProgramBuilder:
    """Builds `(X - mean) / sqrt(variance + eps) * gamma + beta` along each row."""
    epsilon = _epsilon(eps)
    steps, x = _matrix(m, n)
    gamma, beta = _per_column(steps, "gamma"), _per_column(steps, "beta")
    steps.named("Y", rows.scale_and_shift(steps, rows.standardize(steps, x, epsilon), gamma, beta))
    return steps.program


def rms_norm(m: object, n: object, eps: object = 1e-6) -> ProgramBuilder:
    """Builds `X / sqrt(mean square + eps) * gamma` along each row."""
    epsilon = _epsilon(eps)
    steps, x = _matrix(m, n)
    steps.named("Y", rows.rms_normalize(steps, x, epsilon) * _per_column(steps, "gamma"))
    return steps.program


def attention(
    heads: object, m: object, d: object,
    n: object = None, kv_heads: object = None, causal: object = False, capacity: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds the attention of `m` queries to `n` keys.

    With `causal`, the queries are the last `m` of those tokens. With fewer `kv_heads`, neighbouring
    heads share their keys and values. With a `capacity`, K and V are a cache of so many tokens, of
    which the first `n` are read.
    """
    count, queries, width = (
        size_or_range("heads", heads),
        size_or_range("m", m),
        whole_number("d", d),
    )
    keys = queries if n is None else size_or_range("n", n)
    shared = count if kv_heads is None else whole_number("kv_heads", kv_heads)
    if count != shared and (is_ranged([count]) or count % shared):
        raise WorkloadError(f"kv_heads={shared} must divide heads={count}")
    is_causal = flag("causal", causal)
    if is_causal and least(queries - keys) > 0:
        raise WorkloadError(f"causal attention needs n={keys} to be at least m={queries}")

    program = ProgramBuilder()
    program.requires += [f"{queries} <= {keys}"] if is_causal else []
    held = keys if capacity is None else whole_number("capacity", capacity)
    q = program.input("Q", [count, queries, width])
    k, v = (program.input(name, [shared, held, width]) for name in "KV")
    head_axis, query_axis = Axis("h", count), Axis("i", queries)
    key_axis, width_axis = Axis("j", keys), Axis("d", width)
    head, query, key, column = place_of([head_axis, query_axis, key_axis, width_axis])
    in_cache = [head if shared == count else head // (count // shared), key, column]
    steps = _Rows(program, [head_axis, query_axis, key_axis])

    product = Reduce("sum", (width_axis,), q.read([head, query, column]) * k.read(in_cache))
    score: Expr = product / sqrt(width)
    if is_causal:
        score = mask_later_keys(score, query, key, lead=keys - queries)

    def weigh(weights: Expr) -> Expr:
        return steps.reduce("sum", weights * v.read(in_cache))

    result = rows.attention(steps, steps.named("S", score), weigh)
    program.stage("O", [head_axis, query_axis, width_axis], result)
    return program


def _matrix(m: object, n: object) -> tuple[_Rows, Expr]:
    """Starts a program with the input X, and gives its rows and the element `X[i,j]`."""
    axes = Axis("i", size_or_range("m", m)), Axis("j", size_or_range("n", n))
    program = ProgramBuilder()
    x = program.input("X", [axis.extent for axis in axes])
    return _Rows(program, axes), x.read(place_of(axes))


def _per_column(steps: _Rows, name: str) -> Expr:
    """Adds a constant input with one value for each column, and gives its element."""
    column = steps.axes[-1]
    return steps.program.input(name, [column.extent], is_constant=True).read(place_of([column]))


def _epsilon(value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value < _EPSILON_BOUND
    ):
        raise WorkloadError(f"eps must be a small number that is not negative, not {shown(value)}")
    return float(value)
