"""What the reader takes, what it refuses and why, and that its result means what Python does."""

import numpy as np
import pytest

import tilewright as tw
from tensor_ir import limits
from tests.loop_nests import (
    as_python,
    assert_same,
    compiled,
    description_of,
    nest_of,
    outcome,
    space_of,
)

RNG = np.random.default_rng(0)
X, Y, A = RNG.uniform(-1, 1, 23), RNG.uniform(-1, 1, 23), RNG.uniform(-1, 1, (23, 19))
N = RNG.integers(-50, 50, 23)


def looping(*body, parameters="x, y", before=(), after=(), over="len(x)"):
    lines = [*before, f"for i in range({over}):", *(f"    {line}" for line in body), *after]
    return f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


MEANINGS = {
    "a negative index wraps": (looping("y[i] = x[i - 3] + x[-1]"), [X, Y]),
    "periodic": (looping("y[i] = x[(i + 1) % len(x)] - x[(i - 2) % len(x)]"), [X, Y]),
    "clamped": (looping("y[i] = x[max(i - 2, 0)] + x[min(i + 1, x.size - 1)] + x[abs(i - 9)]"), [X, Y]),
    "a step, backwards": (looping("y[i] = y[i - 3] + x[i // 2]", over="20, 2, -3"), [X, Y]),
    "a guard protects a read": (looping("if i < 22 and x[i + 1] > 0:", "    y[i] = 1"), [X, Y]),
    "a choice protects a read": (looping("y[i] = x[i + 1] if i < 22 else 0"), [X, Y]),
    "continue": (looping("if i % 3 == 1 or x[i] < 0:", "    continue", "y[i] = i"), [X, Y]),
    "arms see the old values": (
        looping("if y[i] > 0:", "    y[i] = -y[i]", "    x[i] = 1", "elif x[i] > 0:", "    y[i] = 2"),
        [X, Y],
    ),
    "argmax": (
        looping(
            "if x[i] > best:", "    best, at = x[i], i",
            before=["best = -np.inf", "at = -1"], after=["return at, best"], parameters="x",
        ),
        [X],
    ),
    "a counted condition": (
        looping("if x[i] > 0:", "    n += 1", before=["n = 0"], after=["return n"], parameters="x"),
        [X],
    ),
    "a whole number becomes a float": (
        looping("y[i] = s", "s += x[i]", before=["s = 0"], after=["return s"]), [X, Y],
    ),
    "a swap": (looping("x[i], y[22 - i] = y[22 - i], x[i]"), [X, Y]),
    "a temporary outlives its source": (looping("t = x[i]", "x[i] = 0", "y[i] = t"), [X, Y]),
    "the last temporary": (looping("t = x[i] * 2", "y[i] = t", after=["return t"]), [X, Y]),
    "arrays swapped an odd number of times": (
        looping("for j in range(1, 22):", "    y[j] = x[j - 1] + x[j + 1]", "x, y = y, x",
                over="5", after=["return x"]),
        [X, Y],
    ),
    "an argument as scratch": (
        looping("for j in range(19):", "    y[j] = A[i, j] * 2",
                "for j in range(19):", "    A[i, j] = y[18 - j]",
                parameters="A, y", over="len(A)"),
        [A, Y],
    ),
    "rows, copies and fills": (
        looping("row = B[i]", "row[2] = A[i][3]", "A[i, :] = row[0]", parameters="A",
                before=["B = A.copy()", "n, m = A.shape"], over="n", after=["return B, np.full(3, 2)"]),
        [A],
    ),
    "whole numbers": (
        looping("y[i] = x[i] // 7 + x[i] % 5 + (x[i] >> 1) + (x[i] ^ 9) + abs(x[i]) ** 2 + ~i"), [N, N],
    ),
    "narrow dtypes": (
        looping("y[i] = x[i] * 0.5", "b[i] = not b[i] and x[i] > 2", parameters="x, y, b"),
        [N.astype(np.int16), N.astype(np.int32), N > 0],
    ),
    "rounding": (
        looping("y[i] = math.floor(9 * x[i]) + np.ceil(y[i]) + round(x[i] * 4) + int(x[i] * 3)"), [X, Y],
    ),
    "functions": (
        looping("y[i] = math.exp(x[i]) + np.arctan2(x[i], y[i]) + math.tan(y[i])",
                "y[i] += abs(x[i]) ** 1.3 + x[i] ** -2"),
        [X, Y],
    ),
    "NaN in extremes": (
        looping("y[i] = max(x[i], y[i]) + min(0.0, x[i])", "x[i] = np.maximum(0.0, x[i])"),
        [np.where(X > 0.5, np.nan, X), np.where(Y > 0.7, np.nan, Y)],
    ),
    "a division that feeds a floor": (
        looping("y[i] = math.floor(x[i] / 49.0)"), [49.0 * np.arange(23), Y],
    ),
    "scalars and checks": (
        looping("x[i] = x[i] * c + n", parameters="x, c, n", over="n",
                before=["assert n <= len(x), 'short'", "if n < 0:", "    raise ValueError('negative')",
                        "c = c + 1"]),
        [X, 0.5, 11],
    ),
    "a size from a float": (
        looping("y[i] = x[i]", over="int(math.sqrt(len(x))) + math.ceil(23 / 2)"), [X, Y],
    ),
    "a sum that is cut short is no reduction": (
        looping("s = np.int8(s) + x[i]", before=["s = 0"], after=["return s"], parameters="x"), [N + 60],
    ),
    "a window": (
        looping("for j in range(1, 18):", "    s = 0.0", "    for d in range(-1, 2):",
                "        s += A[i, j + d]",
                "    B[i, j] = s", parameters="A, B", over="23"),
        [A, A],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", MEANINGS)
def test_a_nest_computes_what_python_does(case):
    source, arguments = MEANINGS[case]
    space, expected = space_of(nest_of(source, arguments)), outcome(as_python(source), arguments)
    for schedule in (space.as_written(), space.seeds()[0]):
        assert_same(outcome(compiled(space.plan(schedule)), arguments), expected)


REFUSALS = {
    "line 3: it has a while loop": looping("while x[i] > 0:", "    x[i] -= 1"),
    r"line 3: the index `int\(x\[i\]\)` is not affine": looping("y[int(x[i])] = 1"),
    r"line 3: the index `i \* i` is not affine": looping("y[i * i] = 1", over="4"),
    r"line 3: `x\[i \+ 1\]` reaches index 23 on an axis of size 23": looping("y[i] = x[i + 1]"),
    r"line 3: `x\[i - 24\]` reaches index -24": looping("y[i] = x[i - 24]"),
    "line 3: it uses print, which is no argument": looping("y[i] = print(i)"),
    "line 4: i has no one value here": looping("y[i] = 0", after=["return i"]),
    "line 2: a loop's step must be a constant": looping("y[i] = 0", over="0, 5, 0"),
    "line 1: this is not Python": "def f(x, y)\n  pass",
    "must define one function, and it defines 0": "import math",
    "neither writes an array nor returns": "def f(x, y): pass",
    "nested more than": "def f(x, y): return " + "-" * 400 + "x[0]",
    "characters; the limit": "#" * (limits.PROGRAM_CHARACTERS + 1),
    "more than 4,000 operations": looping("y[i] = ((((x[i] ** 8) ** 8) ** 8) ** 8) ** 8"),
    "too many statements|the limit is 256": looping(
        *(f"y[i] += x[(i + {n}) % 23]" for n in range(200))
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_no_affine_nest_is_refused_with_its_line(message):
    with pytest.raises(tw.WorkloadError, match=message):
        tw.Workload.parse({"loops": REFUSALS[message], "inputs": {"x": [23], "y": [23]}})


@pytest.mark.parametrize(
    "source",
    [
        "open(PATH, 'w')\ndef f(x): x[0] = 1",
        "def f(x):\n  if False:\n    open(PATH, 'w')\n  x[0] = 1",
        "def f(x):\n  x[0] = 1\n  if False:\n    x.tofile(PATH)",
        "import os as np\ndef f(x): x[0] = np.system(1)",
        "def f(x):\n  if False:\n    y = x.shape.__class__\n  x[0] = 1",
    ],
)
def test_a_source_with_anything_but_arithmetic_is_refused_unrun(source, tmp_path):
    path = tmp_path / "made"
    with pytest.raises(tw.WorkloadError):
        tw.Workload.parse({"loops": source.replace("PATH", repr(str(path))), "inputs": {"x": [3]}})
    assert not path.exists()


def test_decorators_defaults_and_annotations_are_dropped():
    source = "@exit()\ndef f(x: exit(), c=exit()) -> exit():\n  'Doc.'\n  t: exit() = c\n  x[0] = t"
    assert (
        "exit"
        not in tw.Workload.parse({"loops": source, "inputs": {"x": [3], "c": 1.0}}).program.source
    )


def test_analysis_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "ANALYSIS_OPERATIONS", 300)
    with pytest.raises(tw.WorkloadError, match="more than the limit of 300 steps or"):
        nest_of(*MEANINGS["periodic"])


def test_names_layout_and_line_ends_make_no_difference_to_the_key():
    first = tw.Workload.parse(description_of(looping("y[i] = 2 * np.sqrt(x[i])"), [X, Y]))
    text = "\ufefffrom numpy import sqrt\r\nK = 2\r\ndef g(a, b):\r\n\t'Doc.'\r\n"
    text += "\tfor n in range(len(a)): b[n] = K*sqrt(a[n])"
    second = tw.Workload.parse(
        {"loops": text, "inputs": {"b": [23], "a": [23]}, "dtype": "float64"}
    )
    assert first.key == second.key == tw.Workload.parse(second.to_json()).key
    assert first.key == "ffc29d331224b671da93bf91f4e4414f"  # results are stored under it
    assert first.key == tw.Workload.from_definition("f", first.program.described()).key


def test_a_private_scalar_joins_no_trips_and_a_sum_is_a_reduction():
    source = looping(
        "s = 0.0",
        "for j in range(19):",
        "    s += A[i, j]",
        "y[i] = s",
        parameters="A, y",
        over="23",
    )
    nest = nest_of(source, [A, Y])
    assert [str(d) for d in nest.dependences() if d.source is d.sink] == [
        "s1 (line 5) writes an element of s that a later instance of it writes afterwards, "
        "as part of a reduction"
    ]
    space = space_of(nest)
    assert [buffer.size for buffer in space.plan(space.as_written()).local_buffers.values()] == [1]
