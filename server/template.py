"""The template process: it loads the service once, and forks a child for each order it gets."""

import functools
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress

from cost_model.prior import shipped_prior
from cost_model.xgboost_import import claim_process
from db.connection import Database
from measure.child import exit_with_parent
from server.answering import Answering
from server.service import Service
from server.wire import packed, read_head
from tensor_ir.errors import DatabaseError

_ORDER_BYTES = 2  # whether the child needs the cost model, and its niceness


def serve() -> None:
    """Runs until the server closes its end. It starts no thread, so forking it is safe."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or a terminal may suspend us for logging
    claim_process()
    with suppress(EOFError), socket.socket(fileno=int(sys.argv[2])) as orders:
        location, name, settings = read_head(sys.stdin.buffer)
        answering = None
        while True:
            order, descriptors, *_ = socket.recv_fds(orders, _ORDER_BYTES, 1)
            if not descriptors:
                return
            with socket.socket(fileno=descriptors[0]) as channel, suppress(ConnectionError):
                try:
                    if answering is None:
                        database = Database(location, name=name)
                        database.disconnect()  # a connection must never cross a fork
                        answering = Answering(Service(database, settings))
                except DatabaseError as error:
                    channel.sendall(packed(error))
                    continue
                needs_model, niceness = order
                if needs_model:
                    _load_model()
                _fork(answering, orders, channel, niceness)


@functools.cache
def _load_model() -> None:
    """Loads the cost model. That takes seconds, so it is done once, when a child first needs it."""
    for layer in shipped_prior("cpu").layers:
        layer.booster  # noqa: B018 (it loads on first use)
    importlib.import_module("sklearn.neighbors")


def _fork(
    answering: Answering, orders: socket.socket, channel: socket.socket, niceness: int
) -> None:
    """Forks a child that answers on `channel`. Only the template returns from this."""
    gc.freeze()  # or a child's collections would walk, and so copy, all that was imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # ended children need no waiting for
    if os.fork():
        return
    try:
        os.nice(niceness)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        orders.close()
        exit_with_parent()
        with suppress(EOFError, ConnectionError):
            answering.serve(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
