"""Makes SIGTERM and SIGHUP end tuning as Ctrl-C does, so that the best so far is stored first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_ECHO_S = 2.0  # `timeout` and a closing terminal each send their signal twice in a row


@contextmanager
def signals_as_interrupts() -> Iterator[list[int]]:
    """Raises KeyboardInterrupt for a signal that would end the process, and lists those that came.

    A signal that the program handles or ignores, as under `nohup`, is left alone. So are all signals
    when this is not the main thread.
    """
    received: list[int] = []
    first_at = 0.0

    def interrupt(number: int, _: object) -> None:
        nonlocal first_at
        if not received:
            first_at = time.monotonic()
        elif time.monotonic() < first_at + _ECHO_S:
            return
        received.append(number)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, interrupt)
        yield received
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def ending_in_order() -> Iterator[None]:
    """Lets the block wind up after SIGTERM or SIGHUP, and then has that signal end the process."""
    received: list[int] = []
    try:
        with signals_as_interrupts() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
