"""A long-lived child process that answers requests, and is replaced when it crashes or hangs."""

from __future__ import annotations

import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tilewright_runtime.affinity import BINDING_VARIABLES, unbound

# With -P a user's own db.py or server.py in the working folder cannot shadow our packages.
_START = "import sys; sys.path.append(sys.argv[1]); from measure.child import serve; serve()"
_PACKAGES = str(Path(__file__).resolve().parent.parent)


class ChildDiedError(Exception):
    """The child has ended. The message says how, with the last line of its output."""


class ChildTimeoutError(Exception):
    """The child did not answer in time, and has been killed."""


class RequestFailedError(Exception):
    """The request raised an exception in the child, which lives on."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(f"{kind}: {message}")
        self.kind, self.message = kind, message


class Child:
    """Runs one instance of `service`, a "module:Class". It starts on the first request."""

    def __init__(self, service: str, environment: Mapping[str, str], is_quiet: bool = True) -> None:
        """Adds `environment` to ours. Unless it is quiet, the child shares our stderr."""
        self._service, self._environment, self._is_quiet = service, environment, is_quiet
        self._running: tuple[subprocess.Popen[bytes], Connection, Any] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def connection(self) -> Connection:
        self.start()
        assert self._running is not None
        return self._running[1]

    def start(self) -> None:
        if self._running:
            return
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        # Binding would put the main threads of all children on the same core.
        inherited = {name: os.environ[name] for name in os.environ.keys() - BINDING_VARIABLES}
        with theirs, unbound():
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _START,
                    _PACKAGES,
                    self._service,
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,  # never written: its closing tells the child that we died
                stdout=log,
                stderr=log if self._is_quiet else None,
                pass_fds=[theirs.fileno()],
                env={**inherited, **self._environment},
                # Ctrl-C is for the parent to handle. A new session would do too, but Linux may give
                # each session an equal share of the cores, whatever its niceness.
                process_group=0,
            )
        ours.setblocking(True)
        self._running = process, Connection(ours.detach()), log

    def send(self, method: str, *arguments: object) -> None:
        """Asks the child to call a method of its service, and does not wait for the answer."""
        try:
            self.connection.send((method, arguments))
        except OSError:
            raise ChildDiedError(self._cause_of_death()) from None

    def receive(self, timeout_s: float) -> Any:
        """Gives the answer to the oldest request, or kills the child if none comes in time."""
        try:
            if not self.connection.poll(max(timeout_s, 0)):
                self.stop()
                raise ChildTimeoutError(f"no answer in {max(timeout_s, 0):.1f} s")
            failure, result = self.connection.recv()
        except (EOFError, OSError):
            raise ChildDiedError(self._cause_of_death()) from None
        if failure:
            raise RequestFailedError(failure, result)
        return result

    def request(self, method: str, *arguments: object, timeout_s: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout_s)

    def stop(self) -> None:
        if self._running:
            (process, connection, log), self._running = self._running, None
            with process, connection, log:
                process.kill()

    def _cause_of_death(self) -> str:
        """Waits briefly for a dying child, and says how it ended and what it last wrote."""
        assert self._running is not None
        process, _, log = self._running
        deadline = time.monotonic() + 2
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.stop()
        code = process.returncode
        cause = (
            f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        )
        return ": ".join([cause, *last_words])


def exit_with_parent() -> None:
    """Ends this process as soon as its standard input closes, even in the middle of a kernel."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def serve() -> None:
    """Runs in the child: makes the service, and calls its methods for the parent until killed."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or a terminal may suspend us for logging
    exit_with_parent()
    module, _, name = sys.argv[2].partition(":")
    service = getattr(importlib.import_module(module), name)()
    with Connection(int(sys.argv[3])) as connection:
        while True:
            method, arguments = connection.recv()
            try:
                answer: tuple[str | None, Any] = None, getattr(service, method)(*arguments)
            except Exception as error:  # the parent decides what each one means
                kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
                answer = kind, str(error)
            connection.send(answer)
