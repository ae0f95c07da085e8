"""Running the `tilewright` command as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

COMMAND = [sys.executable, "-P", "-m", "tilewright"]


def run(*words, **options):
    return subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=120, **options
    )


def start(*words):
    return subprocess.Popen(
        [*COMMAND, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


class Daemon:
    """A command that runs until it is ended."""

    def __init__(self, *words):
        self._words = words
        self.family = []  # every process that it has had, as far as was seen
        self.start()

    def start(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self.process = subprocess.Popen([*COMMAND, *map(str, self._words)], stderr=self._log)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    @property
    def address(self):
        def announcement():
            found = re.search(r" at (\w+://127\.0\.0\.1:\d+)\n", self.log)
            assert found or self.process.poll() is None, self.log
            return found

        return wait_for(announcement)[1]

    def children(self):
        with suppress(psutil.NoSuchProcess):
            found = psutil.Process(self.process.pid).children(recursive=True)
            self.family += found
            return found
        return []

    def kill(self):
        self.children()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.children()
        self.process.terminate()
        self.process.wait(60)
        assert "Traceback" not in self.log, self.log
        wait_for(lambda: have_ended(self.family))
