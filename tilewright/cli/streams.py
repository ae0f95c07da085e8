"""Standard output and error that may be full, closed, or on a terminal that has gone.

A failed write is noted and dropped, so that a command still finishes and stores its work. The
failure is reported once, at the end.
"""

import io
import os
import sys
from typing import Any, TextIO


class _ForgivingFile(io.FileIO):
    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        if self.failure is None:  # text after a gap would pass for the whole
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return memoryview(data).nbytes


class Streams:
    """Takes over `sys.stdout` and `sys.stderr`, unless the caller has redirected them in Python."""

    def __init__(self) -> None:
        _occupy_closed_descriptors()
        self._out, self._err = (_ForgivingFile(number, "w", closefd=False) for number in (1, 2))
        if sys.stdout is sys.__stdout__:
            sys.stdout = _as_text(self._out, sys.stdout)
        if sys.stderr is sys.__stderr__:
            sys.stderr = _as_text(self._err, sys.stderr)

    def finish(self) -> bool:
        """Writes out what is left, and tells whether everything arrived."""
        sys.stdout.flush()
        if failure := self._out.failure:
            print(f"error: cannot write to standard output: {failure.strerror}", file=sys.stderr)
        sys.stderr.flush()
        return not (self._out.failure or self._err.failure)


def _occupy_closed_descriptors() -> None:
    """The next file to be opened, such as the database, would otherwise get the number and our text.

    Writing to a closed output still fails. Closing standard error is a way to ask for silence.
    """
    for number, mode in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)  # it gets the lowest free number


def _as_text(file: _ForgivingFile, original: TextIO | None) -> TextIO:
    if not isinstance(original, io.TextIOWrapper):
        return io.TextIOWrapper(io.BufferedWriter(file), errors="backslashreplace")
    original.flush()
    is_prompt = original.line_buffering or original.write_through
    errors = "backslashreplace"  # a name that the encoding lacks must not end the command
    return io.TextIOWrapper(
        io.BufferedWriter(file), original.encoding, errors, line_buffering=is_prompt
    )
