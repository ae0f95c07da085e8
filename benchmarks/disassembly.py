"""Reads what the assembler made of a GPU plan. It needs NVRTC and nvdisasm, and no GPU.

(kernel,) = disassemble(plan)
assert kernel.spilled_bytes == 0 and kernel.inner_loop.count_of("HMMA") >= 32
"""

import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

from codegen.cuda.compiler import build_gpu
from tensor_ir.plan.gpu.plan import GpuPlan
from tilewright_runtime.gpu.binary import Launch

_SECTION = re.compile(r"^\.text\.(\w+):$", re.MULTILINE)
_LABEL = re.compile(r"(\.L\w+):")
_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(?P<predicate>@\S+\s+)?(?P<opcode>[\w.]+)(?P<rest>.*)")
_TARGET = re.compile(r"`\((\.L\w+)\)")
_MULTIPLY_ADDS = ("FFMA", "DFMA", "HFMA2", "IDP")


class Code(NamedTuple):
    """A run of instructions, each as its opcode with its modifiers, such as `LDG.E.128`."""

    opcodes: tuple[str, ...]

    @property
    def mix(self) -> Counter[str]:
        """Counts the instructions by their opcodes, without modifiers."""
        return Counter(opcode.partition(".")[0] for opcode in self.opcodes)

    def count_of(self, name: str, *modifiers: str) -> int:
        """Counts the instructions of one opcode that have all these modifiers: `("LDG", "128")`."""
        parts = (opcode.split(".") for opcode in self.opcodes)
        return sum(first == name and set(modifiers) <= set(own) for first, *own in parts)


class AssembledKernel(NamedTuple):
    """One launch of a plan, as machine code."""

    launch: Launch  # with its blocks, threads and shared bytes
    registers: int
    spilled_bytes: int
    code: Code
    inner_loop: Code  # the loop that does the most arithmetic itself; empty if there is no loop


def disassemble(plan: GpuPlan) -> list[AssembledKernel]:
    """Compiles a plan, and gives the kernels that each call launches, in order."""
    binary = build_gpu(plan)
    _, *parts = _SECTION.split(_listing(binary.code))
    listings = dict(zip(parts[::2], parts[1::2], strict=True))
    return [
        AssembledKernel(launch, *binary.usage[launch.name], *read_listing(listings[launch.name]))
        for launch in binary.run
    ]


def _listing(cubin: bytes) -> str:
    (tool,) = (file for file in files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        return subprocess.check_output([str(tool.locate()), "--print-code", path], text=True)


def read_listing(listing: str) -> tuple[Code, Code]:
    """Gives all the code in nvdisasm's listing of one kernel, and its inner loop."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    end = None
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(opcode := instruction["opcode"])
            target = _TARGET.search(instruction["rest"])
            if opcode.startswith("BRA") and target and target[1] in labels:
                loops.append(range(labels[target[1]], len(opcodes)))
            elif opcode == "EXIT" and not instruction["predicate"]:
                end = len(opcodes)
    # Slow paths lie after the last exit. They too jump backwards, but only to return.
    loops = [loop for loop in loops if loop.stop <= (end or len(opcodes))]

    def own_work(loop: range) -> tuple[int, int, int]:
        """Counts a loop's matrix instructions, multiply-adds and all, outside the loops within it."""
        within = (o for o in loops if o != loop and loop.start <= o.start and o.stop <= loop.stop)
        own = [opcodes[place].partition(".")[0] for place in set(loop).difference(*within)]
        matrices = sum(name.endswith("MMA") for name in own)
        return matrices, sum(name in _MULTIPLY_ADDS for name in own), len(own)

    inner = max(loops, key=own_work, default=range(0))
    return Code(tuple(opcodes)), Code(tuple(opcodes[inner.start : inner.stop]))
