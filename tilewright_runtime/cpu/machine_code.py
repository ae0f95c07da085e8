"""LLVM text to machine code, in process. Only the back end runs: O3 triples the time for no gain."""

import functools

from llvmlite import binding

# Only a target's listed features are used. Its processor name guides scheduling, nothing more.
BASE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def compile_object(text: str, architecture: str) -> bytes:
    machine = _shared_machine(architecture)
    with _parsed(text, machine) as module:
        return bytes(machine.emit_object(module))


def compile_assembly(text: str, architecture: str) -> str:
    machine = _shared_machine(architecture)
    with _parsed(text, machine) as module:
        return str(machine.emit_assembly(module))


def new_machine(architecture: str) -> binding.TargetMachine:
    """For this system if it has that architecture, else for Linux. Features come with the text."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = binding.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(architecture):
        triple = f"{architecture}-unknown-linux-gnu"
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(
        BASE_CPUS[architecture], opt=2, reloc="pic", codemodel="small"
    )


_shared_machine = functools.cache(new_machine)


def _parsed(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    # A context keeps every constant that it has seen, so each module gets one that dies with it.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    return module
