"""The structure of the machine code that the assembler makes of products predicted for an H100."""

import random

import pytest

from benchmarks.disassembly import disassemble
from tensor_ir.task import Task
from tests.building import matmul
from tests.codegen.cuda.test_generated_code import check, predicted
from tuner.spaces import space_for

pytestmark = pytest.mark.slow
INTEGERS = {"dtype": "int8", "trans_b": True, "outputs": {"C": "int32"}}


def convolution(**more):
    return {"op": "conv2d", "r": 3, "s": 3, "pad": 1, "dtype": "float16", "layout": "nhwc"} | more


def only_kernel(work):
    (kernel,) = disassemble(predicted(work))
    assert kernel.spilled_bytes == 0
    return kernel


def test_a_half_precision_product_loads_fragments_around_its_barrier_and_stores_16_bytes():
    kernel = only_kernel(matmul(4096, 4096, 4096, dtype="float16"))
    loop = [opcode.partition(".")[0] for opcode in kernel.inner_loop.opcodes]
    assert loop.count("BAR") == 1 and loop.count("HMMA") >= len(loop) * 0.4
    # A warp that leaves the barrier has work at once, and does not first wait for shared memory.
    before, after = loop[: loop.index("BAR")], loop[loop.index("BAR") :]
    waiting = (after + before)[: (after + before).index("HMMA")]
    assert waiting.count("LDSM") < loop.count("LDSM") / 2
    assert kernel.code.count_of("STG") == kernel.code.count_of("STG", "128") > 0


def test_an_int8_product_uses_tensor_cores():
    loop = only_kernel(matmul(4096, 4096, 4096, **INTEGERS)).inner_loop
    assert loop.count_of("IMMA") >= len(loop.opcodes) * 0.4 and not loop.count_of("IDP", "4A")


@pytest.mark.parametrize("x_dtype", ["float32", "int8"])
def test_four_bit_weights_come_in_whole_words_and_are_unpacked_in_registers(x_dtype):
    work = {"op": "quantized_dense", "m": 1, "x_dtype": x_dtype, "w_dtype": "int4", "scales": 32}
    plan = predicted(work | {"n": 4096, "k": 4096})
    assert not plan.bind and not plan.scratch_bytes  # so there is no unpacked copy
    code = only_kernel(work | {"n": 4096, "k": 4096}).code
    assert code.count_of("LDG") and not code.count_of("LDG", "U8") + code.count_of("LDG", "S8")
    check(small := work | {"n": 21, "k": 160}, predicted(small))


def test_a_half_precision_convolution_copies_whole_words_in_one_pipeline():
    *_, code, loop = only_kernel(convolution(n=32, c=128, h=28, w=28, k=128))
    assert loop.count_of("LDGSTS") and loop.count_of("BAR") == 1
    assert code.count_of("LDGSTS") == code.count_of("LDGSTS", "128") > 0
    assert code.count_of("HMMA") and not code.count_of("LDG") and not code.count_of("STS")


@pytest.mark.parametrize(
    "more", [{}, {"layout": "nchw", "dtype": "bfloat16"}, {"dtype": "int8", "stride": 2}], ids=str
)
def test_convolutions_are_right_with_transposed_operands(more):
    work, rng = convolution(n=2, c=32, h=9, w=7, k=20, **more), random.Random(0)
    task = Task.parse(work, "cuda:h100")
    space = space_for(task.workload.program, task.target)
    (part,) = (part for rewrites, part in space.parts.items() if "transpose_operands" in rewrites)
    schedules = filter(None, (part.sample(rng) for _ in range(50)))
    for plan in (space.plan(next(schedules)), space.plan(next(schedules))):
        copies = [name for name in plan.graph.stage if "transposed" in name]
        assert {plan.graph.dtypes[name] for name in copies} == {work["dtype"]}
        check(work, plan)
