"""The types and small functions that a kernel's C needs, each written once and only if it is used.

Each function has a form in plain C, so that the source builds anywhere. Where the target has an
instruction that compilers would not find, `TW_NATIVE` selects an intrinsic.
"""

from codegen.c.syntax import element, float_suffix, held_as, short, size_bytes
from codegen.intrinsics import SPELLINGS
from codegen.ir import Type
from tensor_ir.targets.cpu import Target

STREAMED_BYTES = 16  # the least that one streaming store writes, and its alignment

_LIBRARY = {"abs": "fabs", "round": "rint"}
_ROUNDING = {"floor": 9, "round": 8}  # x86's rounding mode, with exceptions off
_NEON = {"sqrt": "vsqrtq", "floor": "vrndmq", "round": "vrndnq"}
# A compiler for Arm defines these only if its -march has the instruction.
_ARM_MACROS = {
    "sdot": "__ARM_FEATURE_DOTPROD",
    "smmla": "__ARM_FEATURE_MATMUL_INT8",
    "bfdot": "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC",
}
_FROM_HALF = """\
union { uint32_t bits; float value; } made = {(uint32_t)(x & 0x7fff) << 13};
  if ((x & 0x7c00) == 0x7c00) made.bits |= 0x7f800000; else made.value *= 0x1p112f;
  return x < 0 ? -made.value : made.value;"""
_TO_HALF = """\
union { float value; uint32_t bits; } made = {x};
  uint32_t sign = made.bits >> 16 & 0x8000, size = made.bits &= 0x7fffffff;
  if (size >= 0x47800000) return (int16_t)(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
  if (size >= 0x38800000) return (int16_t)(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
  made.value += 0.5f;
  return (int16_t)(sign | (made.bits - 0x3f000000));"""


class Support:
    """Collects the definitions that a kernel uses.

    Each public method but `text` defines a type or a function, unless that is already done, and gives
    its name.
    """

    def __init__(self, target: Target) -> None:
        self._target, self._features = target, frozenset(target.features)
        self._texts: dict[str, str] = {}

    def text(self) -> str:
        """Gives all the definitions so far, each after those that it uses."""
        return "\n".join(self._texts.values())

    def type(self, kind: Type, is_unsigned: bool = False) -> str:
        """Defines the C type of a scalar or a vector."""
        scalar = f"u{element(kind)}" if is_unsigned else element(kind)
        if kind.lanes == 1:
            return scalar
        name = f"u{short(kind)[1:]}" if is_unsigned else short(kind)
        self._texts.setdefault(
            name, f"typedef {scalar} {name} __attribute__((vector_size({size_bytes(kind)})));"
        )
        return name

    def loose(self, kind: Type) -> str:
        """Defines a variant of a type that may lie at any address and alias any other."""
        name = f"{short(kind)}_loose"
        self._texts.setdefault(
            name, f"typedef {self.type(kind)} {name} __attribute__((aligned(1), may_alias));"
        )
        return name

    def arithmetic(self, op: str, kind: Type) -> str:
        """Defines a function that applies one of the C library's to each lane."""
        own, builtin = self.type(kind), f"__builtin_{_LIBRARY.get(op, op)}{float_suffix(kind)}"
        if kind.lanes == 1:
            return builtin
        plain = f"{_each(kind)} a[n] = {builtin}(a[n]);\n  return a;"
        native, x86 = "", self._x86(kind)
        if x86 and op == "sqrt":
            native = f"return {x86.format(op)}(a);"
        elif x86 and op in _ROUNDING and "sse4.2" in self._features:
            intrinsic = x86.format("roundscale" if size_bytes(kind) == 64 else "round")
            native = f"return {intrinsic}(a, {_ROUNDING[op]});"
        elif (neon := self._neon(kind)) and op in _NEON:
            native = f"return ({own}){_NEON[op]}_f{kind.bits}(({neon})a);"
        return self._function(f"{op}_{short(kind)}", own, [f"{own} a"], plain, native)

    def multiply_add(self, kind: Type, must_fuse: bool) -> str:
        """Defines `a * b + c`. In one build it rounds once at every width, or twice at every width.

        With `must_fuse`, a portable build for a target that has the instruction calls the C library.
        """
        own, builtin = self.type(kind), f"__builtin_fma{float_suffix(kind)}"
        name, parameters = f"fma_{short(kind)}", [f"{own} {operand}" for operand in "abc"]
        plain = "a *= b;\n  return a + c;"  # clang would fuse a single expression where it can
        if not {"fma", "avx512f"} & self._features and self._target.architecture != "aarch64":
            return self._function(name, own, parameters, plain)
        fused = f"return {builtin}(a, b, c);"
        if kind.lanes > 1:
            fused = f"{_each(kind)} c[n] = {builtin}(a[n], b[n], c[n]);\n  return c;"
        native = fused
        if "fma" in self._features and (x86 := self._x86(kind)):
            native = f"return {x86.format('fmadd')}(a, b, c);"
        elif neon := self._neon(kind):
            native = f"return ({own})vfmaq_f{kind.bits}(({neon})c, ({neon})a, ({neon})b);"
        if must_fuse:
            return self._function(f"exact_{name}", own, parameters, fused, native)
        return self._function(name, own, parameters, plain, native)

    def half(self, is_widening: bool, lanes: int) -> str:
        """Defines a conversion from the bits of float16 to float32, or back."""
        narrow, wide = Type("float16", lanes), Type("float32", lanes)
        source, result = (narrow, wide) if is_widening else (wide, narrow)
        plain, native = _FROM_HALF if is_widening else _TO_HALF, ""
        if lanes > 1:
            plain = (
                f"{self.type(result)} r = {{0}};\n  {_each(wide)} r[n] = "
                f"{self.half(is_widening, 1)}(x[n]);\n  return r;"
            )
        if lanes >= 8 and "f16c" in self._features and (x86 := self._x86(wide)):
            if is_widening:
                native = f"return {x86.format('cvtph')}((__m{16 * lanes}i)x);"
            else:
                native = f"return ({self.type(narrow)})_mm{32 * lanes}_cvtps_ph(x, 0);"
        name = f"{'from' if is_widening else 'to'}_half_{lanes}"
        return self._function(name, self.type(result), [f"{self.type(source)} x"], plain, native)

    def dot_product(self, op: str, kind: Type, count: int) -> str:
        """Defines a dot product of two vectors of words. With a `count` of 3, an accumulator comes first."""
        spelling, own, bits = SPELLINGS[op], self.type(kind), 8 * size_bytes(kind)
        words, factor = self.type(Type("int32", kind.lanes)), spelling.c_factors.format(bits)
        parameters = [f"{own} t", f"{words} a", f"{words} b"][-count:]
        parts = "".join(
            f"{part} {name.upper()}[sizeof {name} / sizeof({part})];\n  "
            f"__builtin_memcpy({name.upper()}, &{name}, sizeof {name});\n  "
            for name, part in zip("ab", spelling.parts, strict=True)
        )
        lanes = f"{_each(kind)} r[n] = ({element(kind)})({spelling.plain});"
        plain = f"{parts}{own} r = {{0}};\n  {lanes}\n  return r;"
        if self._target.architecture == "aarch64":
            intrinsic, total = spelling.c, f"{'float' if kind.is_float else 'int'}32x4_t"
        else:
            is_vex = op == "vpdpbusd" and "avx512vnni" not in self._features
            name = spelling.c.replace("_", "_avx_") if is_vex else spelling.c
            intrinsic, total = (
                f"_mm{bits if bits > 128 else ''}_{name}",
                f"__m{bits}{'' if kind.is_float else 'i'}",
            )
        given = ", ".join([f"({total})t", f"({factor})a", f"({factor})b"][-count:])
        native = f"return ({own}){intrinsic}({given});"
        return self._function(
            f"{op}_{short(kind)}", own, parameters, plain, native, _ARM_MACROS.get(op)
        )

    def select(self, kind: Type) -> str:
        """Defines `mask ? a : b` for each lane."""
        own, bits = self.type(kind), self.type(Type(f"int{held_as(kind).bits}", kind.lanes))
        plain = (
            f"{bits} m = __builtin_convertvector(mask, {bits});\n  return "
            f"({own})((m & ({bits})a) | (~m & ({bits})b));"
        )
        return self._function(
            f"select_{short(kind)}", own, [self._mask(kind), f"{own} a", f"{own} b"], plain
        )

    def splat(self, kind: Type) -> str:
        """Defines a function that copies a scalar to every lane."""
        plain = f"return ({self.type(kind)}){{{', '.join(['x'] * kind.lanes)}}};"
        return self._function(
            f"splat_{short(kind)}", self.type(kind), [f"{element(kind)} x"], plain
        )

    def any(self, kind: Type) -> str:
        """Defines a test of whether any lane of a mask is on."""
        plain = f"int32_t r = 0;\n  {_each(kind)} r |= mask[n];\n  return r != 0;"
        return self._function(f"any_{kind.lanes}", "int32_t", [self._mask(kind)], plain)

    def masked(self, is_load: bool, kind: Type, spread: Type | None = None) -> str:
        """Defines a masked load or store, or with `spread` a gather or a scatter.

        It takes the address, the mask, the lanes' distances if they are spread, and any value to store.
        """
        own, place = self.type(kind), "p[spread[n]]" if spread else "p[n]"
        parameters = [self._pointer(is_load, kind), self._mask(kind)]
        name = f"{'load' if is_load else 'store'}_{short(kind)}"
        if spread:
            parameters.append(f"{self.type(spread)} spread")
            name += f"_by_{short(spread)}"
        if is_load:
            plain = f"{own} x = {{0}};\n  {_each(kind)} if (mask[n]) x[n] = {place};\n  return x;"
        else:
            parameters.append(f"{own} x")
            plain = f"{_each(kind)} if (mask[n]) {place} = x[n];"
        native = "" if spread else self._native_masked(is_load, kind)
        return self._function(name, own if is_load else "void", parameters, plain, native)

    def first_lanes(self, is_load: bool, kind: Type, count: int) -> str:
        """Defines a load or a store of only the first `count` lanes."""
        own, size = self.type(kind), count * size_bytes(Type(kind.scalar))
        parameters = [self._pointer(is_load, kind)]
        if is_load:
            plain = f"{own} x = {{0}};\n  __builtin_memcpy(&x, p, {size});\n  return x;"
        else:
            parameters.append(f"{own} x")
            plain = f"__builtin_memcpy(p, &x, {size});"
        native = (
            self._native_masked(is_load, kind, count) if is_load or self._target.has_masks else ""
        )
        name = f"{'load' if is_load else 'store'}_{count}_of_{short(kind)}"
        return self._function(name, own if is_load else "void", parameters, plain, native)

    def stream(self, kind: Type) -> str:
        """Defines a store that bypasses the caches on x86, if its address is aligned."""
        plain, native = f"*({self.loose(kind)} *)p = x;", ""
        if self._x86(kind, floats_only=False):
            pieces = self.type(Type("int64", size_bytes(kind) // 8))
            stores = "".join(
                f"\n  _mm_stream_si128((__m128i *)p + {n}, "
                f"(__m128i)__builtin_shufflevector(w, w, {2 * n}, {2 * n + 1}));"
                for n in range(size_bytes(kind) // STREAMED_BYTES)
            )
            native = (
                f"if ((uintptr_t)p % 16) {{ {plain} return; }}\n  {pieces} w = ({pieces})x;{stores}"
            )
        return self._function(
            f"stream_{short(kind)}", "void", ["void *p", f"{self.type(kind)} x"], plain, native
        )

    def _pointer(self, is_load: bool, kind: Type) -> str:
        pointer = f"{self.loose(Type(kind.scalar))} *p"
        return f"const {pointer}" if is_load else pointer

    def _mask(self, kind: Type) -> str:
        return f"{self.type(Type('bool', kind.lanes))} mask"

    def _x86(self, kind: Type, floats_only: bool = True) -> str:
        """Gives the pattern of x86's intrinsics for a type, such as `_mm256_{}_ps`, or "" if it has none."""
        size, is_float = size_bytes(kind), held_as(kind).is_float
        if self._target.architecture != "x86_64" or not 16 <= size <= self._target.vector_bytes:
            return ""
        start = "_mm" if size == 16 else f"_mm{8 * size}"
        if is_float:
            return f"{start}_{{}}_pd" if kind.bits == 64 else f"{start}_{{}}_ps"
        return "" if floats_only else f"{start}_{{}}_epi{held_as(kind).bits}"

    def _neon(self, kind: Type) -> str:
        """Gives NEON's name for a vector of floats, if a register has this size."""
        is_register = self._target.architecture == "aarch64" and size_bytes(kind) == 16
        return f"float{kind.bits}x{kind.lanes}_t" if is_register else ""

    def _native_masked(self, is_load: bool, kind: Type, count: int | None = None) -> str:
        """Gives the body of a masked load or store in AVX-512 or AVX2, or "" if the target has neither
        form.

        With `count`, the mask is that many leading lanes. Otherwise it is the parameter `mask`.
        """
        if not (x86 := self._x86(kind, floats_only=False)):
            return ""
        own, is_float, bits = self.type(kind), held_as(kind).is_float, 8 * size_bytes(kind)
        value = "x" if is_float else f"(__m{bits}i)x"
        if {"avx512vl", "avx512bw", "avx512dq"} <= self._features and (
            count or 4 <= kind.lanes <= 16
        ):
            to_bits = (
                self._x86(Type("int32", kind.lanes), floats_only=False)
                .removesuffix("_epi32")
                .format("movepi32_mask")
            )
            mask = hex(2**count - 1) if count else f"{to_bits}((__m{32 * kind.lanes}i)mask)"
            if is_load:
                return f"return ({own}){x86.format('maskz_loadu')}({mask}, p);"
            return f"{x86.format('mask_storeu')}(p, {mask}, {value});"
        if "avx2" not in self._features or bits > 256 or not (is_float or kind.scalar == "int32"):
            return ""
        lanes = self.type(Type(f"int{kind.bits}", kind.lanes))
        wide = (
            f"({lanes}){{{', '.join(['-1'] * count)}}}"
            if count
            else f"__builtin_convertvector(mask, {lanes})"
        )
        if is_load:
            return f"return ({own}){x86.format('maskload')}((const void *)p, (__m{bits}i){wide});"
        return f"{x86.format('maskstore')}((void *)p, (__m{bits}i){wide}, {value});"

    def _function(
        self,
        name: str,
        returned: str,
        parameters: list[str],
        plain: str,
        native: str = "",
        macro: str | None = None,
    ) -> str:
        """Defines an inline function with a `plain` body, and a `native` one if there is any.

        A macro of the same name passes its vectors by address. By value, gcc prints a note that no
        pragma stops. With a `macro`, the native body also needs that to be defined.
        """
        test = f"TW_NATIVE && defined({macro})" if macro else "TW_NATIVE"
        body = f"#if {test}\n  {native}\n#else\n  {plain}\n#endif" if native else f"  {plain}"
        declared, given, copies = [], [], ""
        for kind, _, own in (parameter.rpartition(" ") for parameter in parameters):
            if kind in self._texts and not own.startswith("*"):  # it is a vector
                declared.append(f"const {kind} *{own}_at")
                given.append(f"(const {kind}[]){{{own}}}")
                copies += f"  {kind} {own} = *{own}_at;\n"
            else:
                declared.append(f"{kind} {own}")
                given.append(own.lstrip("*"))
        text = f"TW_INLINE {returned} {name}({', '.join(declared)}) {{\n{copies}{body}\n}}"
        if copies:
            names = ", ".join(parameter.rpartition(" ")[2].lstrip("*") for parameter in parameters)
            text += f"\n#define {name}({names}) {name}({', '.join(given)})"
        self._texts.setdefault(name, text)
        return name


def _each(kind: Type) -> str:
    return f"for (int n = 0; n < {kind.lanes}; n++)"
