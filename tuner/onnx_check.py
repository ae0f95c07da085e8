"""Checks each workload of an ONNX model against ONNX Runtime, on the same nodes with random weights."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_graph.onnx.failures import first_line, owning_bugs
from model_graph.onnx.importing import Import
from model_graph.onnx.parts import Part, parts_of
from model_graph.origins import Origin, label
from model_graph.writing import Fused
from tensor_ir.errors import InputError, TilewrightError
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.machine import available_memory_bytes
from tilewright_runtime.tensors import numpy_dtype
from tuner.backends import kernel_for
from tuner.lookup import lookup

TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}  # ONNX Runtime narrows after every node
USUAL_TOLERANCE = 1e-3  # of the largest value

_BYTES_PER_ELEMENT = 40  # each is drawn or compared in float64, in several temporary arrays
_IR_VERSION = 10  # of the files that ONNX Runtime is given; it refuses one that it does not know
_FIRST_OPSET = 7  # that ONNX Runtime has kernels for


class _NotCheckableError(TilewrightError):
    """A part cannot be compared. That says nothing against its kernels."""


def check_import(
    imported: Import, pass_over: Callable[[Fused, str], None] | None = None
) -> Iterator[tuple[Fused, str | None]]:
    """Each distinct workload, with what is wrong with its kernel, if anything is.

    One that cannot be compared, as when ONNX Runtime has no kernel for its type, goes to `pass_over`
    with the reason. Without `pass_over`, that reason counts as what is wrong.
    """
    checker, seen = _Checker(imported), set[str]()
    for part in parts_of(imported):
        fresh = {f.workload.key: f for f in part.kernels if f.workload.key not in seen}
        if not fresh:
            continue
        seen.update(fresh)
        try:
            with owning_bugs(f"checking {part.kernels[0].workload.name}"):
                problem = checker.problem(part)
        except _NotCheckableError as error:
            problem = str(error)
            if pass_over:
                for fused in fresh.values():
                    pass_over(fused, problem)
                continue
        yield from ((fused, problem) for fused in fresh.values())


def _default_kernel(workload: Workload) -> Any:
    return kernel_for(lookup(Task(workload, resolve_target("cpu", 1)), None))


class _Checker:
    def __init__(self, imported: Import) -> None:
        self._shapes, self._nodes = imported.shapes, imported.model.graph.node
        self._writers = {name: n for n, node in enumerate(self._nodes) for name in node.output}

    def problem(self, part: Part) -> str | None:
        if not part.is_whole:
            raise _NotCheckableError("it is only a step of an operator whose rest has no program")
        _require_memory(part)
        run_theirs = self._runner(part)
        kernels = [_default_kernel(fused.workload) for fused in part.kernels]
        rng = np.random.default_rng(0)
        origins = (origin for fused in part.kernels for origin in fused.origins)
        divides = any(isinstance(o, Origin) and o.operator in ("Div", "Mod") for o in origins)
        for signs in ([-1, 1], [1]):  # a variance, for one, must be positive
            feeds = {
                name: _drawn(rng, value.shape, self._shapes.dtype(name), signs, divides)
                for name, value in part.inputs.items()
            }
            expected, found = run_theirs(feeds), part.run(kernels, feeds)
            for (name, value), theirs in zip(part.outputs.items(), expected, strict=True):
                tolerance = TOLERANCES.get(value.dtype, USUAL_TOLERANCE)
                if difference := _difference(found[name], theirs, tolerance, signs == [1]):
                    return f"{label(name)} {difference}"
        return None

    def _runner(self, part: Part) -> Callable[[dict[str, Any]], list[Any]]:
        """A function that runs the part's nodes in ONNX Runtime."""
        try:
            import onnxruntime
        except ImportError:
            raise InputError(
                "checking a model needs ONNX Runtime: pip install onnxruntime"
            ) from None
        data, options = self._model(part).SerializeToString(), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = _asking(onnxruntime.InferenceSession, data, options, ["CPUExecutionProvider"])
        return lambda feeds: _asking(session.run, list(part.outputs), feeds)

    def _model(self, part: Part) -> Any:
        """A model of the nodes between the part's inputs and its outputs."""
        shapes, numbers, known = self._shapes, set[int](), set[str]()
        pending, unknown = list(part.outputs), set[str]()
        while pending:
            name = pending.pop()
            if name in shapes.values:
                known.add(name)
            elif name not in self._writers or name in shapes.constants:
                unknown.add(name)
            elif (number := self._writers[name]) not in numbers:
                numbers.add(number)
                pending += [n for n in self._nodes[number].input if n and n not in part.inputs]
        if unknown:
            raise _NotCheckableError(f"{label(min(unknown))} is not known in advance")
        nodes = [_without_outputs(self._nodes[n], part.inputs) for n in sorted(numbers)]
        graph = helper.make_graph(
            nodes,
            "part",
            [helper.make_value_info(name, shapes.types[name]) for name in part.inputs],
            [helper.make_empty_tensor_value_info(name) for name in part.outputs],
            [numpy_helper.from_array(shapes.values[name], name) for name in sorted(known)],
        )
        # The oldest opset with the same operators, since ONNX Runtime lags behind the newest.
        opset = max(_FIRST_OPSET, *(_since_version(node.op_type, shapes.opset) for node in nodes))
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=_IR_VERSION
        )


def _asking(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:  # ONNX Runtime's errors have no common class of their own
        raise _NotCheckableError(f"ONNX Runtime cannot run it: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """The end of ONNX Runtime's message, since it starts with codes and places in its source."""
    line = str(error).strip().partition("\n")[0]
    return label(line.rpartition(" : ")[2][-120:]) or first_line(error)


def _since_version(operator: str, opset: int) -> int:
    try:
        return int(onnx.defs.get_schema(operator, opset).since_version)
    except onnx.defs.SchemaError:  # ONNX Runtime had it before it was standard
        return opset


def _without_outputs(node: Any, given: dict[str, Any]) -> Any:
    """A copy of the node whose outputs do not clash with the given tensors, as a Split's may."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [f"{name} (unused)" if name in given else name for name in node.output]
    copy.domain = copy.name = ""
    return copy


def _require_memory(part: Part) -> None:
    workloads = [fused.workload for fused in part.kernels]
    shapes = [tensor.shape for w in workloads for tensor in w.inputs + w.outputs]
    shapes += [stage.shape for w in workloads for stage in w.program.stages]
    needed = _BYTES_PER_ELEMENT * sum(map(math.prod, shapes))
    if needed > (available := available_memory_bytes()):
        raise _NotCheckableError(
            f"that needs about {needed / 2**30:,.1f} GiB, and {available / 2**30:,.1f} are available"
        )


def _drawn(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, signs: list[int], divides: bool
) -> Any:
    """Random elements. Integers are 0 or 1, as masks are, unless the part `divides` and so cannot take 0."""
    if "float" in dtype:
        return np.asarray(rng.uniform(0.3, 1, shape) * rng.choice(signs, shape), numpy_dtype(dtype))
    low, high = (1, 10) if divides and dtype != "bool" else (0, 2)
    return np.asarray(rng.integers(low, high, shape), dtype)


def _difference(ours: Any, theirs: Any, tolerance: float, must_be_finite: bool) -> str | None:
    """Elements are passed over where theirs is not finite, or ours is not and need not be."""
    if ours.shape != theirs.shape:
        return f"has shape {list(ours.shape)}, and not {list(theirs.shape)}"
    ours, theirs = ours.astype(float).ravel(), theirs.astype(float).ravel()
    counts = np.isfinite(theirs) & (np.isfinite(ours) | must_be_finite)
    scale = np.abs(theirs[counts]).max(initial=1e-30)
    error = np.abs(ours[counts] - theirs[counts]).max(initial=0) / scale
    return None if error <= tolerance else f"differs by {error:.2g} of its largest value"
