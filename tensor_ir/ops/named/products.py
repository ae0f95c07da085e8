"""The named ops for products, and for others that only combine and permute axes."""

import re
from collections.abc import Hashable

from tensor_ir import limits
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.expression import Axis
from tensor_ir.fields import flag, listed, record, whole_number
from tensor_ir.language.dims import size_or_range
from tensor_ir.ops import contractions, views
from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.named.builder import NamedScope, ProgramBuilder, place_of

_MOST_EQUATION_CHARACTERS = 1000
_MOST_OPERANDS = 24  # they and the result are named by capital letters


def matmul(
    m: object, n: object, k: object,
    batch: object = None, trans_a: object = False, trans_b: object = False,
) -> ProgramBuilder:  # fmt: skip
    """Builds `C[i,j] = sum[k](A[i,k] * B[k,j])`, with a leading axis `b` if there is a batch."""
    sizes = {"i": size_or_range("m", m), "j": size_or_range("n", n), "k": size_or_range("k", k)}
    lead = ""
    if batch is not None:
        lead, sizes["b"] = "b", size_or_range("batch", batch)
    left = "ki" if flag("trans_a", trans_a) else "ik"
    right = "jk" if flag("trans_b", trans_b) else "kj"
    return einsum(f"{lead}{left},{lead}{right}->{lead}ij", sizes)


def dense(m: object, n: object, k: object, activation: object = None) -> ProgramBuilder:
    """Builds `Y = activation(X @ W + bias)`, with constant weights and bias."""
    rows, columns, depth = size_or_range("m", m), whole_number("n", n), whole_number("k", k)
    program = ProgramBuilder()
    x = program.input("X", [rows, depth])
    weights = program.input("W", [depth, columns], is_constant=True)
    bias = program.input("bias", [columns], is_constant=True)
    axes = Axis("i", rows), Axis("j", columns)
    i, j = place_of(axes)
    contraction = Contraction(["ik", "kj"], "ij", {"i": rows, "k": depth, "j": columns})
    product = contractions.einsum(NamedScope(["k"]), contraction, [x, weights], [i, j])
    program.activated(axes, product + bias.read([j]), activation)
    return program


def einsum(equation: object, sizes: object) -> ProgramBuilder:
    """Builds NumPy's einsum of the inputs A, B and so on. The result takes the next letter."""
    contraction, program = _contraction(equation, sizes), ProgramBuilder()
    *names, output = (chr(ord("A") + number) for number in range(len(contraction.terms) + 1))
    operands = [
        program.input(name, contraction.shape_of(letters))
        for name, letters in zip(names, contraction.terms, strict=True)
    ]
    axes = [Axis(_axis_name(letter), contraction.sizes[letter]) for letter in contraction.result]
    scope = NamedScope([_axis_name(letter) for letter in contraction.summed])
    program.stage(output, axes, contractions.einsum(scope, contraction, operands, place_of(axes)))
    return program


def transpose(shape: object, perm: object = None) -> ProgramBuilder:
    """Builds T, whose dimension `n` is dimension `perm[n]` of A. By default they are reversed."""
    given = listed("shape", shape)
    if not 1 <= len(given) <= limits.RANK:
        raise WorkloadError(f"shape must have from 1 to {limits.RANK} sizes, not {len(given)}")
    own = list(range(len(given)))
    order = (
        own[::-1] if perm is None else [whole_number("perm", n, 0) for n in listed("perm", perm)]
    )
    if sorted(order) != own:
        raise WorkloadError(f"perm must list each of {own} once, not {shown(perm)}")
    program = ProgramBuilder()
    x = program.input(
        "A", [size_or_range(f"n{d}", n, "each size of A") for d, n in enumerate(given)]
    )
    axes = [Axis(f"i{dimension}", x.shape[dimension]) for dimension in order]
    program.stage("T", axes, views.transpose(x, order, place_of(axes)))
    return program


def _contraction(equation: object, sizes: object) -> Contraction:
    """Checks an equation like `ik,kj->ij`, and the sizes of its letters."""
    compact = "".join(equation.split()) if isinstance(equation, str) else ""
    if len(compact) > _MOST_EQUATION_CHARACTERS or not re.fullmatch(
        r"[a-zA-Z,]*[a-zA-Z],*(->[a-zA-Z]*)?", compact
    ):
        raise WorkloadError(
            f"equation must be letters, commas and one ->, like 'ik,kj->ij', not {shown(equation)}"
        )
    left, arrow, result = compact.partition("->")
    terms = left.split(",")
    letters = list(dict.fromkeys(left.replace(",", "")))
    if not arrow:
        result = contractions.implicit_result(left)
    for letter in result:
        if letter not in letters or result.count(letter) > 1:
            raise WorkloadError(f"{letter} must appear in an operand, and only once in the result")
    if len(terms) > _MOST_OPERANDS:
        raise WorkloadError(
            f"the equation has {len(terms)} operands; the limit is {_MOST_OPERANDS}"
        )
    given = record("sizes", sizes, letters)
    return Contraction(
        terms,
        result,
        {x: size_or_range(_axis_name(x), given[x], f"the size of {x}") for x in letters},
    )


def _axis_name(letter: Hashable) -> str:
    """Names a letter's axis. A capital letter alone could clash with the name of a scalar operand."""
    name = str(letter)
    return f"{name}_" if name.isupper() else name
