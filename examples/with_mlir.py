"""Applies a schedule's transform script with iree-opt, and runs the tiled function in IREE.

IREE has no use for loops around tensors at the top of a function, so they go into one dispatch. That
shows the schedule to be right, on one thread; for speed, give the tiles to a pipeline of your own.
"""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from iree import compiler, runtime

import tilewright as tw

_PASSES = (
    "transform-interpreter,iree-transform-dialect-drop-schedule,"
    "func.func(iree-codegen-forall-to-for),canonicalize,cse"
)
_OPTIONS = [
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-disable-distribution",
    "--iree-llvmcpu-fail-on-out-of-bounds-stack-allocation=false",
    "--iree-llvmcpu-fail-on-large-vector=false",
    "--iree-input-demote-f64-to-f32=false",
]


def load(text: str, name: str) -> Callable[..., Any]:
    """Compiles an `mlir` export, and gives its function of that name."""
    command = [
        str(Path(sys.executable).with_name("iree-opt")),
        f"--pass-pipeline=builtin.module({_PASSES})",
    ]
    scheduled = subprocess.run(
        command, input=text, stdout=subprocess.PIPE, text=True, check=True
    ).stdout

    def as_dispatch(found: re.Match[str]) -> str:
        head, body, values, types = found.groups()
        results = ", ".join(f"%result{number}" for number in range(types.count("tensor")))
        region = f"flow.dispatch.region -> ({types}) {{\n{body}flow.return {values} : {types}\n}}"
        return f"{head}{results} = {region}\nreturn {results} : {types}"

    wrapped = re.sub(r"(func\.func .*\n)((?s:.*))\breturn (.*) : (.*)", as_dispatch, scheduled)
    try:
        binary = compiler.compile_str(wrapped, target_backends=["llvm-cpu"], extra_args=_OPTIONS)
    except compiler.CompilerToolError:
        # IREE cannot take every nest as one dispatch. Each tile then becomes a dispatch of its own.
        binary = compiler.compile_str(scheduled, target_backends=["llvm-cpu"], extra_args=_OPTIONS)
    function: Callable[..., Any] = runtime.load_vm_flatbuffer(binary, driver="local-sync")[name]
    return function


if __name__ == "__main__":
    kernel = tw.lookup({"op": "matmul", "m": 67, "n": 101, "k": 53}, format="mlir")
    a, b = np.ones((67, 53), np.float32), np.ones((53, 101), np.float32)
    print(load(kernel.export("mlir", prefix="product"), "product")(a, b).to_host()[0, 0])
