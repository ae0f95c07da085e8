import numpy as np
import pytest

from tensor_ir import limits
from tensor_ir.errors import WorkloadError
from tensor_ir.workload import Workload
from tests.building import kernel_for, program

SHAPES = {"A": [4, 6], "B": [5, 3]}


def refusal(text):
    with pytest.raises(WorkloadError) as caught:
        Workload.parse({"program": text, "inputs": SHAPES})
    return str(caught.value)


def test_an_error_gives_the_line_a_caret_the_rule_and_the_way_out():
    assert refusal("# a product\nC[i,j] = sum[k](A[i,k] * B[k,j])").splitlines() == [
        "line 2: axis k has extent 6 in A but 5 in B; fix the shapes, or state it as k:5",
        "  C[i,j] = sum[k](A[i,k] * B[k,j])",
        "                             ^",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no stage"),
        (7, "string or a list of lines"),
        ("C[i,j] = A[i,j] +", "invalid syntax"),
        ("C[i,j] += A[i,j]", "one assignment"),
        ("import os", "one assignment"),
        ("a = 1; b = 2", "one stage per line"),
        ("C.x = 1", "the left side is a name"),
        ("A[i,j] = B[i,j]", "A is already defined"),
        ("C[i,i] = A[i,i]", "axis i is already in use"),
        ("C[i] = sum[i](A[i,0])", "axis i is already in use"),
        ("C[i+1] = A[i,0]", "expected an axis name"),
        ("C[i:0] = 1", "whole number from 1"),
        ("C[i:-3] = 1", "whole number from 1"),
        ("C[i:2.5] = 1", "whole number from 1"),
        ("C[i] = A[i+1,0]", "state its extent"),
        ("C[i] = A[i,j]", "j is not an axis here"),
        ("C[i] = A[i]", "takes 2 indices, not 1"),
        ("C[i] = A[i][0]", "write A[i,j], not A[i][j]"),
        ("C[i] = AA[i,0]", "did you mean A?"),
        ("C[i:4] = A", "index it"),
        ("C[i:4] = A[i+1,0]", "runs from 1 to 4, but A has 0 to 3"),
        ("C[i:4] = where(i > 0, A[i-1,0], 0)", "use pad("),
        ("C[i:2] = A[i*i,0]", "sum of axes times whole numbers"),
        ("C[i:2] = A[i//0,0]", "divided by zero"),
        ("C[i:2] = clamp(A[B[i,0],0])", "cannot depend on a tensor's values"),
        ("C[i] = expp(A[i,0])", "did you mean exp?"),
        ("C[i] = __import__('os')", "indexes no dimension"),
        ("C = __import__('os').system('x')", "not part of the language"),
        ("C = 'text'", "not part of the language"),
        ("C[i] = exp(A[i,0], 2)", "exp takes 1"),
        ("C[i] = max(A[i,0], 2)", "maximum(a, b)"),
        ("C[i] = prod[k](A[i,k])", "prod is no reduction"),
        ("C[i] = 2 ** A[i,0]", "exponent must be a finite constant"),
        ("C[i] = A[i,0] // 2", "floor(a / b)"),
        ("C[i] = A[i,0] > 2", "belongs in where"),
        ("C[i] = where(A[i,0], 1, 2)", "expected a comparison"),
        ("C[i] = pad(A[i,0], B[0,0])", "fills with a constant"),
        ("C[i] = pad(A[i,0] + 1, 0)", "take one read"),
        ("C = 0 / 0", "not a number"),
        ("C = 1" + "0" * 400, "too large"),
        ("C = 1\0", "line 1"),
        ("C = '\ud800'", "line 1"),
        ("C[i,j] = A[i,j]", "input B is never read"),
        ("C = " + "(" * 5000 + "1" + ")" * 5000, "nested more than"),
        ("C = " + "-" * 20_000 + "1", "nested more than"),
        ("C = 1" + "+1" * 20_000, "nested more than"),
        ("C = where(" + "1 < 2 and " * 2000 + "1 < 2, 1, 2)", "nested more than"),
        ("C = 1" + " " * limits.PROGRAM_CHARACTERS, "characters; the limit"),
        ([f"s{n} = 1" for n in range(limits.STAGES + 1)], "stages; the limit"),
        (f"C[{','.join(f'a{n}:1' for n in range(17))}] = 1", "rank 17"),
        ("C = sum[i:2000000000,j:2000000000](1)", "steps; the limit"),
        ("C[i:1000000,j:1000000] = A[0,0] + B[0,0]", "the limit is 2**40"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_refusals_name_the_cause(text, cause):
    message = refusal(text)
    assert cause in message
    assert len(message) < 600


def test_the_deepest_allowed_program_runs():
    workload = program("Y[i] = X[i]" + " + X[i]" * (limits.NESTING - 4), X=[3])
    assert kernel_for(workload)(np.ones(3, np.float32)).tolist() == [limits.NESTING - 3] * 3


X = np.array([3, -1, 4, -1.5, 5, 9], np.float32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Y[i:3] = X[i]", X[:3]),
        ("Y[i:6] = X[5 - i]", X[::-1]),
        ("Y[i:6] = X[(i - 2) % 6]", np.roll(X, 2)),
        ("Y[i:6] = pad(X[(i - 3) // 2], -inf)", [-np.inf] * 3 + [3, 3, -1]),
        ("Y[i:6] = X[i - i // 2 * 2]", [3, -1] * 3),
        ("Y[i:8] = clamp(X[i - 1])", [3, *X, 9]),
        ("Y[i] = X[i] * (2 * i - 1) + i % -4", X * (2 * np.arange(6) - 1) + np.arange(6) % -4),
        (
            "Y[i] = where(1 <= i < 4 and not X[i] > 0 or i == 5, X[i], pi)",
            [np.pi, -1, np.pi, -1.5, np.pi, 9],
        ),
        ("Y[i] = X[i] - mean[j](X[j])", X - X.mean()),
        ("Y = max[i](X[i] - sum[r:2](min[j](X[j] * r)))", 10.5),
        ("Y[i:2] = sum[r:3](X[i])", 3 * X[:2]),
        ("Y[i] = floor(49 * X[i] / 49)", np.floor(X)),
    ],
)
def test_meaning(text, expected):
    np.testing.assert_allclose(kernel_for(program(text, X=[6]))(X), expected, atol=1e-6)


def test_outputs_are_the_unread_stages_unless_listed():
    description = {
        "program": ["a[i] = X[i] + 1", "b[i] = a[i] * 2", "c = sum[i](a[i])"],
        "inputs": {"X": [6]},
    }
    assert [tensor.name for tensor in Workload.parse(description).outputs] == ["b", "c"]
    total, shifted = kernel_for(description | {"outputs": {"c": "float64", "a": "float32"}})(X)
    assert (total.dtype, total) == (np.float64, (X + 1).sum())
    np.testing.assert_array_equal(shifted, X + 1)
