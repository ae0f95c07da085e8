"""A run-time size computes as its value would, and a description with ranges is read or clearly refused."""

import itertools
import operator
import random

import pytest

from tensor_ir.errors import VariableSizeError, WorkloadError
from tensor_ir.workload import Workload
from tests.building import matmul
from tilewright_runtime.sizes import Dim, size_from_json, size_to_json, span, value_at

A, B = Dim("a", 0, 7), Dim("b", 2, 9)
POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(8), range(2, 10))]


def random_formula(rng, depth):
    if not depth:
        leaf = rng.choice(["a", "b", rng.randint(-4, 4)])
        return lambda values: values.get(leaf, leaf)
    left, right, by = random_formula(rng, depth - 1), random_formula(rng, 0), rng.choice([-3, 2, 4])
    function = rng.choice(
        [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    )
    divides = function in (operator.floordiv, operator.mod)
    return lambda values: function(left(values), by if divides else right(values))


def test_arithmetic_bounds_and_json_agree_with_every_value():
    for seed in range(300):
        formula = random_formula(random.Random(seed), 4)
        size, values = formula({"a": A.size, "b": B.size}), list(map(formula, POINTS))
        assert [value_at(size, point) for point in POINTS] == values
        assert span(size)[0] <= min(values) and max(values) <= span(size)[1]
        assert size_from_json(size_to_json(size), {"a": A, "b": B}) == size


@pytest.mark.parametrize(
    "use", [range, float, lambda n: n > 5, lambda n: 8 // n, lambda n: n * 0.5]
)
def test_a_size_never_passes_for_one_number(use):
    with pytest.raises(VariableSizeError):
        use(B.size)


def test_a_key_has_the_ranges_but_neither_their_names_nor_what_is_expected():
    def copy(name, last, **more):
        return Workload.parse(
            {"program": "Y[i] = X[i]", "inputs": {"X": [name]}, "dims": {name: [1, last]}, **more}
        )

    assert copy("t", 9).key == copy("rows", 9, expected={"rows": [3]}).key != copy("t", 8).key
    assert Workload.parse(matmul("1..9", 4, 4)).key == Workload.parse(matmul([1, 9], 4, 4)).key
    assert Workload.parse(copy("t", 9, expected={"t": [3, 2]}).to_json()).expected == {"t": (2, 3)}


COPY = {"program": "Y[i] = X[i]", "inputs": {"X": ["t"]}, "dims": {"t": [1, 9]}}


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (matmul("9..3", 4, 4), "the end of the range of m"),
        (matmul("0..3", 4, 4), "the start of the range of m"),
        (matmul("1...3", 4, 4), "a range like 1..512"),
        (COPY | {"inputs": {"X": ["u"]}}, "unknown size u"),
        (COPY | {"inputs": {"X": ["1..9"]}}, "needs a name"),
        (COPY | {"inputs": {"X": ["t - 3"]}}, "may be -2"),
        (COPY | {"requires": ["t == 3"]}, "comparisons like"),
        (COPY | {"expected": {"t": [10]}}, "an expected t"),
        (COPY | {"expected": {"tt": [1]}}, "which is no range"),
        (COPY | {"dims": {name: [1, 2] for name in "tabcdefgh"}}, "the limit is 8"),
        (COPY | {"updates": {"Y": "Z"}}, "Z"),
        (COPY | {"program": "Y[i] = X[t - 1 - i]", "updates": {"Y": "X"}}, "X"),
    ],
)
def test_a_bad_description_names_its_cause(description, cause):
    with pytest.raises(WorkloadError, match=cause):
        Workload.parse(description)
