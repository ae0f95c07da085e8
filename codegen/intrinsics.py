"""The names that LLVM and C have for the dot products of the loop IR. Their factors are words."""

from typing import NamedTuple


class Spelling(NamedTuple):
    """A spelling has an operation's intrinsics, and what one lane of it does in plain C."""

    llvm: dict[int, str]  # by the bytes of a vector
    llvm_factor: str  # the type of a factor's lanes there
    c: str  # on x86, the part of the name after the width
    c_factors: str  # the type that each factor is cast to, with a field for the bits of a vector
    plain: (
        str  # in terms of the accumulator `t`, and of the arrays `A` and `B` of parts, for lane `n`
    )
    parts: tuple[str, str]  # the C types of those parts
    llvm_result: str | None = None  # the type of the result's lanes, if that is not the IR's


def _x86(pattern: str) -> dict[int, str]:
    return {size: f"x86.{pattern}.{8 * size}" for size in (16, 32, 64)}


def _sum(count: int, x: str = "n", y: str = "n") -> str:
    terms = (f"(uint32_t)(A[{count} * {x} + {k}] * B[{count} * {y} + {k}])" for k in range(count))
    return " + ".join(terms)


def _pair(k: int) -> str:
    return f"(uint32_t)(A[4 * n + {k}] * B[4 * n + {k}] + A[4 * n + {k + 1}] * B[4 * n + {k + 1}])"


_UNSIGNED, _SIGNED, _HALVES = ("uint8_t", "int8_t"), ("int8_t", "int8_t"), ("int16_t", "int16_t")
_WIDENED = "((union {{ uint32_t bits; float value; }}){{(uint32_t){}[2 * n + {}] << 16}}).value"
_BFLOAT16 = "t[n]" + "".join(
    f" + {_WIDENED.format('A', k)} * {_WIDENED.format('B', k)}" for k in (0, 1)
)

SPELLINGS = {
    "vpdpbusd": Spelling(
        _x86("avx512.vpdpbusd"), "i32", "dpbusd_epi32", "__m{}i", f"t[n] + {_sum(4)}", _UNSIGNED
    ),
    "vpmaddwd": Spelling(
        {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"},
        "i16", "madd_epi16", "__m{}i", _sum(2), _HALVES,
    ),
    "vpmaddubsw": Spelling(
        {16: "x86.ssse3.pmadd.ub.sw.128", 32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"},
        "i8", "maddubs_epi16", "__m{}i", f"({_pair(0)} & 0xffff) | {_pair(2)} << 16", _UNSIGNED, "i16",
    ),
    "vdpbf16ps": Spelling(
        _x86("avx512bf16.dpbf16ps"), "bfloat", "dpbf16_ps", "__m{}bh", _BFLOAT16, _HALVES
    ),
    "sdot": Spelling(
        {16: "aarch64.neon.sdot.v4i32.v16i8"}, "i8", "vdotq_s32", "int8x16_t", f"t[n] + {_sum(4)}", _SIGNED
    ),
    "smmla": Spelling(
        {16: "aarch64.neon.smmla.v4i32.v16i8"}, "i8", "vmmlaq_s32", "int8x16_t",
        f"t[n] + {_sum(8, '(n / 2)', '(n % 2)')}", _SIGNED,
    ),
    "bfdot": Spelling(
        {16: "aarch64.neon.bfdot.v4f32.v8bf16"}, "bfloat", "vbfdotq_f32", "bfloat16x8_t", _BFLOAT16, _HALVES
    ),
}  # fmt: skip
