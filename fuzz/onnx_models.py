"""ONNX models. An input that starts as a model's file does is one; any other is a recipe for one.

A recipe's bytes choose standard operators, their wiring, shapes and attributes. Most choices follow
the operator's schema, so that they get past its checks, and a few are odd or lie.
"""

import json
import math
import random
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper, parser

from model_graph.onnx.failures import OwnBugError
from model_graph.onnx.importing import Import
from model_graph.onnx.operators import OPERATORS
from model_graph.onnx.parts import parts_of
from tensor_ir.errors import InputError
from tuner.batch_files.listing import Listing

T = TypeVar("T")

MAX_BYTES = 2048

_FILE_START = b"\x08"
_NEWEST_OPSET = onnx.defs.onnx_opset_version()
_STANDARD = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
_TAKEN = sorted(OPERATORS)
_SHAPED = (
    "Attention", "AveragePool", "Conv", "ConvTranspose", "Einsum", "Expand", "Gemm", "MatMul",
    "MaxPool", "Pad", "ReduceMean", "Reshape", "Slice", "Softmax", "Split", "Transpose",
)  # fmt: skip
_USUAL_NUMBERS = (1, 0, 2, 1, 0, 3, -1, 4)
_ODD_NUMBERS = (
    0, -1, -2, -5, 5, 7, 33, 2048, 14001, 2**20, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**55,
    2**62, 2**63 - 1, -(2**63),
)  # fmt: skip
_FLOATS = (1.0, 0.5, 2.0, 0.0, -0.0, -1.0, 1e-45, 1e9, 3e38, math.inf, -math.inf, math.nan)
_TEXTS = {
    "auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"),
    "equation": ("ij,jk->ik", "...ij,...jk", "...ii->...i", "a...,a...->...", "...", "ab", "i,i,i"),
    "mode": ("constant", "reflect", "nearest", "linear", "DCR"),
    "approximate": ("none", "tanh"),
}
_ODD_TEXTS = (b"", b"\xff", b"->", b"..", b",", b"a->aa", b"...->", b"bidirectional", b"not_larger")
_FILES = (
    """<ir_version: 9, opset_import: ["": 17]>
    block (float[1, 2, 5, 5] x) => (float[] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(r)
        d = ConvTranspose<auto_pad = "SAME_UPPER">(p, w)  y = LRN<size = 3>(d)
    }""",
    """<ir_version: 9, opset_import: ["": 18]>
    heads (float16[n, 4, 6] x) => (float16[n, 2, 2, 2] y) <int64[2] last = {-1, 3}> {
        s = Shape<end = 1>(x)  two = Constant<value_ints = [2]>()  all = Concat<axis = 0>(s, two, last)
        q = Reshape(x, all)  k = Transpose<perm = [0, 1, 3, 2]>(q)  a = MatMul(q, k)  p = Softmax(a)
        b, c = Split<num_outputs = 2, axis = 1>(p)  y = Einsum<equation = "...ij,...jk">(b, c)
    }""",
    """<ir_version: 9, opset_import: ["": 17, "own": 1]>
    calls (float[4] x, bool c) => (float[4] y) {
        a = own.twice<slope = 0.5>(x)
        y = If(c) <then_branch = t () => (float[4] u) { u = own.once<slope = 0.1>(a) },
                   else_branch = e () => (float[4] v) { v = Neg(x) }>
    }
    <domain: "own", opset_import: ["": 17]>
    once <slope> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }
    <domain: "own", opset_import: ["": 17, "own": 1]>
    twice <slope> (p) => (q) {
        r = own.once<slope: float = @slope>(p)  q = own.once<slope: float = @slope>(r)
    }""",
)
WORDS = [
    *_SHAPED,
    "ai.onnx",
    "axis",
    "axes",
    "pads",
    "strides",
    "dilations",
    "group",
    "output_shape",
]


def seeds() -> list[bytes]:
    rng = random.Random(0)
    files = [parser.parse_model(text).SerializeToString() for text in _FILES]
    return files + [b"r" + rng.randbytes(400) for _ in range(12)]


def mutate(data: bytes, rng: random.Random) -> bytes:
    """A recipe gets a new ending, or becomes the file that it builds."""
    if data.startswith(_FILE_START):
        place = rng.randrange(len(data))
        return data[:place] + rng.randbytes(1) + data[place + 1 :]
    if rng.random() < 0.05:
        return _Recipe(data).file()
    return data[: rng.choice((1, rng.randint(1, len(data) + 1)))] + rng.randbytes(400)


def check(data: bytes) -> None:
    file = data if data.startswith(_FILE_START) else _Recipe(data).file()
    try:
        try:
            imported = Import(file, "model", {})
        except InputError as error:
            if "leaves sizes open" not in str(error):
                raise
            imported = Import(file, "model", {"n": 2})
        json.dumps(Listing.of_model(imported).to_json())
        parts_of(imported)
    except OwnBugError as error:  # the runner would take it for a proper refusal
        raise error.__cause__ or AssertionError(error) from None


class _Recipe:
    """Builds a model from bytes, each of which makes one choice. Past their end, all are the first."""

    def __init__(self, data: bytes) -> None:
        self._bytes = iter(data[1:])
        self._opset = self._pick((17, _NEWEST_OPSET, 23, 13, *range(1, _NEWEST_OPSET + 2, 3), 18))
        self._float = self._pick(
            (TensorProto.FLOAT,) * 3 + (TensorProto.FLOAT16, TensorProto.DOUBLE)
        )
        self._size, self._rank = self._pick((2, 4, 1, 3, 6)), self._pick((4, 2, 3, 4, 1, 5, 0))
        self._graph = onnx.GraphProto()
        self._names: list[str] = []

    def file(self) -> bytes:
        for _ in range(self._pick((1, 1, 2, 3, 5, 8))):
            self._add_node()
        for name in self._graph.node[-1].output:
            self._graph.output.add(name=name)
        opsets = [helper.make_opsetid("", self._opset)]
        return bytes(helper.make_model(self._graph, opset_imports=opsets).SerializeToString())

    def _pick(self, options: Sequence[T]) -> T:
        return options[next(self._bytes, 0) % len(options)]

    def _is_rare(self, one_in: int = 16) -> bool:
        return self._pick(range(one_in)) == one_in - 1

    def _number(self) -> int:
        return self._pick(_ODD_NUMBERS if self._is_rare(10) else _USUAL_NUMBERS)

    def _numbers(self, count: int, least: int | None = None) -> list[int]:
        count = self._pick((0, 1, 2, 3, 40)) if self._is_rare() else max(count, 0)
        numbers = [self._number() for _ in range(count)]
        return numbers if least is None or self._is_rare() else [max(n, least) for n in numbers]

    def _shape(self, rank: int) -> list[int]:
        return [self._number() if self._is_rare(10) else self._size for _ in range(rank)]

    def _add_node(self) -> None:
        operator = self._pick(self._pick((_SHAPED, _TAKEN, _STANDARD, _STANDARD)))
        has_schema = onnx.defs.has(operator, self._opset)
        schema = onnx.defs.get_schema(operator, self._opset if has_schema else _NEWEST_OPSET)
        inputs = [
            self._input(schema.inputs[min(position, len(schema.inputs) - 1)], position)
            for position in range(self._count(schema.min_input, schema.max_input))
            if schema.inputs
        ]
        count = self._count(schema.min_output, schema.max_output) if self._is_rare(3) else 1
        outputs = ["" if self._is_rare(64) else self._new_name() for _ in range(count)]
        node = self._graph.node.add(op_type=operator, input=inputs, output=outputs)
        for name, formal in sorted(schema.attributes.items()):
            is_given = not self._is_rare(64) if formal.required else self._is_rare(3)
            if is_given:
                self._set(node.attribute.add(name=name, type=formal.type))
        for name in outputs:
            if self._is_rare(6):  # a stated shape, which may be a lie
                shape = self._shape(self._rank)
                self._graph.value_info.append(
                    helper.make_tensor_value_info(name, self._float, shape)
                )

    def _count(self, least: int, most: int) -> int:
        if self._is_rare(64):
            return self._pick(range(10))
        return self._pick(range(least, min(most, least + 4) + 1))

    def _new_name(self) -> str:
        self._names.append(f"t{len(self._names)}")
        return self._names[-1]

    def _input(self, formal: Any, position: int) -> str:
        if self._is_rare(48):
            return self._pick(("", "missing", "t9"))
        takes_floats = "tensor(float)" in formal.types
        if self._graph.node and not self._is_rare(3) and (takes_floats or self._is_rare(4)):
            return self._pick([*self._graph.node[-1].output, *self._names] or [""])
        kinds = sorted(name[7:-1].upper() for name in formal.types if name.startswith("tensor("))
        kind = self._float if takes_floats else TensorProto.INT64
        if kinds and (self._is_rare() or not (takes_floats or "INT64" in kinds)):
            kind = TensorProto.DataType.Value(self._pick(kinds))
        name, usual = self._new_name(), self._rank if takes_floats else 1
        rank = self._pick((usual, usual, usual, 1, 0, 2)) if position or self._is_rare(4) else usual
        shape = self._shape(rank)
        if kind == TensorProto.INT64 and rank == 1:
            shape = [self._pick((1, self._rank, 2, 2 * self._rank, self._number()))]
        is_constant = self._is_rare(3) if takes_floats else not self._is_rare(4)
        if is_constant:
            self._graph.initializer.append(self._tensor(name, kind, shape))
        else:
            self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def _tensor(self, name: str, kind: int, shape: list[int]) -> Any:
        """A large or impossible one has no data."""
        if not all(0 <= size <= 8 for size in shape) or kind == TensorProto.STRING:
            return TensorProto(name=name, data_type=kind, dims=shape)
        count = min(math.prod(shape), 10)  # of elements that are chosen; the rest repeat them
        is_float = kind in (self._float, TensorProto.FLOAT)
        chosen = [self._pick(_FLOATS) if is_float else self._number() for _ in range(count)]
        with np.errstate(all="ignore"):
            array = np.resize(np.array(chosen), shape).astype(helper.tensor_dtype_to_np_dtype(kind))
        return numpy_helper.from_array(array, name)

    def _set(self, attribute: Any) -> None:
        name, image_rank = attribute.name, self._rank - 2
        match attribute.type:
            case AttributeProto.INT:
                attribute.i = self._number()
            case AttributeProto.FLOAT:
                attribute.f = self._pick(_FLOATS)
            case AttributeProto.STRING:
                usual = [text.encode() for text in _TEXTS.get(name, ())]
                attribute.s = self._pick(usual if usual and not self._is_rare() else _ODD_TEXTS)
            case AttributeProto.INTS if name in ("kernel_shape", "strides", "dilations"):
                attribute.ints[:] = self._numbers(image_rank, 1)
            case AttributeProto.INTS if name in ("pads", "output_padding", "output_shape"):
                attribute.ints[:] = self._numbers(image_rank * (2 if name == "pads" else 1), 0)
            case AttributeProto.INTS if name == "perm" and not self._is_rare():
                attribute.ints[:] = np.roll(range(self._rank), self._pick(range(5))).tolist()
            case AttributeProto.INTS:
                attribute.ints[:] = self._numbers(self._pick((1, 2, self._rank)))
            case AttributeProto.TENSOR:
                attribute.t.CopyFrom(self._tensor("", self._pick(range(1, 14)), self._shape(1)))
            case AttributeProto.GRAPH:
                attribute.g.output.add(name=self._pick(self._names or [""]))
