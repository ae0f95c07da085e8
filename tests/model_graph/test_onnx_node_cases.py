"""ONNX's own node tests. Each case must come out right, or be refused by its operator's name.

Every case is read in up to three forms: as it is, with its shapes, axes and scalars as constants
as a real model has them, and with all its inputs as constants, which tries constant folding. In each,
whatever the reader claims to know of an output must be true, and all kernels must run.

Compiling is what takes the time, so only a seeded share of the cases run their kernels:

    ONNX_CASES=all pytest -s -m slow tests/model_graph/test_onnx_node_cases.py
"""

import collections
import functools
import os
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from model_graph.onnx.graphs import all_nodes
from model_graph.onnx.reading import read_model
from tensor_ir.errors import InputError
from tests.model_graph.onnx_models import read_for_cpus, run_kernels

SHARE_RUN = 1 if os.environ.get("ONNX_CASES") == "all" else 0.25
FORMS = {
    "as it is": lambda array: False,
    "with constant parameters": lambda array: array.dtype.kind == "i" or array.size == 1,
    "all constant": lambda array: True,
}


def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return collect_testcases(None)


def as_arrays(infos, given):
    """Tensors by their names. Sequences and optional values are left out."""
    pairs = zip(infos, given, strict=True)
    return {
        info.name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for info, x in pairs
        if info.type.HasField("tensor_type")
    }


def variant(case, inputs, constants):
    """The case's model with these inputs as constants, and with no stated output shape to lean on."""
    made = onnx.ModelProto()
    made.CopyFrom(case.model)
    made.graph.initializer.extend(numpy_helper.from_array(inputs[n], n) for n in constants)
    for info in made.graph.input:
        if info.name in inputs:
            kind = onnx.helper.make_tensor_type_proto(
                info.type.tensor_type.elem_type, inputs[info.name].shape
            )
            info.type.CopyFrom(kind)
    for info in made.graph.output:
        info.ClearField("type")
    return made


def is_close(found, expected, case):
    """Within the case's own tolerance, or two roundings of a 16-bit float."""
    rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(str(expected.dtype), 0)
    found, expected = found.astype(complex), expected.astype(complex)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute = max(case.atol, max(rounding, 1e-6) * largest)
    return np.allclose(found, expected, max(case.rtol, rounding), absolute, equal_nan=True)


def outcome(case, made, inputs, expected, must_run):
    try:
        imported = read_for_cpus(made)
    except InputError as error:
        return f"wrong: {error}"
    shapes, skipped = imported.shapes, imported.coverage().skipped
    for name, array in expected.items():
        if shapes.shape(name) not in (None, array.shape):
            return f"wrong: {name} has shape {shapes.shape(name)}, not {array.shape}"
        is_number = array.dtype.kind not in "OU"
        if shapes.shape(name) is not None and is_number and shapes.dtype(name) != str(array.dtype):
            return f"wrong: {name} has type {shapes.dtype(name)}, not {array.dtype}"
        if name in shapes.values and not is_close(shapes.values[name], array, case):
            return f"wrong: {name} is folded to other values"
    operators = {node.op_type for node in all_nodes(made.graph.node)}
    if "If" in operators:
        operators.add("Identity")  # which hands on the results of a branch that is taken
    for entry in skipped:
        if entry["name"].rpartition(".")[2] not in operators or "malformed" in entry["reason"]:
            return f"wrong: {entry['name']} is skipped since {entry['reason']}"
    if shapes.constants.issuperset(info.name for info in made.graph.output):
        return "folded" if set(expected) <= set(shapes.values) else "left as weights"
    if skipped and not imported.fused:
        return "refused"
    if not must_run or "RandomUniformLike" in operators:  # its draws are not the case's own
        return "not run"

    @functools.cache
    def by_reference():
        """Every tensor of the model, for those that a refused node makes."""
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return ReferenceEvaluator(imported.model).run(None, inputs, intermediate=True)

    def of_refused_node(name):
        """The case's own results come first, since ONNX's evaluator stacks a Loop's scalars wrongly."""
        return expected[name] if name in expected else by_reference()[name]

    results = run_kernels(imported, inputs, of_refused_node)
    for (name, array), found in zip(expected.items(), results, strict=True):
        if found.shape != array.shape or not is_close(found, array, case):
            return f"wrong: the kernels give other values for {name}"
    return "right, beside refused nodes" if skipped else "right"


@pytest.mark.slow
def test_each_node_case_is_right_or_refused_by_name():
    counts, wrong = collections.defaultdict(collections.Counter), []
    cases = node_cases()
    for case in cases:
        graph, (given, results) = case.model.graph, case.data_sets[0]
        inputs, expected = as_arrays(graph.input, given), as_arrays(graph.output, results)
        is_drawn = random.Random(case.name).random() < SHARE_RUN
        if len(graph.node) > 1 and not is_drawn:
            continue
        tried = []
        for form, is_constant in FORMS.items():
            constants = [name for name, array in inputs.items() if is_constant(array)]
            if constants not in tried:
                tried.append(constants)
                result = outcome(case, variant(case, inputs, constants), inputs, expected, is_drawn)
                counts[form][result.partition(":")[0]] += 1
                if result.startswith("wrong"):
                    wrong.append(f"{case.name}, {form}: {result}")
    print(f"{len(cases)} cases", *(f"{form}: {dict(n)}" for form, n in counts.items()), sep="\n")
    assert not wrong, "\n".join(wrong)
    assert counts["as it is"]["right"] > 300 * SHARE_RUN
    assert counts["with constant parameters"]["right"] > 80 * SHARE_RUN


@pytest.mark.slow
def test_each_node_case_on_constants_is_computed_rightly_or_refused(tmp_path):
    computed, path = 0, tmp_path / "case.onnx"
    for case in node_cases():
        graph, (given, results) = case.model.graph, case.data_sets[0]
        if len(graph.node) > 1:
            continue
        inputs, expected = as_arrays(graph.input, given), as_arrays(graph.output, results)
        onnx.save(variant(case, inputs, list(inputs)), path)
        try:
            whole = read_model(path, {})
        except InputError:
            continue
        for name, array in expected.items():
            if not (value := whole.outputs[name]).producer:
                found = whole.elements(value)
                assert found.shape == array.shape and is_close(found, array, case), case.name
                computed += 1
    assert computed > 600
