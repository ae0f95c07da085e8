"""The machine lock among other users, and holders that are suspended, dead or forked."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from measure import lock
from measure.lock import lock_path, machine_lock
from tensor_ir.errors import TuningError
from tests.processes import wait_for

names_holders = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its locks")


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(lock, "_passed_over", set())
    monkeypatch.setattr(lock, "_IDLE_HOLDER_S", 0)
    monkeypatch.setattr(lock, "_LOOK_S", 0.01)


@contextmanager
def holding(path, then="pass"):
    """Another process, which locks the file and lives until the block ends."""
    code = (
        "import fcntl, os, sys; file = open(sys.argv[1], 'a'); fcntl.flock(file, fcntl.LOCK_EX)\n"
        f"{then}\nprint(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code, path], **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def is_free():
    with machine_lock(0) as is_ours:
        return is_ours


def test_it_admits_one_at_a_time():
    outcomes = []
    with machine_lock() as is_ours:
        other = threading.Thread(target=lambda: outcomes.append(is_free()))
        other.start()
        other.join()
    assert is_ours and outcomes == [False] and is_free()


def test_its_files_are_open_to_every_user():
    before = os.umask(0o077)
    try:
        assert is_free()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in lock_path().parent.iterdir()] == [0o666] * 2


@pytest.mark.parametrize(("allowed", "is_shared"), [("write", True), ("read", True), ("", False)])
def test_another_users_files_do_not_stop_us(monkeypatch, allowed, is_shared):
    """The refusals are simulated, so that they also hold for root."""
    assert is_free()
    theirs, real_open = set(lock_path().parent.iterdir()), os.open

    def guarded_open(path, flags, *mode):
        is_allowed = allowed == "write" or (allowed == "read" and not flags & os.O_RDWR)
        is_refused = not is_allowed or flags & os.O_CREAT  # as with fs.protected_regular
        if Path(path) in theirs and not flags & os.O_EXCL and is_refused:
            raise PermissionError(13, "Permission denied")
        return real_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", guarded_open)
    with machine_lock() as is_ours:
        assert is_ours and not is_free()
    with holding(lock_path()):
        assert is_free() != is_shared


@names_holders
def test_a_waiter_learns_who_holds_it_and_may_give_up(monkeypatch):
    told = []
    with holding(lock_path()) as holder:
        with machine_lock(keep_waiting=lambda why: told.append(why) or len(told) < 3) as is_ours:
            assert not is_ours
        assert told == [f"the machine lock {lock_path()}, which process {holder.pid} holds"] * 3
        monkeypatch.setattr(lock, "_PATIENCE_S", 0)
        with pytest.raises(TuningError, match=f"process {holder.pid} holds"), machine_lock():
            pass
    assert is_free()


@names_holders
@pytest.mark.parametrize("suffix", [".lock", ".queue"])
def test_a_suspended_holder_is_passed_and_the_others_still_take_turns(caplog, suffix):
    with holding(lock_path().with_suffix(suffix)) as holder:
        holder.send_signal(signal.SIGSTOP)
        with machine_lock(60) as is_ours, machine_lock(0.1) as is_also_ours:
            assert is_ours and not is_also_ours
        assert caplog.text.count(f"process {holder.pid} (suspended)") == 1
        holder.send_signal(signal.SIGCONT)
        wait_for(lambda: psutil.Process(holder.pid).status() != psutil.STATUS_STOPPED)
        assert not is_free()


@names_holders
def test_a_dead_holder_whose_child_has_the_file_is_passed(caplog):
    with holding(lock_path(), then="if os.fork(): os._exit(0)"), machine_lock(60) as is_ours:
        assert is_ours and "ended, but a child of it" in caplog.text


def test_a_forked_child_neither_keeps_the_lock_nor_frees_it():
    code = """if True:
        import os, sys
        from measure.lock import machine_lock
        with machine_lock():
            if os.fork() == 0:
                sys.exit()  # through the end of the block
            os.wait()
            if os.fork() == 0:
                print(flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        assert parent.stdout.readline() and not is_free()
        parent.kill()
        parent.wait()
        assert is_free() and not lock._passed_over
