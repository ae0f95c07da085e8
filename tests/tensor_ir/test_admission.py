"""Stages that operators build get the same treatment as text, and print as text that means the same."""

import math
from functools import reduce

import pytest

from tensor_ir import limits
from tensor_ir.errors import WorkloadError
from tensor_ir.expression import Axis, Const, Read, Reduce
from tensor_ir.index import Index
from tensor_ir.language import admission
from tensor_ir.language.parser import parse_program
from tensor_ir.ops.formulas import exp, sqrt
from tensor_ir.program import Stage
from tensor_ir.workload import Workload
from tests.random_programs import random_workload

i, k = Index.of("i"), Index.of("k")
x = Read("X", (i,))
IMAGE = {"c": 4, "h": 9, "w": 8, "r": 3, "s": 3}


def built(*bodies):
    """A workload with a stage over `i` for each body, and an input X of that length."""
    stages = [Stage(f"S{n}", (Axis("i", 8),), body) for n, body in enumerate(bodies)]
    return Workload.from_stages(stages, {"inputs": {"X": [8]}})


def summed(extents, body):
    return Reduce("sum", tuple(Axis(f"k{n}", size) for n, size in enumerate(extents)), body)


def doubled(body, times):
    return reduce(lambda half, _: half + half, range(times), body)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (0.5 * x * (1 + exp(x / sqrt(2))), "0.5 * X[i] * (1 + exp(X[i] / sqrt(2)))"),
        (x - (x - 1) - x / (2 * x), "X[i] - (X[i] - 1) - X[i] / (2 * X[i])"),
        ((-x) ** -2 + -(x**2), "(-X[i]) ** (-2) + -X[i] ** 2"),
        ((x**2) ** 3 * Const(-2) ** 2, "(X[i] ** 2) ** 3 * (-2) ** 2"),
        (x * -0.0 + Read("X", (i - 1,), "pad", -math.inf), "X[i] * -0.0 + pad(X[i-1], -inf)"),
        (x + Reduce("max", (Axis("k", 8),), Read("X", (k,))), "X[i] + max[k](X[k])"),
        (x + Reduce("max", (Axis("k", 3),), Read("X", (k,))), "X[i] + max[k:3](X[k])"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_formula_prints_as_it_is_written_and_has_the_key_of_that_text(body, text):
    workload = built(body)
    assert workload.lines == (f"S0[i] = {text}",)
    assert workload.key == Workload.parse(workload.to_json()).key


@pytest.mark.parametrize(
    ("bodies", "cause"),
    [
        ([Read("X", (i + 1,))], "runs from 1 to 8, but X has 0 to 7"),
        ([Read("X", (i, i))], "takes 1 indices, not 2"),
        ([Read("X", (k,))], "k is not an axis here"),
        ([Read("W", (i,))], "W is neither an input nor an earlier stage"),
        ([x + Read("S0", (i,))], "may only read its own earlier elements"),
        ([Read("X", (i * 2**48,), "pad")], "an index is a sum of axes"),
        ([Reduce("sum", (Axis("i", 2),), x)], "axis i is already in use"),
        ([summed([2**30, 2**30], x)], "steps; the limit is"),
        ([summed([1] * limits.AXES, x)], "axes are in use here"),
        ([x**math.inf], "the exponent must be a finite constant"),
        ([x + sqrt(-1) ** 0], "this constant is not a number"),
        ([reduce(lambda inner, _: exp(inner), range(limits.NESTING), x)], "nested more than"),
        ([doubled(x, 14)], "characters; the limit is"),
        ([x + summed([2], x)] * (limits.STAGES // 2 + 1), "stages and reductions"),
        ([Const(1)], "input X is never read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_built_stages_are_refused_as_text_is(bodies, cause):
    with pytest.raises(WorkloadError, match=cause):
        built(*bodies)


def test_a_read_that_only_the_parser_can_prove_inside_is_accepted():
    assert built(Read("X", (i - i // 2 * 2,))).outputs[0].shape == (8,)


@pytest.mark.parametrize("seed", range(60))
def test_any_program_prints_as_text_that_gives_the_same_stages(seed):
    workload = random_workload(seed)
    shapes = {tensor.name: tensor.shape for tensor in workload.inputs}
    stages = parse_program(workload.lines, shapes).stages
    listing = admission.admit_stages(stages, shapes)
    assert listing.stages == stages == parse_program(listing.lines, shapes).stages


@pytest.mark.parametrize(
    "description",
    [
        {"op": "einsum", "equation": "iA,,Aj", "sizes": {"i": 2, "A": 3, "j": 4}},
        {"op": "attention", "heads": 4, "kv_heads": 2, "m": 3, "n": 5, "d": 8, "causal": True},
        {"op": "layer_norm", "m": 3, "n": 5},
        {"op": "conv2d", **IMAGE, "k": 6, "groups": 2, "pad": 1, "activation": "gelu"},
        {"op": "conv_transpose2d", **IMAGE, "k": 6, "stride": 2, "pad": 1, "layout": "nhwc"},
        {"op": "conv_transpose2d", **IMAGE, "k": 6, "stride": 3},
        {"op": "max_pool2d", **IMAGE, "pad": 1},
    ],
    ids=lambda description: description["op"],
)
def test_a_named_op_is_not_parsed_but_its_text_gives_the_same_program(description, monkeypatch):
    monkeypatch.delattr(admission, "parse_program")
    workload = Workload.parse(description)
    typed = Workload.parse(workload.to_json())
    assert (typed.program, typed.labels) == (workload.program, workload.labels)
