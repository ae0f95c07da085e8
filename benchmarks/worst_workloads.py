"""The workloads that cost the most to parse, plan and compile, while staying within the limits.

Each pushes one thing that could multiply to its limit, on tensors too small to matter.
`python -m benchmarks.bounded_work` measures them.
"""

from typing import Any

from tensor_ir import limits

_LENGTH = 60  # of the vectors; it has many divisors, so the rewrites find axes to split


def chain(body: str, stages: int = limits.STAGES) -> dict[str, Any]:
    """Stages over one axis `i`. In `body`, `@` is the stage before and `$` the one before that."""
    names = ["X", "X", *(f"S{number}" for number in range(stages))]
    lines = [
        f"{name}[i:{_LENGTH}] = {body.replace('@', last).replace('$', earlier)}"
        for earlier, last, name in zip(names, names[1:], names[2:], strict=False)
    ]
    return {"program": lines, "inputs": {"X": [_LENGTH]}}


def nested(template: str, depth: int) -> dict[str, Any]:
    """One stage, in which `@` of the template holds the template again."""
    body = "X[i]"
    for _ in range(depth):
        body = template.replace("@", body)
    return {"program": [f"Y[i:{_LENGTH}] = {body}"], "inputs": {"X": [_LENGTH]}}


def balanced_sum(terms: list[str]) -> str:
    """The sum as a shallow tree, which holds many more terms than the limit on nesting."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return f"({balanced_sum(terms[:half])}+{balanced_sum(terms[half:])})"


def _longest_line() -> dict[str, Any]:
    terms = [f"X[i+{number}]" for number in range(5400)]
    return {"program": [f"Y[i:8] = {balanced_sum(terms)}"], "inputs": {"X": [len(terms) + 8]}}


def _most_inputs() -> dict[str, Any]:
    names = [f"X{number}" for number in range(limits.INPUTS)]
    product = "*".join(f"{name}[i,k]" for name in names)
    return {"program": [f"Y[i] = sum[k]({product})"], "inputs": {name: [9, 17] for name in names}}


def _most_axes() -> dict[str, Any]:
    own = [f"a{number}" for number in range(limits.RANK)]
    reduced = [f"r{number}" for number in range(limits.AXES - limits.RANK)]
    mixed = [axis for pair in zip(reduced, own[::2], strict=True) for axis in pair]
    body = f"sum[{','.join(reduced)}](A[{','.join(reversed(own))}] * B[{','.join(mixed)}])"
    shape = [2] * limits.RANK
    return {"program": [f"Y[{','.join(own)}] = {body}"], "inputs": {"A": shape, "B": shape}}


def _transposes(stages: int) -> dict[str, Any]:
    axes = [f"a{number}" for number in range(limits.RANK)]
    own, turned = ",".join(axes), ",".join([*axes[1:], axes[0]])
    names = ["X", *(f"S{number}" for number in range(stages))]
    lines = [f"{names[n + 1]}[{own}] = {names[n]}[{turned}] + 1" for n in range(stages)]
    return {"program": lines, "inputs": {"X": [2] * limits.RANK}}


def _most_outputs() -> dict[str, Any]:
    lines = [f"S{number}[i] = X[i] + {number}" for number in range(limits.STAGES)]
    return {"program": lines, "inputs": {"X": [_LENGTH]}}


def _longest_recurrent_sum() -> dict[str, Any]:
    width = limits.RECURRENT_TERMS
    line = "H[t,i] = tanh(sum[j](pad(H[t-1,j], 0) * W[j,i]) + X[t,i])"
    return {"program": [line], "inputs": {"W": [width, width], "X": [4, width]}}


WORST: dict[str, dict[str, Any]] = {
    "chain": chain("@[i] * 0.5 + 1"),
    "diamonds": chain("(@[i] + $[i]) * 0.5"),
    "shuffles": chain("@[(i % 3) * 20 + i // 3] + 1"),
    "rotations": chain("@[(7 * i + 1) % 60] + 1"),
    "padded_stencils": chain("(pad(@[i-1], 0) + pad(@[i+1], 0)) * 0.5"),
    "clamped_halvings": chain("(clamp(@[2*i]) + clamp(@[2*i+1])) * 0.5"),
    "reductions": chain("@[i] - mean[j](@[j])", limits.STAGES // 2),
    "deep_stages": chain("@[i]" + "+1" * 110),
    "deep_functions": nested("tanh(@)", limits.NESTING - 4),
    "deep_powers": nested("(@) ** 1.5", limits.NESTING - 4),
    "range_tests": nested("where(0 < @ < 2, 1, 0)", 8),
    "longest_line": _longest_line(),
    "most_inputs": _most_inputs(),
    "most_outputs": _most_outputs(),
    "most_axes": _most_axes(),
    "transposes": _transposes(limits.STAGES),
    "longest_recurrent_sum": _longest_recurrent_sum(),
}
