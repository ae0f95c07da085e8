"""Reading nvdisasm's listings, and the table of predicted GPU kernels."""

from benchmarks import gpu_kernels
from benchmarks.disassembly import disassemble, read_listing
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tests.building import matmul, stage
from tests.gpu.fixtures import nvrtc  # noqa: F401

LISTING = """
        /*0000*/                   LDC R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/                   LDG.E.128.CONSTANT R4, desc[UR4][R2.64] ;
        /*0020*/                   FFMA R0, R1, R2, R0 ;
.L_x_1:
        /*0030*/              @!P0 BRA `(.L_x_4) ;
.L_x_2:
        /*0040*/                   HMMA.16816.F32 R8, R4, R6, R8 ;
        /*0050*/               @P1 BRA `(.L_x_1) ;
        /*0060*/                   LDG.E R4, desc[UR4][R2.64] ;
        /*0070*/               @P2 BRA `(.L_x_0) ;
        /*0080*/                   EXIT ;
.L_x_4:
        /*0090*/                   HMMA.16816.F32 R8, R4, R6, R8 ;
        /*00a0*/                   HMMA.16816.F32 R8, R4, R6, R8 ;
        /*00b0*/                   BRA `(.L_x_2) ;
"""


def test_the_inner_loop_is_neither_the_loop_around_it_nor_a_return_from_a_slow_path():
    code, inner_loop = read_listing(LISTING)
    assert inner_loop.opcodes == ("BRA", "HMMA.16816.F32", "BRA")
    assert (code.mix["LDG"], code.count_of("LDG", "128"), code.count_of("LD")) == (2, 1, 0)


def test_a_products_inner_loop_has_its_multiply_adds_and_none_of_its_stores():
    loops = stage("s0", "a0:32b a1:32b | r0:8 r0:1 a0:4t a1:4t a0:1u a1:1u", [(0, 3), (1, 3)])
    plan = Task.parse(matmul(64, 64, 4096), "cuda:h100").plan(Schedule((), (loops,), 1))
    (kernel,) = disassemble(plan)
    mix = kernel.inner_loop.mix
    assert mix["FFMA"] >= 16 and mix["FFMA"] % 16 == 0 and not mix["STG"] and kernel.code.mix["STG"]
    assert gpu_kernels.row("product", kernel).startswith(
        f"| product | 4 x 64 | {kernel.registers} | 0 | 2,048 |"
    )
