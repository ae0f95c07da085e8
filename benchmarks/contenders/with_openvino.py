"""OpenVINO in float32, on ONNX Runtime's file. It shares its inputs and its output with the caller."""

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders import Variants
from benchmarks.contenders.with_onnxruntime import onnx_model
from benchmarks.model_runtimes import openvino_request


def variants(case: Case, threads: int, source: str) -> Variants:
    found, out = onnx_model(case), case.new_output()
    if not found or out.dtype == np.float64:  # it would compute that in float32
        return
    model, inputs = found
    request = openvino_request(model, threads)
    import openvino  # only now, with its usage reports turned off

    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))

    def call(_kept_alive: object = found) -> object:
        return request.infer(share_outputs=True)[0]

    yield call
