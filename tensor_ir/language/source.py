"""Lines of program text, their syntax trees, and errors that point into them."""

import ast
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensor_ir import limits
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.index import Index

_EXCERPT_CHARACTERS = 100
_LAST_UNSHIFTED_COLUMN = 80  # for a place further right, the excerpt is centred on it


class TextLimits(NamedTuple):
    """These are the limits that differ between a program that is typed and one that is stored."""

    characters: int
    nesting: int
    operations: int


TYPED = TextLimits(limits.PROGRAM_CHARACTERS, limits.NESTING, limits.OPERATIONS)
# A stored program is in canonical form, which spells out names, brackets, signs and chained
# comparisons. Its limits are higher, so that every program that was accepted can be read back.
STORED = TextLimits(32 * TYPED.characters, TYPED.nesting + 64, 2 * TYPED.operations)


@dataclass(frozen=True)
class Line:
    """A line is the text of one stage, with its number in the program."""

    number: int
    text: str
    dims: Mapping[str, int] = field(default_factory=dict)  # the sizes that it may use, by name
    # What each node is as an index. Every node above it asks again, so the answer is kept.
    indices: dict[ast.expr, Index | None] = field(default_factory=dict, compare=False, repr=False)

    def error(self, place: ast.AST | int, message: str) -> WorkloadError:
        """Gives an error with a caret under `place`, which is a node or a column."""
        if isinstance(place, int):
            column = place
        else:  # ast counts UTF-8 bytes
            column = len(self.text.encode()[: getattr(place, "col_offset", 0)].decode())
        start = column - _EXCERPT_CHARACTERS // 2 if column > _LAST_UNSHIFTED_COLUMN else 0
        excerpt = self.text[start : start + _EXCERPT_CHARACTERS]
        excerpt = "".join(c if c.isprintable() else " " for c in excerpt)
        caret = " " * (column - start) + "^"
        return WorkloadError(f"line {self.number}: {message}\n  {excerpt}\n  {caret}")

    def assignment(self, most_nesting: int) -> ast.Assign:
        """Gives the line's syntax tree, if it is one assignment that is not nested too deep."""
        too_deep = f"nested more than {most_nesting} deep; move a part into a stage of its own"
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(self.text).body
        except SyntaxError as error:
            message = too_deep if "too many nested" in error.msg else error.msg
            raise self.error(max((error.offset or 1) - 1, 0), message) from None
        except (RecursionError, MemoryError):
            raise self.error(0, too_deep) from None
        except ValueError:
            raise self.error(0, "the line holds a character that is not text") from None
        first = statements[0]
        if len(statements) > 1:
            raise self.error(statements[1], "write one stage per line")
        if not isinstance(first, ast.Assign) or len(first.targets) != 1:
            raise self.error(first, "a stage is one assignment, like C[i,j] = A[i,j] + 1")
        pending: list[tuple[ast.AST, int]] = [(first.targets[0], 1), (first.value, 1)]
        while pending:
            node, depth = pending.pop()
            if depth > most_nesting:
                raise self.error(node, too_deep)
            # `a and b and c` and `a < b < c` are flat in Python's tree, but nest in ours.
            depth += len(getattr(node, "values", ())) + len(getattr(node, "comparators", ()))
            children = ast.iter_child_nodes(node)
            pending += [(child, depth + 1) for child in children if isinstance(child, ast.expr)]
        return first


def split_lines(program: object, most_characters: int, dims: Mapping[str, int]) -> list[Line]:
    """Gives the lines that hold a stage, numbered as the user counts them."""
    if isinstance(program, list | tuple) and all(isinstance(line, str) for line in program):
        program = "\n".join(program)
    if not isinstance(program, str):
        raise WorkloadError(f"program must be a string or a list of lines, not {shown(program)}")
    if len(program) > most_characters:
        raise WorkloadError(
            f"the program has {len(program):,} characters; the limit is {most_characters:,}"
        )
    numbered = enumerate(program.removeprefix("\ufeff").splitlines(), start=1)
    stripped = ((number, text.strip()) for number, text in numbered)
    lines = [
        Line(number, text, dims) for number, text in stripped if text and not text.startswith("#")
    ]
    if not lines:
        raise WorkloadError("the program has no stage; write one like C[i] = A[i] + 1")
    if len(lines) > limits.STAGES:
        raise WorkloadError(f"the program has {len(lines)} stages; the limit is {limits.STAGES}")
    return lines
