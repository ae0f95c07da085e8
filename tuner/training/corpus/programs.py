"""Draws programs with no name, by putting small steps together at random."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from tuner.training.corpus.operators import Description, size_between

OF_ONE = (
    "{} * 0.3 + 1",
    "abs({})",
    "exp(-abs({}))",
    "sqrt(abs({}))",
    "tanh({})",
    "{} ** 2",
    "relu({})",
)
OF_TWO = ("{} + {}", "{} * {}", "{} - {}", "maximum({}, {})", "{} / (abs({}) + 1)")


def any_dtype(rng: random.Random) -> Description:
    """Draws a workload's dtype, which is mostly float32."""
    return {"dtype": rng.choice(["float32"] * 4 + ["float64"])}


@dataclass
class _Pipeline:
    """A chain of stages over matrices, each of which reads the one before."""

    rng: random.Random
    rows: int
    columns: int
    inputs: dict[str, list[int]] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    last: str = "X"

    def add(self, body: str) -> None:
        """Adds a stage. In its body, `@` stands for the stage before."""
        name = f"S{len(self.lines)}"
        body = body.replace("@", self.last).replace("#", name)
        self.lines.append(f"{name}[i:{self.rows},j:{self.columns}] = {body}")
        self.last = name

    def mapped(self) -> None:
        axes, name = self.rng.choice(["ij", "i", "j"]), f"I{len(self.inputs)}"
        self.inputs[name] = [self.rows if axis == "i" else self.columns for axis in axes]
        own = self.rng.choice(OF_ONE).format("@[i,j]")
        self.add(self.rng.choice(OF_TWO).format(f"({own})", f"{name}[{','.join(axes)}]"))

    def stencil(self) -> None:
        rng = self.rng
        height, width = rng.choice([(3, 3), (3, 3), (1, 3), (3, 1), (5, 5), (2, 2), (1, 7)])
        if is_inside := rng.random() < 0.7:
            self.rows, self.columns = self.rows - height + 1, self.columns - width + 1
        read = (
            "@[i+{},j+{}]"
            if is_inside
            else rng.choice(["clamp(@[i+{}-1,j+{}-1])", "pad(@[i+{}-1,j+{}-1], 0)"])
        )
        if rng.random() < 0.35:
            self.add(
                f"{rng.choice(['sum', 'sum', 'max'])}[r:{height},s:{width}]({read.format('r', 's')})"
            )
            return
        places = [(r, s) for r in range(height) for s in range(width)]
        taps = sorted({places[0], places[-1], *rng.choices(places, k=4)})
        self.add(" + ".join(f"0.{n + 1} * {read.format(*tap)}" for n, tap in enumerate(taps)))

    def normalised(self) -> None:
        """Combines each element with a reduction of its row or its column."""
        rng = self.rng
        term = rng.choice(["{}", "abs({})", "{} ** 2"]).format(
            rng.choice(["@[i,k]", "@[i,k]", "@[k,j]"])
        )
        self.add(rng.choice(OF_TWO).format("@[i,j]", f"{rng.choice(['mean', 'max'])}[k]({term})"))

    def scanned(self) -> None:
        earlier = self.rng.choice(["pad(#[i,j-1], 0)", "pad(#[i-1,j], 0)"])
        self.add(
            self.rng.choice(["{} + @[i,j]", "0.8 * {} + @[i,j]", "maximum({}, @[i,j])"]).format(
                earlier
            )
        )

    def transposed(self) -> None:
        self.rows, self.columns = self.columns, self.rows
        self.add("@[j,i]")

    def resampled(self) -> None:
        if self.rng.random() < 0.5:
            self.rows, self.columns = self.rows // 2, self.columns // 2
            self.add("@[2*i,2*j] + @[2*i+1,2*j+1] - @[2*i,2*j+1]")
        else:
            self.rows, self.columns = 2 * self.rows - 1, 2 * self.columns - 1
            self.add("@[i//2,j//2] * 0.75 + @[(i+1)//2,(j+1)//2] * 0.25")


_STEPS: dict[Callable[[_Pipeline], None], float] = {
    _Pipeline.mapped: 5, _Pipeline.stencil: 5, _Pipeline.normalised: 4, _Pipeline.scanned: 1,
    _Pipeline.transposed: 0.5, _Pipeline.resampled: 1.5,
}  # fmt: skip


def pipeline(rng: random.Random) -> Description:
    """Draws one to five steps over a matrix, which memory mostly bounds. Some end in a reduction."""
    chain = _Pipeline(rng, size_between(rng, 40, 5000), size_between(rng, 100, 20000))
    chain.inputs["X"] = [chain.rows, chain.columns]
    for step in rng.choices(
        list(_STEPS), list(_STEPS.values()), k=rng.choice([1, 1, 2, 2, 3, 4, 5])
    ):
        step(chain)
    element = f"{chain.last}[i,j]"
    ending = rng.choice([
        *[[]] * 8, [f"Y[i] = sum[j]({element})"], [f"Y[j] = max[i]({element})"],
        [f"Y[i] = argmax[j]({element})"], [f"Y[i,j] = cast({element} * 40, int8)"],
    ])  # fmt: skip
    return {"program": chain.lines + ending, "inputs": chain.inputs} | any_dtype(rng)


def pairs(rng: random.Random) -> Description:
    """Draws a reduction over each pair of two sets of points, and at times one over a point's pairs."""
    m, n, k = size_between(rng, 60, 9000), size_between(rng, 30, 2000), size_between(rng, 2, 400)
    is_one_set, is_transposed = rng.random() < 0.35, rng.random() < 0.35
    other = "P" if is_one_set else "Q"
    p, q = ("P[k,i]", f"{other}[k,j]") if is_transposed else ("P[i,k]", f"{other}[j,k]")
    body = rng.choice([
        "sum[k](({0} - {1}) ** 2)", "sum[k]({0} * {1})", "max[k](abs({0} - {1}))", "max[k]({0} + {1})",
        "sum[k](abs({0}) * abs({1}))", "exp(-sum[k](abs({0} - {1})))",
    ]).format(p, q)  # fmt: skip
    ending = rng.choice([
        *[[]] * 3, ["Y[i] = min[j](D[i,j])"], ["Y[i] = argmax[j](D[i,j])"],
        ["Y[i] = sum[j](rsqrt(abs(D[i,j]) + 1))"],
    ])  # fmt: skip
    sets = {"P": m} if is_one_set else {"P": m, "Q": n}
    inputs = {name: [k, count] if is_transposed else [count, k] for name, count in sets.items()}
    return {"program": [f"D[i,j] = {body}", *ending], "inputs": inputs} | any_dtype(rng)


def products(rng: random.Random) -> Description:
    """Draws several products in one program, or one with more than two plain factors."""
    m, a, b, c = (size_between(rng, 24, 1200) for _ in range(4))
    inputs = {"X": [m, a], "U": [a, b], "V": [a, b], "W": [b, c], "Z": [m, b], "g": [a]}
    lines = rng.choice([
        ["H[i,h] = tanh(sum[k](X[i,k] * U[k,h]))", "Y[i,j] = sum[h](H[i,h] * W[h,j])"],
        ["Y[i,h] = relu(sum[k](X[i,k] * U[k,h])) * sum[k](X[i,k] * V[k,h])"],
        ["H[i,h] = sum[k](X[i,k] * U[k,h]) * Z[i,h]", "Y[i,j] = sum[h](H[i,h] * W[h,j])"],
        ["Y[i,h] = sum[k](abs(X[i,k]) * g[k] * U[k,h])"],
        ["Y[h] = sum[i,k](Z[i,h] * X[i,k] * U[k,h])"],
        ["Y[k,j] = sum[i,h](X[i,k] * Z[i,h] * W[h,j])"],
        ["Y[p,q] = sum[i]((X[i,p] * g[p]) * (X[i,q] * g[q]))"],
        ["S[i,h] = sum[k](X[i,k] * U[k,h])", "Y[i] = log(sum[h](exp(S[i,h] - max[p](S[i,p]))))"],
    ])  # fmt: skip
    inputs = {name: shape for name, shape in inputs.items() if f"{name}[" in "".join(lines)}
    constants = [name for name in "UVW" if name in inputs] if rng.random() < 0.5 else []
    return {"program": lines, "inputs": inputs, "constants": constants} | any_dtype(rng)


def window(rng: random.Random) -> Description:
    """Draws a long window over signals or an image, with weights or without."""
    n, taps, rows = (
        size_between(rng, 2000, 900_000),
        size_between(rng, 8, 500),
        size_between(rng, 2, 900),
    )
    side, stride, planes = rng.randint(5, 15), rng.choice([1, 2, 3]), rng.randint(2, 4)
    reducer, width = rng.choice(["sum", "min"]), n // 100 + 200
    return any_dtype(rng) | rng.choice([
        {"program": f"Y[t:{n}] = sum[k](X[{stride}*t+k] * W[k])",
         "inputs": {"X": [stride * n + taps], "W": [taps]}},
        {"program": f"Y[t:{n}] = sum[k](X[t+k,0] * W[k,1] + X[t+k,1] * W[k,0])",
         "inputs": {"X": [n + taps, planes], "W": [taps, 2]}},
        {"program": f"Y[k:{taps}] = sum[t](X[t+k] * W[t])", "inputs": {"X": [n + taps], "W": [n]}},
        {"program": f"Y[i,t:{width}] = {reducer}[k:{taps}](abs(X[i,t+k]))",
         "inputs": {"X": [rows, width + taps]}},
        {"program": f"Y[y:{rows},x:{width}] = {reducer}[r:{side},s:{side}](X[y+r,x+s])",
         "inputs": {"X": [rows + side, width + side]}},
        {"program": f"Y[y:{rows},x:{width}] = sum[r,s](clamp(X[y+r-2,x+s-2]) * W[r,s])",
         "inputs": {"X": [rows, width], "W": [side, side]}},
    ])  # fmt: skip


def short_axes(rng: random.Random) -> Description:
    """Draws work on many small things: points, colours, pairs, blocks or the cells of a volume."""
    n, d, e = (
        size_between(rng, 5000, 900_000),
        rng.choice([2, 3, 3, 4, 6]),
        rng.choice([2, 3, 4, 8]),
    )
    volume = [size_between(rng, 30, 260) for _ in range(3)]
    inside = ",".join(f"{axis}:{size - 2}" for axis, size in zip("zyx", volume, strict=True))
    rows, half = size_between(rng, 500, 30000), size_between(rng, 8, 100)
    return any_dtype(rng) | rng.choice([
        {"program": "Y[n,i] = sum[k](X[n,k] * M[i,k])", "inputs": {"X": [n, d], "M": [e, d]}},
        {"program": "Y[n,i] = sum[k](X[n,i,k] * V[n,k])", "inputs": {"X": [n, e, d], "V": [n, d]}},
        {"program": "Y[n,k] = X[n,k] * rsqrt(sum[p](X[n,p] ** 2))", "inputs": {"X": [n, d]}},
        {"program": "Y[k,n] = X[n,k] * g[k]", "inputs": {"X": [n, d], "g": [d]}},
        {"program": "Y[n,k] = abs(X[k,n])", "inputs": {"X": [d, n]}},
        {"program": f"Y[i,j:{2 * half}] = X[i,j//2*2] - X[i,j//2*2+1] * g[j]",
         "inputs": {"X": [rows, 2 * half], "g": [2 * half]}},
        {"program": f"Y[{inside}] = X[z,y+1,x+1] - X[z+2,y+1,x+1] + X[z+1,y,x+2] * X[z+1,y+2,x]",
         "inputs": {"X": volume}},
    ])  # fmt: skip


def contraction(rng: random.Random) -> Description:
    """Draws a product of two tensors of rank 3 or 4, with their axes in any order."""
    left, right, summed = (letters[: rng.randint(1, 2)] for letters in ("ab", "cd", "kl"))
    first, second, result = (
        "".join(rng.sample(axes, len(axes)))
        for axes in (left + summed, right + summed, left + right)
    )
    sizes = {axis: size_between(rng, 8, 90) for axis in left + right + summed}
    return {"op": "einsum", "equation": f"{first},{second}->{result}", "sizes": sizes}
