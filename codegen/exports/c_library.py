"""Exports a whole model as C: a header, one source with all its kernels, and an example program.

The source does what the model's runtime does. It walks a constant table of steps, and gives each
step's kernel the addresses that the manifest says. The weights are packed already, so it has no
packing code.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from codegen.c.printer import print_runs
from codegen.exports import c, c_sizes
from codegen.exports.interface import ELEMENTS, header_of
from codegen.exports.subject import filled, parameter_name
from codegen.lowering.nests import lower
from tensor_ir.plan.nest import Plan
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import cached_property
from tilewright_runtime.model.manifest import FIRST_ARGUMENT, Manifest, Step
from tilewright_runtime.sizes import Point, Size
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGERS, Tensor

_HEADING = """\
The model {name}, compiled by Tilewright for {target}.

  cc -O2 -fopenmp -c {prefix}.c                      with gcc 12 or clang 14, or newer; link with -lm
  cc -O2 -fopenmp main.c {prefix}.c -lm && ./a.out   checks a stored answer, and times the model

  {prefix}_run({arguments}, weights, arena);

- The caller owns all memory. Nothing is allocated or kept.
- weights are the {macro}_WEIGHTS_BYTES of {prefix}.weights, read or mapped. They fit only the source
  that was written with them. Calls may share them, and are fastest if they start at a multiple of 64.
- arena has {macro}_ARENA_BYTES, and serves one call at a time.
- Tensors are row-major, and no output may overlap another tensor. The 16-bit floats are given as bits.
- It returns 0, or the number, from 1, of the layer in which an index was out of range. The outputs are
  then wrong. The source's table of steps has each layer's number and name.
- It uses at most {threads} thread(s), and no more than OMP_NUM_THREADS or omp_set_num_threads allow.
- It is safe inside a parallel region. There, and without -fopenmp, it uses the calling thread alone.
- {prefix}_supported tells whether this processor has the instructions. With -DTW_PORTABLE, any will do.

The tensors, in the model's order:
{tensors}
"""
_SIZES_HEADING = "\nIt returns -1 and writes nothing unless its sizes meet all of these:\n"
_NO_FAULT_FLAG, _INVALID_SIZES = -1, -1


class _Parameter(NamedTuple):
    """An input or an output of the model, under a name that C can spell."""

    name: str
    tensor: Tensor
    is_input: bool


@dataclass(frozen=True)
class CLibrary:
    """A C library is a model's manifest with the plans of its kernels, and writes them as text."""

    prefix: str  # of the names of its symbols and files
    manifest: Manifest
    plans: Sequence[Plan]  # by the numbers that steps use
    target: Target
    weights_bytes: int
    example_sizes: Point  # of the input in the example file

    def header(self) -> str:
        """Writes the comment that says how to call the library, and its declarations."""
        heading = _HEADING.format(
            name=json.dumps(self.manifest.name),
            target=json.dumps(str(self.target)),
            prefix=self.prefix,
            macro=self.prefix.upper(),
            arguments=self._arguments(self._sizes.values()),
            threads=self.target.threads,
            tensors="\n".join(
                f"  {name}: {tensor.dtype}{self._shape(tensor)}, {json.dumps(tensor.name)}"
                for name, tensor, _ in self._parameters
            ),
        )
        if tests := c_sizes.requirements(self.manifest.sizing, self._sizes):
            heading += _SIZES_HEADING + "".join(f"  {test}\n" for test in tests)
        comment = "".join(f"// {line}".rstrip() + "\n" for line in heading.splitlines())
        sizes = {
            "WEIGHTS_BYTES": self.weights_bytes,
            "ARENA_BYTES": c.with_slack(self.manifest.arena_bytes),
        }
        declarations = [f"int {self.prefix}_supported(void)", self._signature]
        return f"{comment}\n{header_of(self.prefix, sizes, declarations)}"

    def source(self) -> str:
        """Writes the kernels, the table of steps and the public functions."""
        modules = ((lower(plan), "int64" in plan.graph.used_dtypes) for plan in self.plans)
        functions, runs = print_runs(modules, self.target)
        kernels = (
            "\n  ".join([f"static void kernel{number}(char *const *table) {{", *calls]) + "\n}"
            for number, calls in enumerate(runs)
        )
        steps = self.manifest.steps
        regions = [
            *(parameter.name for parameter in self._parameters),
            *["sizes"] * bool(self._sizes),
        ]
        running = filled(
            "library.c.txt",
            longest_table=max((len(step.table) for step in steps), default=1),
            steps="".join(_row(number, step) for number, step in enumerate(steps, 1)),
            signature=self._signature,
            checks="".join(f"  {line}\n" for line in self._size_checks()),
            arguments=", ".join(f"(char *){name}" for name in regions),
            copies="".join(self._copies()),
        )
        parts = [
            f'#include "{self.prefix}.h"',
            c.prelude(self.target, self.target.threads),
            functions,
            *kernels,
            c.supported_function(self.prefix, self.target),
        ]
        return "\n\n".join(parts) + "\n" + running

    def main(self) -> str:
        """Writes the example program. It reads each input and then each output from one file."""
        read, compared = [], []
        for name, tensor, is_input in self._parameters:
            tensor = tensor.resized(self.example_sizes)
            size = f"{tensor.size_bytes}ull"
            if is_input:
                read.append(f"void *{name} = next(example, {size});")
                continue
            read.append(f"void *{name} = room({size}), *stored_{name} = next(example, {size});")
            # Integers must be equal, so those of any width are compared as bytes.
            is_float = tensor.dtype not in INTEGERS
            count = f"{math.prod(tensor.shape)}ull"
            compared.append(
                f"is_right &= is_close({name}, stored_{name}, {count}, {tensor.dtype.upper()});"
                if is_float
                else f'is_right &= !memcmp({name}, stored_{name}, {size}) || !puts("WRONG: {name}");'
            )
        return filled(
            "library_main.c.txt",
            prefix=self.prefix,
            macro=self.prefix.upper(),
            checking=filled("checking.c.txt"),
            read="\n  ".join(read),
            compared="\n  ".join(compared),
            arguments=self._arguments(map(str, self.example_sizes.values())),
        ).lstrip()

    @cached_property
    def _parameters(self) -> list[_Parameter]:
        outputs = [output.tensor for output in self.manifest.outputs]
        return [
            _Parameter(parameter_name(role, number, tensor.name), tensor, role == "in")
            for role, tensors in (("in", self.manifest.inputs), ("out", outputs))
            for number, tensor in enumerate(tensors)
        ]

    @cached_property
    def _sizes(self) -> dict[str, str]:
        return c_sizes.size_parameters({dim.name: dim.name for dim in self.manifest.sizing.dims})

    def _shape(self, tensor: Tensor) -> str:
        sizes = (
            n.text(self._sizes.__getitem__) if isinstance(n, Size) else n for n in tensor.shape
        )
        return f"[{', '.join(map(str, sizes))}]"

    def _size_checks(self) -> list[str]:
        """Gives the statements that refuse invalid sizes, and put the others where kernels read them."""
        listed = [f"const int64_t sizes[] = {{{', '.join(self._sizes.values())}}};"] * bool(
            self._sizes
        )
        return c_sizes.refusal(self.manifest.sizing, self._sizes, _INVALID_SIZES) + listed

    def _arguments(self, sizes: Iterable[str]) -> str:
        return ", ".join([*(parameter.name for parameter in self._parameters), *sizes])

    @property
    def _signature(self) -> str:
        tensors = "".join(
            f"{'const ' if is_input else ''}{ELEMENTS[tensor.dtype]} *{name}, "
            for name, tensor, is_input in self._parameters
        )
        tensors += "".join(f"int64_t {size}, " for size in self._sizes.values())
        return f"int {self.prefix}_run({tensors}const void *weights, void *arena)"

    def _size_bytes(self, tensor: Tensor) -> str:
        return c_sizes.formula(math.prod(tensor.shape) * DTYPE_BYTES[tensor.dtype], self._sizes)

    def _copies(self) -> list[str]:
        """Gives the statements that copy the outputs which no layer writes in their own place."""
        first = FIRST_ARGUMENT + len(self.manifest.inputs)
        return [
            f"  __builtin_memcpy(regions[{region}], regions[{output.address.region}] + "
            f"{output.address.offset_bytes}, {self._size_bytes(output.tensor)});\n"
            for region, output in enumerate(self.manifest.outputs, first)
            if output.address.region != region
        ]


def _row(number: int, step: Step) -> str:
    """Writes one line of the table of steps."""
    addresses = ", ".join(f"{{{region}, {offset}}}" for region, offset in step.table)
    fault_offset = _NO_FAULT_FLAG if step.fault_offset is None else step.fault_offset
    fields = f"kernel{step.kernel}, {fault_offset}, {len(step.table)}, {{{addresses}}}"
    return f"  {{{fields}}},  // {number}: {json.dumps(step.name)}\n"
