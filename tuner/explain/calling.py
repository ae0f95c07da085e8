"""Shows how to call a kernel from Python and from C, with the caller's names in the caller's order."""

from typing import Any

from codegen.exports import FORMATS, formats_for
from codegen.exports.c_example import example_for
from tuner.answer import Answer


def calling(answer: Answer) -> dict[str, Any]:
    """Gives a call in Python, an example in C if there is such an export, and each export's file name."""
    workload, subject = answer.task.workload, answer.subject()
    formats = formats_for(answer.task.target.kind, workload.program.is_loops)
    call = f"kernel({', '.join(workload.to_json()['inputs'])})"
    if not workload.program.is_loops:
        call = f"{', '.join(tensor.name for tensor in workload.outputs)} = {call}"
    return {
        "python": call,
        "c": example_for(subject)._asdict() if "c" in formats else None,
        "files": {name: subject.prefix + FORMATS[name].suffix for name in formats},
    }
