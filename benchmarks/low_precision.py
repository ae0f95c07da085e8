"""Times real layers in int8 and bfloat16 against PyTorch, ONNX Runtime, OpenVINO and our own float32.

python -m benchmarks.low_precision [LAYER ...] --seconds 10

An int8 layer takes and gives uint8, has a scale for each output, and keeps images with their channels last.
Its weights are small enough that no peer saturates, so all must agree. Our `int8` kernel is exact for any
weights, and the `reduced` one is told their range. Without VNNI, the peers are exact only in that range.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks.arena import alternate_in_bursts, speedup
from benchmarks.model_runtimes import LOADERS, openvino_session
from tensor_ir.targets.host_cpu import host_target

Calls: TypeAlias = dict[str, Callable[[], Any]]
Arrays: TypeAlias = dict[str, Any]
Layer: TypeAlias = dict[str, Any]
Tune: TypeAlias = Callable[[Layer], Any]


def _dense(m: int, n: int, k: int) -> dict[str, Any]:
    return {"op": "dense", "m": m, "n": n, "k": k}


def _conv(size: int, c: int, k: int, window: int, **more: int) -> dict[str, Any]:
    sizes = {"h": size, "w": size, "c": c, "k": k, "r": window, "s": window, "pad": window // 2}
    return {"op": "conv2d", "layout": "nhwc", **sizes, **more}


LAYERS = {
    "bert_up": _dense(128, 3072, 768),
    "bert_down": _dense(128, 768, 3072),
    "minilm_up": _dense(128, 1536, 384),
    "vit_projection": _dense(197, 768, 768),
    "decoder_8_rows": _dense(8, 2048, 2048),
    "resnet_3x3_early": _conv(56, 64, 64, 3),
    "resnet_3x3_late": _conv(14, 256, 256, 3),
    "resnet_3x3_strided": _conv(56, 128, 128, 3, stride=2),
    "resnet_1x1_expand": _conv(56, 64, 256, 1),
    "resnet_1x1_reduce": _conv(14, 1024, 256, 1),
    "mobilenet_depthwise": _conv(56, 144, 144, 3, groups=144),
}
_LARGEST_WEIGHT, _ZERO, _OUTPUT_SPREAD, _ROUNDS = 63, 120, 30, 11
_SCALE = 0.5  # of the input and the output; at 1, OpenVINO crashes on a depthwise layer
_OURS, _FLOAT32 = "tilewright", "float32"


def _int8_arrays(kernel: Any) -> Arrays:
    rng, shapes = (
        np.random.default_rng(0),
        {tensor.name: tensor.shape for tensor in kernel.workload.inputs},
    )
    x = rng.integers(0, 256, shapes["X"], np.uint8)
    w = rng.integers(-_LARGEST_WEIGHT, _LARGEST_WEIGHT + 1, shapes["W"], np.int8)
    scale = _OUTPUT_SPREAD / (x.std() * w.std() * np.sqrt(w[0].size))
    each = {"w_scale": scale * rng.uniform(0.5, 1, len(w)), "bias": rng.uniform(-9, 9, len(w))}
    common = {"x_scale": _SCALE, "y_scale": _SCALE}
    arrays = {name: np.array(value, np.float32) for name, value in (each | common).items()}
    return (
        arrays | {"X": x, "W": w} | dict.fromkeys(["x_zero", "y_zero"], np.array(_ZERO, np.uint8))
    )


def _write_onnx(layer: Layer, arrays: Arrays, path: Path) -> None:
    """Writes a layer of floats, or one in the QDQ format if it has scales."""
    nodes, constants = list[Any](), {name: x for name, x in arrays.items() if name != "X"}

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    is_image, is_quantized, w, bias = layer["op"] == "conv2d", "w_scale" in arrays, "W", "bias"
    x = add("Transpose", "X", perm=[0, 3, 1, 2]) if is_image else "X"
    if is_quantized:
        constants["bias_scale"] = arrays["w_scale"] * arrays["x_scale"]
        constants["bias"] = np.rint(arrays["bias"] / constants["bias_scale"]).astype(np.int32)
        constants["w_zero"] = np.zeros(len(arrays["W"]), np.int8)
        x = add("DequantizeLinear", x, "x_scale", "x_zero")
        w = add("DequantizeLinear", w, "w_scale", "w_zero", axis=0)
        bias = add("DequantizeLinear", bias, "bias_scale", axis=0)
    if is_image:
        sides = {"pads": [layer["pad"]] * 4, "strides": [layer.get("stride", 1)] * 2}
        y = add("Conv", x, w, bias, group=layer.get("groups", 1), **sides)
    else:
        y = add("Gemm", x, w, bias, transB=1)
    y = add("QuantizeLinear", y, "y_scale", "y_zero") if is_quantized else y
    y = add("Transpose", y, perm=[0, 2, 3, 1]) if is_image else y
    dtype = helper.np_dtype_to_tensor_dtype(arrays["X"].dtype)
    ends = [("X", arrays["X"].shape), (y, [None] * arrays["X"].ndim)]
    given, result = ([helper.make_tensor_value_info(name, dtype, shape)] for name, shape in ends)
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "layer", given, result, stored)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), path
    )


def _pytorch_int8(layer: Layer, arrays: Arrays, engine: str) -> Callable[[], Any]:
    torch.backends.quantized.engine, operators = engine, torch.ops.quantized
    x, w, scales, bias = (torch.from_numpy(arrays[name]) for name in ("X", "W", "w_scale", "bias"))
    w = torch._make_per_channel_quantized_tensor(w, scales.double(), torch.zeros(len(w)).long(), 0)
    x = torch._make_per_tensor_quantized_tensor(x, _SCALE, _ZERO)
    if layer["op"] == "dense":
        return partial(operators.linear, x, operators.linear_prepack(w, bias), _SCALE, _ZERO)
    sides = ([size] * 2 for size in (layer.get("stride", 1), layer["pad"], 1))
    packed = operators.conv2d_prepack(w, bias, *sides, layer.get("groups", 1))
    return partial(operators.conv2d, x.permute(0, 3, 1, 2), packed, _SCALE, _ZERO)


def _pytorch_bfloat16(layer: Layer, arrays: Arrays) -> Callable[[], Any]:
    x, w, bias = (torch.from_numpy(arrays[name]).bfloat16() for name in ("X", "W", "bias"))
    if layer["op"] == "dense":
        return partial(torch.nn.functional.linear, x, w, bias)
    sides = layer.get("stride", 1), layer["pad"], 1, layer.get("groups", 1)
    w = w.contiguous(memory_format=torch.channels_last)
    return partial(torch.nn.functional.conv2d, x.permute(0, 3, 1, 2), w, bias, *sides)


def _bound(kernel: Any, arrays: Mapping[str, Any]) -> Callable[[], Any]:
    """Gives a call of a kernel on arrays in the order of its inputs, with all but the first bound."""
    pairs = zip(kernel.workload.inputs, arrays.values(), strict=True)
    (_, x), *constants = ((t.name, np.asarray(array, t.array_dtype)) for t, array in pairs)
    bound = kernel.bind(**dict(constants))
    return partial(bound, x, out=bound(x))


def _as_floats(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        result = (result.int_repr() if result.is_quantized else result).float()
        result = result.permute(0, 2, 3, 1) if result.ndim == 4 else result
    return np.asarray(result[0] if isinstance(result, list | tuple) else result, np.float32)


def _float_kernel(layer: Layer, tune: Tune, dtype: str) -> tuple[Callable[[], Any], Arrays]:
    """Gives a call of our kernel for floats of this dtype, and the float32 arrays that it was given."""
    kernel = tune(layer | {"dtype": dtype} | ({"bias": True} if layer["op"] == "conv2d" else {}))
    rng, tensors = (
        np.random.default_rng(0),
        zip(("X", "W", "bias"), kernel.workload.inputs, strict=True),
    )
    arrays = {name: rng.standard_normal(tensor.shape, np.float32) for name, tensor in tensors}
    return _bound(kernel, arrays), arrays


def _bfloat16_calls(layer: Layer, tune: Tune, path: Path) -> Calls:
    """Gives the contenders in bfloat16. ONNX Runtime has no such products for a CPU."""
    ours, arrays = _float_kernel(layer, tune, "bfloat16")
    arrays["W"] = arrays["W"].T.copy() if layer["op"] == "dense" else arrays["W"]
    _write_onnx(layer, arrays, path)
    openvino = partial(
        openvino_session(str(path), torch.get_num_threads(), hint="bf16"), {"X": arrays["X"]}
    )
    return {_OURS: ours, "pytorch": _pytorch_bfloat16(layer, arrays), "openvino": openvino}


def _int8_calls(layer: Layer, tune: Tune, path: Path, **options: bool) -> Calls:
    kernel = tune(layer | {"op": f"quantized_{layer['op']}", "y_dtype": "uint8"} | options)
    arrays = _int8_arrays(kernel)
    _write_onnx(layer, arrays, path)
    calls = {
        _OURS: _bound(kernel, {each.name: arrays[each.name] for each in kernel.workload.inputs})
    }
    for engine in ("x86", "onednn"):
        calls[f"pytorch/{engine}"] = _pytorch_int8(layer, arrays, engine)
    for name in ("onnxruntime", "openvino"):
        calls[name] = LOADERS[name](str(path), {"X": arrays["X"]}, torch.get_num_threads(), {})
    return calls


_CONTESTS: dict[str, Callable[[Layer, Tune, Path], Calls]] = {
    "int8": _int8_calls,
    "reduced": partial(_int8_calls, reduce_range=True),
    "bfloat16": _bfloat16_calls,
}


def _lead(name: str, precision: str, calls: Calls) -> float:
    """Prints a contest's line, and gives how many times as fast as the fastest peer our kernel is."""
    ours, peers = _as_floats(calls[_OURS]()), [own for own in calls if own not in (_OURS, _FLOAT32)]
    for peer in peers:
        distance = np.linalg.norm(_as_floats(calls[peer]()) - ours)
        assert distance < 0.03 * np.linalg.norm(ours - ours.mean()), f"{name}: {peer} differs"
    times = alternate_in_bursts(calls, _ROUNDS)
    ratios = {own: speedup(times[_OURS], times[own]) for own in calls if own != _OURS}
    others = "  ".join(f"{own} {ratio:.2f}" for own, ratio in ratios.items())
    print(
        f"{name:20} {precision:8} {1e3 * statistics.median(times[_OURS]):6.3f} ms  {others}",
        flush=True,
    )
    return min(ratios[peer] for peer in peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    parser.add_argument("--precision", action="append", choices=list(_CONTESTS))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{host_target().with_threads(options.threads)}; each other's time as a multiple of ours")
    leads: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        tune = partial(
            tw.tune, seconds=options.seconds, threads=options.threads, db=f"{folder}/tuned.db"
        )
        for name in options.layers:
            in_float32, _ = _float_kernel(LAYERS[name], tune, "float32")
            for precision in options.precision or _CONTESTS:
                calls = _CONTESTS[precision](LAYERS[name], tune, Path(folder, "layer.onnx"))
                calls[_FLOAT32] = in_float32
                leads.setdefault(precision, []).append(_lead(name, precision, calls))
    for precision, own in leads.items():
        print(
            f"{precision}: {statistics.geometric_mean(own):.2f} times the fastest peer, least {min(own):.2f}"
        )


if __name__ == "__main__":
    main()
