"""Compiles LLVM text to machine code, in this process.

Only LLVM's back end runs. Its O3 pipeline would triple the time for no gain.
"""

import functools

from llvmlite import binding

# Only a target's listed features are used. Its processor name guides scheduling, nothing more.
BASE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def compile_object(text: str, architecture: str) -> bytes:
    """Compiles a module of LLVM text to the bytes of an object file."""
    machine = _shared_machine(architecture)
    with _parsed(text, machine) as module:
        return bytes(machine.emit_object(module))


def compile_assembly(text: str, architecture: str) -> str:
    """Compiles a module of LLVM text to the assembly of the code that `compile_object` gives."""
    machine = _shared_machine(architecture)
    with _parsed(text, machine) as module:
        return str(machine.emit_assembly(module))


def new_machine(architecture: str) -> binding.TargetMachine:
    """Creates LLVM's target machine for an architecture.

    It is for this operating system if this machine has that architecture, and otherwise for Linux.
    The processor's features are not set here, since they come with each module's text.
    """
    triple = binding.get_process_triple()
    if triple.replace("arm64", "aarch64").startswith(architecture):
        binding.initialize_native_target()  # all targets would take 9 MB more memory
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        triple = f"{architecture}-unknown-linux-gnu"
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(
        BASE_CPUS[architecture], opt=2, reloc="pic", codemodel="small"
    )


_shared_machine = functools.cache(new_machine)


def _parsed(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Parses and verifies a module, and gives it the machine's triple and data layout."""
    # A context keeps every constant that it has seen, so each module gets one that dies with it.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    return module
