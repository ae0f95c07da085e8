"""The part of CuPy that Tilewright uses, on the host: arrays are NumPy's, and kernels are emulated.

It lets the worker and `Kernel` run with no GPU. Its clock is the host's, so its times mean nothing.
Work is done as it is queued, unless its stream is being captured. It refuses what CUDA refuses during
a capture, and a launch from a thread that has no context. `test_stand_in.py` holds its names to those of the
real CuPy.
"""

import ctypes
import os
import re
import threading
import time
import weakref
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from measure.gpu import inspection
from tests.gpu.libraries import shared_library

launches = []  # (kernel, stream) of each
graph_launches = []  # the stream of each
_captures = {}  # by a stream's handle: the graph it records, and the nodes that its next follows
_by_handle = weakref.WeakValueDictionary()  # functions, graphs and events


class _Thread(threading.local):
    has_context, streams = False, ()


_thread = _Thread()


def _handle(thing):
    _by_handle[id(thing)] = thing
    return id(thing)


def _queue(stream, work):
    if stream not in _captures:
        work()
        return
    graph, earlier = _captures[stream]
    _captures[stream] = graph, earlier | {len(graph._calls)}
    graph._calls.append((len(earlier), -len(graph._calls), work))


def _refuse_capture(stream):
    if stream in _captures:
        raise RuntimeError("cudaErrorStreamCaptureUnsupported: not permitted when capturing")


class Memory:
    def __init__(self, size):
        self._host = np.full(size + 256, 0xFF, np.uint8)
        self.ptr = self._host.ctypes.data + -self._host.ctypes.data % 256


class MemoryPointer:
    def __init__(self, ptr):
        self.ptr, self.device_id = ptr, 0

    def memset(self, value, size):
        ctypes.memset(self.ptr, value, size)


class ndarray:
    def __init__(self, host):
        self._host, self.data, self.device = host, MemoryPointer(host.ctypes.data), Device()
        self.shape, self.dtype, self.size, self.flags = (
            host.shape,
            host.dtype,
            host.size,
            host.flags,
        )

    def __dlpack_device__(self):
        return 2, 0

    def __getitem__(self, key):
        return ndarray(self._host[key])

    def __setitem__(self, key, value):
        self._host[key] = value._host

    def get(self, out=None):
        out = np.empty_like(self._host) if out is None else out
        out[...] = self._host
        return out

    def set(self, arr):
        self._host[...] = arr

    def copy(self, order):
        return ndarray(self._host.copy(order))


def asarray(a):
    return ndarray(np.array(a))


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def empty(shape, dtype):
    return ndarray(np.empty(shape, dtype))


class Device:
    def __init__(self, device=None):
        self.id = device or 0

    def synchronize(self):
        pass


class Graph:
    def __init__(self):
        self._calls, self.graphExec = [], _handle(self)

    def launch(self, stream):
        _launch_graph(self.graphExec, stream.ptr)


def _launch_graph(graph, stream):
    _refuse_capture(stream)
    graph_launches.append(stream)
    # Parallel branches take turns, the latest first, so that a missing edge gives a wrong answer.
    for *_, call in sorted(_by_handle[graph]._calls):
        call()


class Stream(AbstractContextManager):
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        _thread.streams += (self,)
        return self

    def __exit__(self, *_):
        _thread.streams = _thread.streams[:-1]

    def begin_capture(self):
        _captures[self.ptr] = Graph(), frozenset()

    def end_capture(self):
        graph, joined = _captures[self.ptr]
        for stream in [stream for stream, (own, _) in _captures.items() if own is graph]:
            del _captures[stream]
        if len(joined) < len(graph._calls):
            raise RuntimeError("cudaErrorStreamCaptureUnjoined: capturing stream has unjoined work")
        return graph

    def synchronize(self):
        _refuse_capture(self.ptr)


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self._capture = _handle(self), None

    def record(self, stream):
        _record_event(self.ptr, stream.ptr)

    def synchronize(self):
        pass


def _record_event(event, stream):
    """In a capture, an event has no time, and stands for the nodes before it."""
    recorded = _by_handle[event]
    recorded._capture = _captures.get(stream)
    recorded._at = None if recorded._capture else time.perf_counter()


def _wait_for_event(stream, event):
    if not (capture := _by_handle[event]._capture):
        _refuse_capture(stream)
        return
    graph, earlier = _captures.get(stream, capture)
    _captures[stream] = graph, earlier | capture[1]


class Function:
    def __init__(self, module, funcname):
        self._name, self._start = funcname, getattr(module._library, f"start_{funcname}")
        self._parameters = module._parameters[funcname]
        self.ptr, self._shared_limit = _handle(self), 48 * 1024


def _launch_kernel(f, blocks, _y, _z, threads, _ty, _tz, shared_bytes, stream, parameters, _extra):
    if not _thread.has_context:
        raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT: invalid device context")
    function = _by_handle[f]
    if shared_bytes > function._shared_limit:
        raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
    places = (ctypes.c_void_p * len(function._parameters)).from_address(parameters)
    values = [ctypes.c_uint64.from_address(place).value for place in places]

    def call():
        if function._name not in inspection.SOURCE:  # only a candidate goes wrong
            _maybe_fault()
        launches.append((function._name, stream))
        function._start((ctypes.c_void_p * len(values))(*values), blocks, threads, shared_bytes)

    _queue(stream, call)


def _copy(destination, source, size, kind, stream):
    _queue(stream, lambda: ctypes.memmove(destination, source, size))


def _set_device(device):
    _thread.has_context = True


class Module:
    def load(self, cubin):
        """Takes CUDA text in the place of a cubin. It knows the worker's own kernels by a name."""
        if b"tw_judge_output" in cubin:
            cubin = inspection.SOURCE.encode()
        text, _thread.has_context = cubin.decode(), True
        signatures = re.findall(r"^(tw_\w+)\((.*)\) \{$", text, re.MULTILINE)
        self._parameters = {name: listed.split(",") for name, listed in signatures}
        for name in self._parameters:
            text += (
                f'extern "C" void start_{name}(void** given, int blocks, int threads, int bytes) {{'
                f"emulator::launch([](void** p) {{ call_kernel({name}, p); }},"
                "given, blocks, threads, bytes); }\n"
            )
        self._library = shared_library(text)

    def get_function(self, name):
        return Function(self, name)


_is_spoiled = False


def _maybe_fault():
    """If the file that GPU_FAULT names exists, it goes, and this process has a sticky error.

    With GPU_HANG set, no kernel ever ends.
    """
    global _is_spoiled
    if os.environ.get("GPU_HANG"):
        threading.Event().wait()
    marker = Path(os.environ.get("GPU_FAULT", ""))
    if marker.is_file():
        marker.unlink()
        _is_spoiled = True
    if _is_spoiled:
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def _set_attribute(f, attribute, value):
    _by_handle[f]._shared_limit = value


_NULL = Stream()
_PROPERTIES = {
    "name": b"Emulated GPU", "major": 8, "minor": 0, "multiProcessorCount": 2, "l2CacheSize": 2**20,
    "maxThreadsPerMultiProcessor": 2048, "sharedMemPerBlockOptin": 163 * 1024,
}  # fmt: skip
cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Graph=Graph,
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    alloc_pinned_memory=Memory,
    get_current_stream=lambda device_id=-1: (_NULL, *_thread.streams)[-1],
    get_elapsed_time=lambda start, stop: 1e3 * (stop._at - start._at),
    set_allocator=lambda allocator: None,
    function=SimpleNamespace(Module=Module, Function=Function),
    driver=SimpleNamespace(
        funcSetAttribute=_set_attribute,
        launchKernel=_launch_kernel,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
    ),
    runtime=SimpleNamespace(
        getDeviceProperties=lambda device: _PROPERTIES,
        deviceGetAttribute=lambda attribute, device: 4096 if attribute == 37 else 10**6,
        deviceGetPCIBusId=lambda device: f"emulated:{os.getpid()}",
        memGetInfo=lambda: (2**28, 2**28),
        getDevice=lambda: 0,
        setDevice=_set_device,
        memcpyAsync=_copy,
        memcpyDefault=4,
        graphLaunch=_launch_graph,
        eventRecord=_record_event,
        streamIsCapturing=lambda stream: stream in _captures,
        streamSynchronize=_refuse_capture,
        streamWaitEvent=_wait_for_event,
    ),
)
