"""The ONNX reader refuses what is past a limit, and does linear work on all that is not."""

import sys

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

from model_graph.onnx import limits
from tensor_ir.errors import InputError
from tests.model_graph.onnx_models import model, model_of, read, reasons, run_kernels

node = helper.make_node
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("custom", 1)]
X = {"x": np.ones(8, np.float32)}


def function(name, nodes, **more):
    return helper.make_function("custom", name, ["a"], ["b"], nodes, OPSETS, **more)


def call(name, source, result, **attributes):
    return node(name, [source], [result], domain="custom", **attributes)


def nested_calls(levels, calls=2, first=None, source="x"):
    """Each function calls the one before several times in a row."""
    names = ["a", *(f"t{n}" for n in range(1, calls)), "b"]
    functions = [function("f0", first or [node("Relu", ["a"], ["b"])])]
    for level in range(1, levels + 1):
        body = [call(f"f{level - 1}", *names[n : n + 2]) for n in range(calls)]
        functions.append(function(f"f{level}", body))
    return model_of([call(f"f{levels}", source, "y")], {source: X["x"]}, functions=functions)


def branch(nodes, result):
    return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(result)])


def test_functions_within_the_limits_are_inlined():
    imported = read(nested_calls(3, calls=5))
    assert len(imported.model.graph.node) == 125 and not reasons(imported)


def weights_in_a_function():
    weights = numpy_helper.from_array(np.ones(2**18, np.float32))
    first = [node("Constant", [], ["w"], value=weights), node("Relu", ["a"], ["b"])]
    return nested_calls(9, first=first)


def calls_in_branches():
    functions = [function("f0", [node("Relu", ["a"], ["b"])])]
    for level in range(1, 21):
        inner = branch([call(f"f{level - 1}", "a", "r")], "r")
        choice = node("If", ["a"], ["b"], then_branch=inner, else_branch=inner)
        functions.append(function(f"f{level}", [choice]))
    return model_of([call("f20", "x", "y")], X, functions=functions)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nested_calls(40), "nodes once its functions are inlined; the limit is 250,000"),
        (calls_in_branches, "nodes once its functions are inlined; the limit is 250,000"),
        (lambda: nested_calls(15), "times when its functions are inlined; the limit is 1,000"),
        (lambda: nested_calls(2000, calls=1), "levels of calls and subgraphs than the limit of 64"),
        (lambda: nested_calls(40, first=[call("f7", "a", "b")]), "function 'f7' calls itself"),
        (
            lambda: nested_calls(10, first=[node("Sum", ["a"] * 2000, ["b"])]),
            "inputs, outputs and attributes once its functions are inlined; the limit is 1,500,000",
        ),
        (weights_in_a_function, "bytes when its functions are inlined; the limit is 268,435,456"),
        (lambda: nested_calls(10, source="x" * 2**18), "bytes when its functions are inlined"),
    ],
)
def test_functions_past_a_limit_are_refused_before_they_are_inlined(build, message, monkeypatch):
    monkeypatch.delattr("onnx.inliner.inline_local_functions")
    with pytest.raises(InputError, match=message):
        read(build())


def test_a_graph_that_doubles_as_it_is_passed_on_is_not_inlined():
    def choice(result):
        made = node("If", ["a"], [result])
        for name in ("then_branch", "else_branch"):
            made.attribute.add(name=name, ref_attr_name="g", type=AttributeProto.GRAPH)
        return made

    functions = [function("f0", [choice("b")], attributes=["g"])]
    for level in range(1, 25):
        body = [call(f"f{level - 1}", "a", "b", g=branch([choice("r")], "r"))]
        functions.append(function(f"f{level}", body, attributes=["g"]))
    made = model_of([call("f24", "x", "y", g=branch([], "x"))], X, functions=functions)
    assert reasons(read(made)) == {"custom.f24": "there is no program for it"}


@pytest.mark.parametrize(
    "step",
    [
        "AveragePool<kernel_shape = [40001, 40001], pads = [20000, 20000, 20000, 20000]>(k)",
        "Conv<pads = [40000, 40000, 0, 0], strides = [50000, 50000]>(k, k)",
        "LRN<size = 2000000000>(k)",
        "Pad(k, cancelling)",
        "Range(lowest, highest, one)",
    ],
)
def test_a_small_result_of_large_work_is_not_folded(step, monkeypatch):
    evaluated = []
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator", lambda *a, **_: evaluated.append(a))
    made = model(
        f"g (float[4] x) => (float[] c, float[] y) {{ c = {step}  y = Relu(x) }}",
        k=(1, 1, 1, 1),
        cancelling=[0, 0, 10**5, 10**5, 0, 0, -(10**5), -(10**5)],
        lowest=np.int32(-(2**31)),
        highest=np.int32(2**31 - 1),
        one=np.int32(1),
    )
    assert len(read(made).fused) == 1 and not evaluated


def test_all_folding_together_has_a_limit_and_equal_nodes_count_once(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_ELEMENTS", 50_000)
    constants = {"c0": np.arange(2000), "one": np.int64(1)}
    same = [node("Add", ["c0", "one"], [f"c{n + 1}"]) for n in range(20)]
    imported = read(model_of(same, {}, outputs=["c20"], constants=constants))
    assert imported.shapes.values["c20"][0] == 1
    chain = [node("Add", [f"c{n}", "one"], [f"c{n + 1}"]) for n in range(20)]
    with pytest.raises(InputError, match=r"'c13' .* constant folding past the limit of 50,000"):
        read(model_of(chain, {}, outputs=["c20"], constants=constants))


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("Gather", {}, "has rank 33; the limit is 32"),
        ("Concat", {"axis": 0}, "more elements than the limit"),
    ],
)
def test_shapes_that_double_are_refused(operator, attributes, message):
    nodes = [node(operator, [f"t{n}"] * 2, [f"t{n + 1}"], **attributes) for n in range(80)]
    with pytest.raises(InputError, match=message):
        read(model_of(nodes, {"t0": np.zeros((1, 1), np.int64)}, outputs=["t80"]))


def test_a_shape_of_a_trillion_unknown_sizes_is_just_unknown():
    made = model("g (float[4] x, int64[1000000000000] s) => (float[] y) { y = Expand(x, s) }")
    assert reasons(read(made)) == {"Expand": "its shapes are not known"}


# Each gives the nodes of one step from tensor `a` to tensor `b`, all of shape [6, 10].
STEPS = {
    "transposes": lambda a, b: [
        node("Transpose", [a], [b + "t"]),
        node("Transpose", [b + "t"], [b]),
    ],
    "identities": lambda a, b: [node("Identity", [a], [b])],
    "slices": lambda a, b: [node("Slice", [a, "last", "first", "one", "last"], [b])],
    "reshapes between maps": lambda a, b: [
        node("Reshape", [a, "cube"], [b + "c"]),
        node("Reshape", [b + "c", "tall"], [b + "t"]),
        node("Reshape", [b + "t", "wide"], [b + "w"]),
        node("Neg", [b + "w"], [b]),
    ],
    "shuffles": lambda a, b: [
        node("Reshape", [a, "cube"], [b + "c"]),
        node("Transpose", [b + "c"], [b + "t"]),
        node("Reshape", [b + "t", "wide"], [b]),
    ],
    "diamonds": lambda a, b: [node("Neg", [a], [b + "n"]), node("Max", [a, b + "n"], [b])],
    "residuals": lambda a, b: [node("MatMul", [a, "w"], [b + "m"]), node("Add", [a, b + "m"], [b])],
    "views with many readers": lambda a, b: [
        node("Expand", [a, "wide"], [b]),
        node("Hardmax", ["t0"], [b + "h"]),
        node("Add", [a, b + "h"], [b + "out"]),
    ],
    "maps of one shared product": lambda a, b: [node("Add", [a, "shared"], [b])],
    "attentions": lambda a, b: [
        node("Softmax", [a], [b + "s"]),
        node("MatMul", [b + "s", "square"], [b]),
    ],
}
NUMBERS = {
    "cube": [3, 4, 5], "tall": [10, 6], "wide": [6, 10], "last": [-1], "first": [-99], "one": [1],
    "w": np.eye(10, dtype=np.float32),
}  # fmt: skip
FEEDS = {
    "t0": np.linspace(-1, 2, 60, dtype=np.float32).reshape(6, 10),
    "square": np.eye(10, dtype=np.float32),
}


def chain_of(kind, length):
    nodes = [node("MatMul", ["t0", "w"], ["shared"])]
    nodes += [one for n in range(length) for one in STEPS[kind](f"t{n}", f"t{n + 1}")]
    nodes.append(node("Abs", [f"t{length}"], ["y"]))
    outputs = ["y", *(one.output[0] for one in nodes if one.output[0].endswith("out"))]
    return model_of(nodes, FEEDS, outputs=outputs, constants=NUMBERS)


def calls_in(work):
    """How many Python functions the work calls, which unlike its time is the same in every run."""
    count = 0

    def on_call(*_):
        nonlocal count
        count += 1

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("kind", STEPS)
def test_a_long_chain_is_listed_with_linear_work(kind):
    short, long = chain_of(kind, 120), chain_of(kind, 480)
    assert set(reasons(read(long))) <= {"Hardmax"}
    read(short)  # so that both find their programs parsed
    assert calls_in(lambda: read(long)) < 4.6 * calls_in(lambda: read(short))


@pytest.mark.parametrize(
    ("kind", "length", "step"),
    [
        ("transposes", 200, lambda x: x),
        ("identities", 1200, lambda x: x),
        ("slices", 71, lambda x: x[:, ::-1]),
        ("reshapes between maps", 7, np.negative),
        ("shuffles", 12, lambda x: x.reshape(3, 4, 5).T.reshape(6, 10)),
    ],
)
def test_a_chain_of_views_keeps_its_values(kind, length, step):
    expected = FEEDS["t0"]
    for _ in range(length):
        expected = step(expected)
    (found,) = run_kernels(read(chain_of(kind, length)), FEEDS)
    np.testing.assert_array_equal(found, np.abs(expected))


def test_a_chain_of_constants_that_is_too_long_is_refused_by_its_limit():
    made = model_of([node("Sum", ["w"] * 1000 + ["square"], ["y"])], FEEDS, constants=NUMBERS)
    assert reasons(read(made)) == {"Sum": "its chain of operations is longer than the limit of 128"}


def test_an_unsupported_node_links_its_inputs_and_outputs_linearly():
    inputs = {f"x{n}": X["x"] for n in range(300)}
    outputs = [f"y{n}" for n in range(300)]
    made = model_of([node("Many", list(inputs), outputs, domain="custom")], inputs, outputs=outputs)
    assert calls_in(lambda: read(made)) < 300 * 300
