"""Says where each buffer of a plan lies, in terms of the table of pointers that a kernel is given.

The table has a slot for each input, then each output, then the packed constants, then the scratch. The
scratch starts with the buffers that all threads share, and each thread's own follow.
"""

from collections.abc import Mapping

from codegen.ir import BufferRef
from codegen.lowering.conversions import in_memory
from tensor_ir.plan.nest import BasePlan, Buffer, Storage


def buffer_references(plan: BasePlan, buffers: Mapping[str, Buffer]) -> dict[str, BufferRef]:
    """Gives a reference to each of `buffers`, by name."""
    arguments = [tensor.name for tensor in plan.graph.inputs + plan.graph.outputs]
    packed_slot, scratch_slot = len(arguments), len(arguments) + 1
    memory, references = plan.memory, {}
    for name, buffer in buffers.items():
        dtype = in_memory(buffer.dtype)
        if buffer.storage is Storage.ARGUMENT:
            reference = BufferRef(name, dtype, arguments.index(name))
        elif buffer.storage is Storage.PACKED:
            reference = BufferRef(name, dtype, packed_slot, memory.offsets[name])
        elif buffer.storage is Storage.SHARED:
            reference = BufferRef(name, dtype, scratch_slot, memory.offsets[name])
        else:
            offset_bytes = memory.shared_bytes + memory.offsets[name]
            reference = BufferRef(name, dtype, scratch_slot, offset_bytes, memory.local_bytes)
        references[name] = reference
    return references
