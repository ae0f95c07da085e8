"""Gives the files of a checked model's C library."""

from typing import cast

import numpy as np

from codegen.exports.c_library import CLibrary
from codegen.exports.subject import prefix_for
from tensor_ir.plan.nest import Plan
from tensor_ir.targets.cpu import Target
from tilewright_runtime.model.cpu import CpuModel
from tuner.models.onnx_files import CompiledFile


def c_library_files(compiled: CompiledFile, name: str) -> dict[str, bytes | memoryview]:
    """Gives each file's bytes by its name, for a model that was compiled for a CPU.

    The example has the input on which the model was checked, and the outputs that passed that check.
    """
    model, prefix = cast(CpuModel, compiled.model), prefix_for(name)
    steps = zip(model.manifest.steps, compiled.layers, strict=True)
    answers = {step.kernel: layer.answer for step, layer in steps}
    plans = [cast(Plan, answers[number].plan) for number in range(len(answers))]
    target = cast(Target, compiled.target)
    library = CLibrary(
        prefix, model.manifest, plans, target, model.weights_bytes, model.sizes_of(compiled.feed)
    )
    inputs = (np.asarray(compiled.feed[t.name], t.array_dtype) for t in model.inputs)
    example = (*inputs, *model.run(compiled.feed))
    return {
        f"{prefix}.h": library.header().encode(),
        f"{prefix}.c": library.source().encode(),
        f"{prefix}.weights": model.weights.data,
        f"{prefix}.example": b"".join(array.tobytes() for array in example),
        "main.c": library.main().encode(),
    }
