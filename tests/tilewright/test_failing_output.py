"""Commands whose output is full or closed."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from tensor_ir.errors import InputError
from tests.processes import COMMAND
from tilewright.cli.output import write_texts

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")


def in_shell(words, redirection, **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *words.split()]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("words", "redirection", "cause"),
    [
        ("--help", "> /dev/full", "No space left on device"),
        ("target cpu:avx2 --json", "> /dev/full", "No space left on device"),
        ("--version", ">&-", "Bad file descriptor"),
    ],
)
def test_lost_output_is_one_line_and_status_1(words, redirection, cause):
    ended = in_shell(words, redirection)
    assert ended.stderr == f"error: cannot write to standard output: {cause}\n"
    assert ended.returncode == 1


def test_a_reader_that_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        ended = in_shell("--version", "", stdout=pipe)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1) and "Broken pipe" in ended.stderr


@pytest.mark.parametrize("redirection", ["2> /dev/full", "2>&-"])
def test_an_error_that_cannot_be_shown_keeps_its_status_and_stays_off_stdout(redirection):
    ended = in_shell("target nonsense", redirection, stdout=subprocess.PIPE)
    assert (ended.returncode, ended.stdout) == (2, "")


def test_a_full_disk_leaves_the_old_files_as_they_were(tmp_path):
    folder, old = tmp_path / "out", {"kernel.h": "old header", "kernel.c": "old source"}
    write_texts(old, folder)
    (folder / "kernel.c").chmod(0o640)
    new = {"kernel.h": "new header", "kernel.c": "x" * 2**21}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write to .*: File too large"):
            write_texts(new, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in folder.iterdir()} == old

    write_texts(new, folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == new
    assert (folder / "kernel.c").stat().st_mode & 0o777 == 0o640


def test_a_name_that_the_encoding_lacks_is_escaped():
    words, ascii_only = "batch - --dry-run", os.environ | {"PYTHONIOENCODING": "ascii"}
    done = in_shell(words, ">&2", input="name,op,m,n\nZoë,softmax,2,2", env=ascii_only)
    assert done.returncode == 0 and "Zo\\xeb" in done.stderr
