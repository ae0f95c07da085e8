"""The keeper: a process that runs a study's commands, and ends every process that they start.

It reads one order a line and answers each with a line. When its input closes, even because the study
was killed, it ends all its descendants and removes its folder. On Linux it adopts orphans, so a
daemon that has left its session is still a descendant. It runs as a script, and imports nothing of
Tilewright's.
"""

import ctypes
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_KEPT_BYTES = 2**19  # of each end of a command's output
_READER_WAIT_S = 1.0  # for output that some process beyond our reach holds open


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_descendants() -> None:
    """Kills and reaps until none is left, since one may fork while the others are being killed."""
    while True:
        killed = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
                killed.append(process)
        if not killed or psutil.wait_procs(killed, _READER_WAIT_S)[1] == killed:
            return


def _collect(stream: IO[bytes], head: bytearray, tail: bytearray) -> None:
    """Reads a stream to its end, and keeps its first and its last bytes."""
    with stream:
        while part := os.read(stream.fileno(), _KEPT_BYTES):
            (head if len(head) < _KEPT_BYTES else tail).extend(part)
            del tail[:-_KEPT_BYTES]


def _run(order: dict[str, Any], starting: threading.Lock) -> dict[str, Any]:
    head, tail = bytearray(), bytearray()
    try:
        with starting:
            started = time.perf_counter()
            process = subprocess.Popen(
                order["words"], cwd=order["folder"], env=os.environ | order["variables"],
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                start_new_session=True,
            )  # fmt: skip
    except (OSError, ValueError) as error:
        return {"status": None, "wall_s": 0, "output": getattr(error, "strerror", str(error))}
    reader = threading.Thread(target=_collect, args=[process.stdout, head, tail], daemon=True)
    timer = threading.Timer(order["limit_s"], _kill_group, [process.pid])
    reader.start()
    timer.start()
    status, wall_s = process.wait(), time.perf_counter() - started
    timer.cancel()
    _kill_group(process.pid)
    _end_descendants()
    reader.join(_READER_WAIT_S)
    return {"status": status, "wall_s": wall_s, "output": (head + tail).decode(errors="replace")}


def _serve(orders: queue.SimpleQueue[str], starting: threading.Lock) -> None:
    with suppress(BrokenPipeError):
        while True:
            print(json.dumps(_run(json.loads(orders.get()), starting)), flush=True)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    orders, starting = queue.SimpleQueue[str](), threading.Lock()
    threading.Thread(target=_serve, args=[orders, starting], daemon=True).start()
    with suppress(KeyboardInterrupt):
        for line in sys.stdin:
            orders.put(line)
    starting.acquire()  # so that nothing more starts
    _end_descendants()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
