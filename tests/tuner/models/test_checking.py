"""The check passes a right model, names the first wrong layer, and forgives rounding."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from model_graph.grouping import group_nodes
from model_graph.image_layout import CHANNELS_LAST
from model_graph.onnx.reading import read_model
from model_graph.origins import layer_name
from model_graph.writing import write_group
from tensor_ir.errors import TuningError
from tensor_ir.targets.host_cpu import host_target
from tests.linked_models import layer_for, random_array
from tests.model_graph.onnx_models import model
from tuner.models.checking import check_model
from tuner.models.linking import link

CHAIN = """g (float[batch,8] x) => (float[batch,8] y) {
    [first] a = MatMul(x, u)
    [second] b = MatMul(a, v)
    [third] y = MatMul(b, w)
}"""
WEIGHTS = {name: random_array(8, 8, seed=seed) for seed, name in enumerate("uvw")}


@pytest.fixture
def check(tmp_path):
    """Gives a function that compiles one model and checks it against another's file, or its own."""

    def compile_and_check(
        made, against=None, channels_last=(), wrap=lambda linked: linked, **sizes
    ):
        path, target = tmp_path / "model.onnx", host_target().with_threads(1)
        onnx.save(made, path)
        graph = read_model(path, sizes)
        last = {node.output for node in graph.network.nodes if node.output.name in channels_last}
        layouts = dict.fromkeys(last, CHANNELS_LAST)
        written = [write_group(g, layer_name(g), layouts) for g in group_nodes(graph.network)]
        layers = [layer_for(w, i, o, target, last.intersection(i + o)) for w, i, o, *_ in written]
        linked = link(graph, layers, target)
        onnx.save(against or made, path)
        return check_model(path, sizes, graph, layers, wrap(linked)).error

    return compile_and_check


def test_a_right_model_passes_without_a_trace(check):
    error = check(
        model(CHAIN, **WEIGHTS), wrap=lambda linked: SimpleNamespace(run=linked.run), batch=4
    )
    assert 0 <= error < 1e-6


@pytest.mark.parametrize("change", [0.05, np.nan])
@pytest.mark.parametrize(
    ("wrong", "layer"), [("u", "first"), ("v", "second"), ("vw", "second"), ("w", "third")]
)
def test_the_first_wrong_layer_is_named(check, wrong, layer, change):
    weights = {name: array.copy() for name, array in WEIGHTS.items()}
    for name in wrong:
        weights[name][3, 5] += change
    message = rf"model.onnx batch=4 .* differs is {layer} \(MatMul\), where . is wrong in . of 32"
    with pytest.raises(TuningError, match=message):
        check(model(CHAIN, **weights), model(CHAIN, **WEIGHTS), batch=4)


def test_a_run_that_differs_from_its_right_layers_is_refused(check):
    def spoiled(linked):
        return SimpleNamespace(run=lambda feed: [linked.run(feed)[0][::-1]], trace=linked.trace)

    with pytest.raises(
        TuningError, match="each layer is right when it runs alone, but the output y"
    ):
        check(model(CHAIN, **WEIGHTS), wrap=spoiled, batch=4)


def test_layouts_reshapes_and_sizes_do_not_shift_the_blame(check):
    text = """g (float[1,2,3,4] x) => (float[1,8] y) {
        image = Conv(x, a)
        pooled = Conv(image, b)
        batch = Shape<end = 1>(image)
        shape = Concat<axis = 0>(batch, rest)
        flat = Reshape(pooled, shape)
        [last] y = MatMul(flat, w)
    }"""
    weights = {"a": random_array(5, 2, 1, 1), "b": random_array(8, 5, 3, 4), "rest": [-1]}
    right, wrong = (model(text, w=WEIGHTS[name], **weights) for name in "uv")
    assert check(right, channels_last=["image"]) < 1e-6
    with pytest.raises(TuningError, match=r"differs is \S*(flat|last) "):
        check(wrong, right, channels_last=["image"])


def test_an_operator_of_two_layers_is_checked_as_one(check):
    text = "g (float[1,6,4,4] x) => (y) {{ [norm] y = LRN<size = 3, alpha = {}>(x) }}"
    with pytest.raises(TuningError, match=r"differs is norm \(LRN\) with norm \(LRN\), where y"):
        check(model(text.format(0.5)), model(text.format(0.7)))


def test_rounding_that_grows_from_layer_to_layer_is_forgiven(check):
    steps = (f"p{n} = MatMul(x{n}, w) x{n + 1} = Sin(p{n})" for n in range(12))
    chaotic = model(f"g (float[4,8] x0) => (x12) {{ {' '.join(steps)} }}", w=3 * WEIGHTS["w"])
    assert check(chaotic) > 1e-2


def test_rounding_that_decides_one_layer_is_forgiven_and_a_mistake_there_is_not(check):
    text = "g (float[64,8] x) => (y) {{ p = MatMul(x, w) q = {}(p) y = Mul(q, half) }}"
    weights = {"w": 1e5 * WEIGHTS["w"], "half": np.float32(0.5)}
    nudged = weights | {"w": np.nextafter(weights["w"], np.float32(0))}
    assert check(model(text.format("Sin"), **nudged), model(text.format("Sin"), **weights)) > 1e-3
    with pytest.raises(TuningError, match="y is wrong in"):
        check(model(text.format("Sin"), **nudged), model(text.format("Abs"), **weights))


def test_a_model_that_needs_positive_inputs_is_checked_on_such(check):
    text = "g (float[4,8] x) => (y) {{ l = Log(x) y = {}(l) }}"
    with pytest.raises(TuningError, match="y is wrong in 32 of 32"):
        check(model(text.format("Identity")), model(text.format("Neg")))


def test_16_bit_floats_get_a_wider_tolerance(check):
    text = CHAIN.replace("float", "float16")
    weights = {name: array.astype(np.float16) for name, array in WEIGHTS.items()}
    assert 1e-5 < check(model(text, **weights), batch=4) < 5e-3
    with pytest.raises(TuningError, match="differs is second"):
        check(model(text, **weights | {"v": weights["u"]}), model(text, **weights), batch=4)


def test_a_file_that_cannot_be_evaluated_is_not_passed(check):
    unknown = model(CHAIN.replace("MatMul(a, v)", "custom.Product(a, v)"), **WEIGHTS)
    with pytest.raises(TuningError, match=r"cannot be checked.* second \(Product\)"):
        check(model(CHAIN, **WEIGHTS), unknown, batch=4)
