"""Draws programs with no name over tensors of up to four axes, whose sizes differ by orders of magnitude."""

import math
import random
from collections.abc import Iterable

from tuner.training.corpus.operators import Description, size_between
from tuner.training.corpus.programs import OF_ONE, OF_TWO, any_dtype

_SHORTEST_AXIS = 2


def _sizes(rng: random.Random, axes: Iterable[str], least: float, most: float) -> dict[str, int]:
    """Draws how many points there are, and shares them out unevenly among the axes."""
    points = math.exp(rng.uniform(math.log(least), math.log(most)))
    shares = {axis: rng.uniform(0.15, 1) for axis in axes}
    unit, whole = rng.choice([1, 1, 4, 16]), sum(shares.values())
    sizes = {axis: max(_SHORTEST_AXIS, int(points ** (s / whole))) for axis, s in shares.items()}
    return {axis: size // unit * unit or size for axis, size in sizes.items()}


def _element(name: str, indices: Iterable[str]) -> str:
    return f"{name}[{','.join(indices)}]"


def _head(name: str, sizes: dict[str, int]) -> str:
    return _element(name, [f"{axis}:{size}" for axis, size in sizes.items()])


def moments(rng: random.Random) -> Description:
    """Draws one or two statistics along some axes, and mostly a last stage that applies them."""
    axes = "abcd"[: rng.choice([2, 2, 2, 3, 3, 4])]
    sizes = _sizes(rng, axes, 4e5, 9e6)
    reduced = sorted(rng.sample(axes, rng.randint(1, len(axes) - 1)))
    kept = [axis for axis in axes if axis not in reduced]
    x, first, second = _element("X", axes), _element("M", kept), _element("V", kept)
    spread, applied = rng.choice([
        (f"({x} - {first}) ** 2", f"({x} - {first}) * rsqrt({second} + 0.001)"),
        (f"abs({x} - {first})", f"({x} - {first}) / ({second} + 1)"),
        (f"exp({x} - {first})", f"{x} - {first} - log({second})"),
        (f"{x} * {x}", f"relu({x} * {first} + {second})"),
    ])  # fmt: skip
    over = ",".join(reduced)
    lines = [
        f"{first} = {'max' if 'exp' in spread else 'mean'}[{over}]({x})",
        f"{second} = mean[{over}]({spread})",
        f"{_element('Y', axes)} = {applied}",
    ]
    scaled = [lines[0], f"{_element('Y', axes)} = {x} * tanh({first})"]
    program = rng.choice([lines, lines, lines, lines[:2], scaled])
    return {"program": program, "inputs": {"X": list(sizes.values())}} | any_dtype(rng)


def several_results(rng: random.Random) -> Description:
    """Draws two or three element-wise results, which read the same inputs and each other."""
    sizes = _sizes(rng, rng.choice(["a", "ab"]), 1e5, 3e6)
    names, results, lines = ["X", "U", "V"], ["P", "Q", "R"][: rng.randint(2, 3)], []
    for result in results:
        one, other = (_element(name, sizes) for name in (names[-1], rng.choice(names[:-1])))
        body = rng.choice(OF_TWO).format(f"({rng.choice(OF_ONE).format(one)})", other)
        lines.append(f"{_element(result, sizes)} = {body}")
        names.append(result)
    inputs = {name: list(sizes.values()) for name in "XUV" if f"{name}[" in "".join(lines)}
    return {"program": lines, "inputs": inputs, "outputs": results} | any_dtype(rng)


def rearranged(rng: random.Random) -> Description:
    """Draws a result whose reads flip, repeat, tile, thin out, split or swap its axes."""
    sizes = _sizes(rng, "abc"[: rng.randint(2, 3)], 3e5, 5e6)
    factors = {axis: rng.choice([2, 2, 3, 4, 10]) for axis in sizes}
    sizes = {axis: max(size // factors[axis], 1) * factors[axis] for axis, size in sizes.items()}
    inputs, reads = {}, []
    for name in "XU"[: rng.randint(1, 2)]:
        dimensions = []
        for axis, size in sizes.items():
            n = factors[axis]
            repeated, tiled = (f"{axis}//{n}", size // n), (f"{axis}%{n}", n)
            dimensions += rng.choice([
                *[[(axis, size)]] * 6, [(f"{size - 1}-{axis}", size)], [repeated], [repeated], [tiled],
                [tiled, repeated], [(f"2*{axis}", 2 * size)],
            ])  # fmt: skip
        if rng.random() < 0.3:
            rng.shuffle(dimensions)
        inputs[name] = [size for _, size in dimensions]
        reads.append(_element(name, [index for index, _ in dimensions]))
    program = f"{_head('Y', sizes)} = {' * '.join(reads)} + 1"
    return {"program": program, "inputs": inputs} | any_dtype(rng)


def volume(rng: random.Random) -> Description:
    """Draws a stencil of a few taps over three axes."""
    sizes, reach = _sizes(rng, "abc", 3e5, 5e6), rng.choice([2, 2, 2, 4])
    taps = sorted({tuple(rng.randint(0, reach) for _ in sizes) for _ in range(rng.randint(3, 12))})
    reads = (_element("X", map("{}+{}".format, sizes, tap)) for tap in taps)
    body = " + ".join(f"0.{n + 1} * {read}" for n, read in enumerate(reads))
    inputs = {"X": [size + reach for size in sizes.values()]}
    return {"program": f"{_head('Y', sizes)} = {body}", "inputs": inputs} | any_dtype(rng)


def uneven_product(rng: random.Random) -> Description:
    """Draws a sum of products in any layout. It may have a batch, a sliding factor or a third one."""
    batch, summed = rng.choice(["", "", "b"]), rng.choice(["k", "k", "kl"])
    sizes = _sizes(rng, f"{batch}ij{summed}", 2e6, 2e8)
    inputs, reads = {}, []
    factors = {"X": "i" + summed, "U": "j" + summed}
    if rng.random() < 0.25:
        factors |= {"U": "j" + summed[0], "V": summed[-1] + rng.choice("ij")}
    for name, own in factors.items():
        axes = [*batch, *rng.sample(own, len(own))]
        dimensions = [(axis, sizes[axis]) for axis in axes]
        if batch and name == "U" and rng.random() < 0.4:  # it slides along the batch
            dimensions = [d for d in dimensions if d[0] not in "bj"]
            dimensions.append(("b+j", sizes["b"] + sizes["j"]))
        inputs[name] = [size for _, size in dimensions]
        reads.append(_element(name, [index for index, _ in dimensions]))
    result = {axis: sizes[axis] for axis in f"{batch}ij"}
    total = f"sum[{','.join(summed)}]({' * '.join(reads)})"
    body = rng.choice(["{}", "{}", "{}", "tanh({})", "{} * 0.1"]).format(total)
    return {"program": f"{_head('Y', result)} = {body}", "inputs": inputs} | any_dtype(rng)


def self_product(rng: random.Random) -> Description:
    """Draws the products of all pairs of a matrix's rows or columns, which may be scaled first."""
    count, length = size_between(rng, 20, 700), size_between(rng, 50, 6000)
    by_columns = rng.random() < 0.6
    element = "X[k,{0}]" if by_columns else "X[{0},k]"
    factor = rng.choice([element, f"({element} / M[{{0}}])", f"({element} - M[{{0}}])"])
    lines = [f"M[i] = max[k](abs({element.format('i')}))"] if "M" in factor else []
    lines.append(f"Y[i,j] = mean[k]({factor.format('i')} * {factor.format('j')})")
    shape = [length, count] if by_columns else [count, length]
    return {"program": lines, "inputs": {"X": shape}} | any_dtype(rng)
