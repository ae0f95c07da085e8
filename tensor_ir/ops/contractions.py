"""Products, and other ops that only combine and permute axes."""

import re
from typing import Any

from tensor_ir import limits
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import flag, listed, record, whole_number
from tensor_ir.ops.activations import activated


def matmul(
    m: object, n: object, k: object,
    batch: object = None, trans_a: object = False, trans_b: object = False,
) -> dict[str, Any]:  # fmt: skip
    sizes = {"i": whole_number("m", m), "j": whole_number("n", n), "k": whole_number("k", k)}
    lead = ""
    if batch is not None:
        lead, sizes["b"] = "b", whole_number("batch", batch)
    left = "ki" if flag("trans_a", trans_a) else "ik"
    right = "jk" if flag("trans_b", trans_b) else "kj"
    return einsum(f"{lead}{left},{lead}{right}->{lead}ij", sizes)


def dense(m: object, n: object, k: object, activation: object = None) -> dict[str, Any]:
    rows, columns, depth = whole_number("m", m), whole_number("n", n), whole_number("k", k)
    return {
        "program": activated("i,j", "i,j", "sum[k](X[i,k] * W[k,j]) + bias[j]", activation),
        "inputs": {"X": [rows, depth], "W": [depth, columns], "bias": [columns]},
        "constants": ["W", "bias"],
    }


def einsum(equation: object, sizes: object) -> dict[str, Any]:
    compact = "".join(equation.split()) if isinstance(equation, str) else ""
    if len(compact) > 1000 or not re.fullmatch(r"[a-zA-Z,]*[a-zA-Z],*(->[a-zA-Z]*)?", compact):
        raise WorkloadError(
            f"equation must be letters, commas and one ->, like 'ik,kj->ij', not {shown(equation)}"
        )
    left, arrow, result = compact.partition("->")
    operands = left.split(",")
    letters = list(dict.fromkeys(left.replace(",", "")))
    if not arrow:  # as in NumPy: the letters that appear once, in alphabetical order
        result = "".join(sorted(letter for letter in letters if left.count(letter) == 1))
    for letter in result:
        if letter not in letters or result.count(letter) > 1:
            raise WorkloadError(f"{letter} must appear in an operand, and only once in the result")
    if len(operands) > 24:
        raise WorkloadError(f"the equation has {len(operands)} operands; the limit is 24")
    given = record("sizes", sizes, letters)
    extents = {letter: whole_number(f"the size of {letter}", given[letter]) for letter in letters}

    def element(name: str, axes: str) -> str:
        # A capital letter could clash with the name of a scalar operand.
        names = [f"{letter}_" if letter.isupper() else letter for letter in axes]
        return f"{name}[{','.join(names)}]" if axes else name

    *names, output = (chr(ord("A") + number) for number in range(len(operands) + 1))
    value = " * ".join(map(element, names, operands))
    if summed := "".join(letter for letter in letters if letter not in result):
        value = f"{element('sum', summed)}({value})"
    shapes = ([extents[letter] for letter in operand] for operand in operands)
    return {
        "program": [f"{element(output, result)} = {value}"],
        "inputs": dict(zip(names, shapes, strict=True)),
    }


def transpose(shape: object, perm: object = None) -> dict[str, Any]:
    """Dimension `n` of the result is dimension `perm[n]` of the input; reversed by default."""
    sizes = listed("shape", shape)
    if not 1 <= len(sizes) <= limits.RANK:
        raise WorkloadError(f"shape must have from 1 to {limits.RANK} sizes, not {len(sizes)}")
    own = list(range(len(sizes)))
    order = (
        own[::-1] if perm is None else [whole_number("perm", n, 0) for n in listed("perm", perm)]
    )
    if sorted(order) != own:
        raise WorkloadError(f"perm must list each of {own} once, not {shown(perm)}")
    left, right = (",".join(f"i{n}" for n in axes) for axes in (order, own))
    return {"program": [f"T[{left}] = A[{right}]"], "inputs": {"A": sizes}}
