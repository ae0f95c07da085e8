"""Plain loops: the normal form, the reader, the dependences, and the plan of the loops as they are written.

An input is a Python function, whose parameters are among `_INPUTS`.
"""

import random
import re

from codegen.loops.binary import llvm_text
from fuzz.mutations import with_other_number
from tensor_ir.canonical import describe
from tensor_ir.errors import WorkloadError
from tensor_ir.loops.planner import plan_loops
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.source import ALLOCATIONS, CASTS, FUNCTIONS
from tensor_ir.loops.structure import source_order
from tensor_ir.loops.tree import LoopSchedule
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tilewright_runtime.cpu.machine_code import compile_object

_INPUTS = {
    "A": [8, 8], "x": {"shape": [8], "dtype": "float64"}, "N": {"shape": [8], "dtype": "int16"},
    "M": {"shape": [8], "dtype": "bool"}, "c": 0.5, "n": 8,
}  # fmt: skip
_BODIES = (
    "for i in range(n):\n  x[i] = x[i] * c + N[i]",
    "for i in range(1, 7):\n  for j in range(i):\n   A[i, j] -= A[i - 1, j + 1] / 2",
    "s = 0\n for i in range(0, len(x), 2):\n  if M[i] and i > 1:\n   s += x[i]\n return s, n",
    "y = np.zeros(8)\n for t in range(3):\n  y[t] = x[(t + 7) % n]\n  x, y = y, x\n return y",
    "for i in range(7, 0, -1):\n  M[i] = x[i] < c\n  N[i] = max(N[i - 1], i) if c else 3",
)
_OPERAND = re.compile(r"\b[AxNM]\[[^][]*\]|\b[ijtcns]\b(?! in)|\b\d+\b")
_OPERATORS = (
    "(@ + ?)", "(? * @)", "(@ / ?)", "(@ // 2)", "(@ % ?)", "(@ ** ?)", "(-@)", "(not @)", "(@ < ?)",
    "(@ & ?)", "(@ if ? else 0)", "(@ or ?)", "(@, ?)", "@[?]", "@.shape", "A[?]", "None", "True", "1e400",
)  # fmt: skip
_CALLS = [
    f"{name}({x})" for name in sorted({*FUNCTIONS, *CASTS, *ALLOCATIONS}) for x in ("@", "@, ?")
]
WORDS = [
    "for ",
    " in range(",
    "if ",
    "else:",
    "continue",
    "return ",
    "np.",
    "math.",
    ".copy()",
    *_INPUTS,
]


def seeds() -> list[bytes]:
    return [f"def f({', '.join(_INPUTS)}):\n {body}\n".encode() for body in _BODIES]


def mutate(data: bytes, rng: random.Random) -> bytes:
    head, colon, body = data.decode(errors="replace").partition(":")
    operands = list(_OPERAND.finditer(body))
    if not operands or rng.random() < 0.2:
        return (head + colon + with_other_number(body, rng)).encode()
    chosen, template = rng.choice(operands), rng.choice(rng.choice([_OPERATORS, _CALLS]))
    new = template.replace("?", rng.choice(operands)[0]).replace("@", chosen[0])
    return (head + colon + body[: chosen.start()] + new + body[chosen.end() :]).encode()


def check(data: bytes) -> None:
    workload = Workload.parse({"loops": data.decode(errors="replace"), "inputs": _INPUTS})
    nest, target = workload.program, PRESETS["cpu:avx2"]
    assert isinstance(nest, LoopNest)
    try:
        assert Workload.parse(workload.to_json()).key == workload.key
        assert Workload.from_definition(workload.name, describe(nest)).key == workload.key
    except WorkloadError as error:
        raise AssertionError(f"an accepted workload is refused later: {error}") from error
    as_written = Schedule((), (), 1, loops=LoopSchedule(source_order(nest.body.statements)))
    assert compile_object(llvm_text(plan_loops(nest, as_written, target)), target.architecture)
