"""The operators that build gathers, argmax and argmin."""

from functools import partial

import numpy as np
import pytest

from tensor_ir.errors import WorkloadError
from tensor_ir.expression import Axis, Const
from tensor_ir.index import Index
from tensor_ir.ops import indexing, views
from tensor_ir.ops.operands import Operand, stored_element
from tensor_ir.program import Stage
from tensor_ir.workload import Workload
from tests.building import kernel_for

X = np.random.default_rng(0).standard_normal((4, 5, 6), np.float32)
IDS = np.array([[3, -4, 0], [-1, 1, 1]])
STORED = Operand(X.shape, partial(stored_element, "X"))
INDICES = Operand(IDS.shape, partial(stored_element, "ids"))


class Scope:
    def bind(self, extents):
        axes = tuple(Axis(f"k{n}", extent) for n, extent in enumerate(extents))
        return axes, [Index.of(axis.name) for axis in axes]

    def simplified(self, index):
        return index


def check(element, expected, **arrays):
    axes = tuple(Axis(f"i{n}", extent) for n, extent in enumerate(expected.shape))
    stage = Stage("Y", axes, element([Index.of(axis.name) for axis in axes]))
    inputs = {name: {"shape": a.shape, "dtype": a.dtype} for name, a in arrays.items()}
    workload = Workload.from_stages([stage], {"inputs": inputs, "outputs": {"Y": expected.dtype}})
    np.testing.assert_array_equal(kernel_for(workload)(**arrays), expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_is_numpys_take_also_through_a_transpose(axis):
    turned = Operand((5, 6, 4), lambda at: views.transpose(STORED, (1, 2, 0), at))
    for table, array in [(STORED, X), (turned, X.transpose(1, 2, 0))]:
        element = partial(indexing.gather, Scope(), table, INDICES, axis)
        check(element, array.take(IDS, axis), X=X, ids=IDS)


def test_a_constant_index_is_a_plain_read():
    def element(index):
        return partial(indexing.gather, Scope(), STORED, Operand((), lambda at: Const(index)), 1)

    check(element(-2.0), X[:, -2], X=X)
    with pytest.raises(WorkloadError, match="the index 5 is out of range for a size of 5"):
        check(element(5.0), X[:, 0], X=X)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda at: STORED.read(at) + 1, "only a stored tensor"),
        (lambda at: STORED.read([at[0] + 1, *at[1:]]), "only a stored tensor"),
        (STORED.read, "only a whole dimension of X"),
    ],
)
def test_a_table_that_is_computed_or_sliced_is_refused(read, cause):
    element = partial(indexing.gather, Scope(), Operand((3, 5, 6), read), INDICES, 0)
    with pytest.raises(WorkloadError, match=cause):
        check(element, X[IDS], X=X, ids=IDS)


def test_argmax_and_argmin_are_numpys():
    check(partial(indexing.argmax, Scope(), STORED, 1), X.argmax(1), X=X)
    check(partial(indexing.argmin, Scope(), STORED, -1), X.argmin(-1), X=X)
