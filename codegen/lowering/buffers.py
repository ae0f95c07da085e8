"""Says where each buffer of a plan lies, in terms of the table of pointers that a kernel is given.

The table has a slot for each input, then each output and each dim, then the packed constants, then
the scratch. The scratch starts with the buffers that all threads share, and each thread's own follow.
An output that updates an input is written through that input's slot.
"""

from collections.abc import Mapping

from codegen.ir import BufferRef
from codegen.lowering.conversions import in_memory
from tensor_ir.plan.nest import BasePlan, Buffer, Storage


def buffer_references(plan: BasePlan, buffers: Mapping[str, Buffer]) -> dict[str, BufferRef]:
    """Gives a reference to each of `buffers` and to each dim, by name."""
    arguments = [tensor.name for tensor in plan.graph.inputs + plan.graph.outputs]
    arguments += [dim.name for dim in plan.graph.dims]
    updated = dict(plan.graph.updates)
    packed_slot, scratch_slot = len(arguments), len(arguments) + 1
    memory = plan.memory
    references = {n: BufferRef(n, "int64", arguments.index(n)) for n, _, _ in plan.graph.dims}
    for name, buffer in buffers.items():
        dtype = in_memory(buffer.dtype)
        if buffer.storage is Storage.ARGUMENT:
            reference = BufferRef(name, dtype, arguments.index(updated.get(name, name)))
        elif buffer.storage is Storage.PACKED:
            reference = BufferRef(name, dtype, packed_slot, memory.offsets[name])
        elif buffer.storage is Storage.SHARED:
            reference = BufferRef(name, dtype, scratch_slot, memory.offsets[name])
        else:
            offset_bytes = memory.shared_bytes + memory.offsets[name]
            reference = BufferRef(name, dtype, scratch_slot, offset_bytes, memory.local_bytes)
        references[name] = reference
    return references
