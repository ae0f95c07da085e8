from collections import Counter

import pytest

from tensor_ir.errors import InputError
from tuner.parameters.constraints import Constraint, parse_constraint
from tuner.parameters.space import ParameterSpace


def test_a_chained_comparison_works_out_each_operand_once():
    class Counting(dict):
        def __getitem__(self, name):
            lookups[name] += 1
            return super().__getitem__(name)

    lookups, text = Counter(), "x"
    for _ in range(12):
        text = f"(0 < {text} < 2)"
    assert parse_constraint(text, ["x"]).holds(Counting(x=1)) and lookups["x"] == 1
    between = parse_constraint("1 < x <= 4 != y", ["x", "y"])
    verdicts = [between.holds({"x": x, "y": y}) for x, y in [(1, 0), (4, 0), (5, 0), (4, 4)]]
    assert verdicts == [False, True, False, False]


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("values", "constraints", "cause"),
    [
        ({"x": [1]}, ["2**2000 * 2**2000 * 2**2000 > x"], "the limit is 4096 bits"),
        ({"x": [1]}, ["min([]) > x"], "makes no sense"),
        ({"x": [1]}, ["f(" + "-" * 900 + "x)"], "is not allowed"),
        ({"x": [1]}, ["x == '\ud800'"], "not text"),
        ({"x": [1]}, ["x > 0"] * 20_000, "the limit is 65,536"),
        ({name: range(10**6) for name in "abcdefgh"}, [], "the limit is 5,000,000"),
        ({"x": range(2**70)}, [], "x needs a list of 1 to 1,000,000"),
        ({"x": [10**400]}, [], "x cannot be"),
        ({"x": [endless()]}, [], "the limit of 256 items"),
    ],
    ids=range(9),
)
def test_what_is_past_a_limit_is_refused_by_name(values, constraints, cause):
    with pytest.raises(InputError, match=cause):
        ParameterSpace(values, constraints)


def test_long_constraints_that_never_hold_get_fewer_draws(monkeypatch):
    checked = []
    monkeypatch.setattr(Constraint, "holds", lambda self, _: checked.append(self.operations))
    with pytest.raises(InputError, match="no configuration was found"):
        ParameterSpace({"x": [1, 2]}, [f"max({'x,' * 900}) < 0"])
    assert 10**6 < sum(checked) <= 12 * 10**6
