"""Exports a Python module that holds the kernel's LLVM text, and calls it from Numba's compiled code."""

from codegen.binary import llvm_text
from codegen.exports.subject import Subject, filled
from tensor_ir.canonical import digest
from tensor_ir.plan.nest import Plan

_USAGE = """
Each function works in Python and inside @njit code, on C-contiguous arrays. It needs only Numba.

  {results} = kernel({inputs})

For repeated calls, pack the constants once and keep the scratch. Concurrent calls need their own scratch.

  packed, scratch = pack({constants}), new_scratch()
  run({parameters}, packed, scratch)

An output may overlap an input, which then costs a copy, but not another output. It uses no more threads
than numba.get_num_threads(). Functions that call it may be compiled with cache=True.

A scalar is an array with no dimensions. float16 and bfloat16 arrays are passed as .view(np.uint16).
"""
_LOST = ["threads take equal runs of tasks, and do not help each other"]
_FAULT_CHECK = """\
    if _field(_address(scratch) + _field(_record(), {field}), 0) & 0xFFFFFFFF:
        raise ValueError("an index is out of range")
"""
_FAULT_FIELD = 8  # the place of the fault's offset in a kernel's record, after those that all have
_ELEMENTS = {"float16": "uint16", "bfloat16": "uint16", "bool": "bool_"}


def _key(value: object) -> str:
    """Gives a digest of the value that fits a signed 64-bit word, as a Python literal."""
    return f"0x{digest(value)[:15]}"


def as_module(subject: Subject[Plan]) -> str:
    """Fills in `numba.py.txt` with the kernel, and with the types and checks of its parameters."""
    plan, parameters = subject.ordered_plan, subject.parameters
    dtypes = {
        name: _ELEMENTS.get(tensor.dtype, tensor.dtype) for name, tensor in parameters.items()
    }

    def types(names: list[str]) -> str:
        arrays = (
            f"_array(types.{dtypes[n]}, {len(parameters[n].shape)}, {n.startswith('in')})"
            for n in names
        )
        return "".join(f"{array}, " for array in arrays)

    def checks(names: list[str]) -> str:
        return "".join(
            f"    if {n}.shape != {parameters[n].shape}:\n        raise "
            f'ValueError("expected {subject.described(n)}")\n'
            for n in names
            if parameters[n].shape
        )

    def addresses(names: list[str]) -> str:
        return "".join(f"_address({name}), " if name in names else "0, " for name in parameters)

    words = {
        "inputs": ", ".join(subject.names("in")),
        "results": ", ".join(subject.names("out")),
        "constants": ", ".join(subject.packed_from),
        "parameters": ", ".join(parameters),
    }
    outputs = (
        f"    {n} = np.empty({parameters[n].shape}, np.{dtypes[n]})\n" for n in subject.names("out")
    )
    llvm = llvm_text(plan)
    lost = _LOST if plan.schedule.threads > 1 else []
    return subject.heading("#", _USAGE.format(**words), lost) + filled(
        "numba.py.txt",
        **words,
        llvm=llvm,
        interface_key=_key([subject.workload.key, [t.name for t in parameters.values()]]),
        code_key=_key(llvm),
        output_spans="".join(f"_span({name}), " for name in subject.names("out")),
        separated="".join(f"_apart({name}, outputs), " for name in subject.names("in")),
        architecture=repr(plan.target.architecture),
        features=repr(plan.target.features[1:]),
        fault_offset=f", {plan.fault_offset}" if plan.graph.fault else "",
        fault_check=_FAULT_CHECK.format(field=_FAULT_FIELD) if plan.graph.fault else "",
        packed_bytes=plan.memory.packed_bytes,
        scratch_bytes=plan.scratch_bytes,
        constants_comma="".join(f"{name}, " for name in subject.packed_from),
        pack_types=types(subject.packed_from),
        run_types=types(list(parameters)),
        pack_checks=checks(subject.packed_from),
        run_checks=checks(list(parameters)),
        pack_addresses=addresses(subject.packed_from),
        run_addresses=addresses(list(parameters)),
        outputs="".join(outputs),
    )
