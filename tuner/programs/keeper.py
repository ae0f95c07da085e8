"""Runs commands through the keeper, a helper process that leaves none of their processes behind."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from tensor_ir.errors import TuningError
from tilewright_runtime.affinity import unbound

_SCRIPT = Path(__file__).with_name("keeper_main.py")


class Ended(NamedTuple):
    """How a command ended."""

    status: int | None  # negative for a signal, and None if it could not be started
    wall_s: float
    output: str  # stdout and stderr together, or else why it could not be started


class Keeper(AbstractContextManager["Keeper"]):
    """A keeper runs one command at a time. It owns a temporary `folder`, which goes when it does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tilewright-study-"))
        # In a session of its own, it outlives a signal to our whole group and can clean up.
        with unbound():
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, self.folder],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True,
            )  # fmt: skip

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._process.communicate()

    def run(
        self, words: Sequence[str], folder: Path, variables: Mapping[str, str], limit_s: float
    ) -> Ended:
        """Runs a command in `folder`, with no shell, and kills it after `limit_s`."""
        assert self._process.stdin and self._process.stdout
        order = {"words": words, "folder": str(folder), "variables": variables, "limit_s": limit_s}
        with suppress(BrokenPipeError):
            print(json.dumps(order), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise TuningError("the process that runs the study's commands was killed")
        return Ended(**json.loads(answer))
