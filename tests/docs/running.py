"""Runs a page's code blocks as a reader would. docs/development.md gives the rules."""

import ast
import doctest
import io
import json
import linecache
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.main import app

SERVER = "127.0.0.1:8000"

# A budget ends at its first limit, so a count of trials shortens a run without timing the test.
# The PyTorch backend, `compile` and `jit` take only seconds.
_SHORTER_BUDGETS = {
    r"(tilewright (?!compile).*--seconds \d+)": r"\1 --trials 3",
    r"(tilewright compile .*--seconds) \d+": r"\1 3",
    r"(?<=jit\(seconds=)\d+": "1",
    r"(?<!jit\()\bseconds=\d+": r"\g<0>, trials=3",
    r'(?<=, )"seconds": \d+': r'\g<0>, "trials": 3',
    r'options={"seconds": \d+': 'options={"seconds": 3',
}
_ADDRESS = re.compile(r"\w+://[^/\s\"']+|(?<=curl )[^/\s]+")


class Reader:
    """Follows one page in the current folder. `server` is the host and port that replace SERVER."""

    def __init__(self, server=None):
        self._server = server
        self._variables = {"__name__": "__main__"}
        self._printed = None

    def follow(self, block):
        match block.mark, block.language:
            case "not checked", "text":
                pass
            case "not run", "python":
                ast.parse(block.text, block.place)
            case "not run", "sh":
                _check_options(block)
            case "file", _:
                Path(block.argument).write_text(block.text)
            case None, "json":
                tw.Workload.parse(json.loads(block.text))
            case None, "python":
                self._printed = self._run_python(block)
            case None, "sh":
                self._printed = self._run_shell(block)
            case None, "text":
                self._compare(block)
            case _:
                raise AssertionError(f"{block.place} needs a known language, or a comment")

    def _run_python(self, block):
        with redirect_stdout(io.StringIO()) as printed:
            text = self._adapted(block)
            linecache.cache[block.place] = (
                len(text),
                None,
                text.splitlines(True),
                block.place,
            )  # for `jit`
            exec(compile(text, block.place, "exec"), self._variables)
        return printed.getvalue()

    def _run_shell(self, block):
        # Without --fail-with-body, curl succeeds whatever the server answers.
        script = self._adapted(block).replace("curl ", "curl --fail-with-body ")
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{block.place} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def _adapted(self, block):
        """Gives the block's text with short budgets, and aimed at the test's own server."""
        text = block.text
        for address in _ADDRESS.findall(text):
            is_ours = self._server and address.removeprefix("http://") == SERVER
            assert is_ours, f"{block.place} names {address}, which the test did not start"
        for budget, shorter in _SHORTER_BUDGETS.items():
            text = re.sub(budget, shorter, text)
        return text.replace(SERVER, self._server) if self._server else text

    def _compare(self, block):
        assert self._printed is not None, f"{block.place} follows no block that ran"
        wanted = re.sub(r"(?m)^ *\.\.\.\n", "...", block.text)
        is_same = doctest.OutputChecker().check_output(wanted, self._printed, doctest.ELLIPSIS)
        assert is_same, f"{block.place} differs from the real output:\n{self._printed}"
        self._printed = None


def _check_options(block):
    """With --help, a command refuses unknown options and then does nothing."""
    for line in block.text.splitlines():
        if line.startswith("tilewright "):
            result = CliRunner().invoke(app, [*shlex.split(line, comments=True)[1:], "--help"])
            assert result.exit_code == 0, f"{block.place} is refused:\n{result.output}"
