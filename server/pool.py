"""The children that do slow work, and the queue in front of them. Each starts when it is first needed."""

import asyncio
from typing import Any

from fastapi import HTTPException
from starlette.concurrency import run_in_threadpool

from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from search_space import errors

_MOST_WAITING, _TIMEOUT_S = 200, 120.0
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Pool:
    def __init__(self, location: str, size: int) -> None:
        self._location, self._waiting = location, 0
        self._children = [Child("server.slow_work:SlowWork", _ONE_THREAD) for _ in range(size)]
        self._idle: asyncio.LifoQueue[Child] = asyncio.LifoQueue()
        for child in self._children:
            self._idle.put_nowait(child)

    def close(self) -> None:
        for child in self._children:
            child.stop()

    async def call(self, method: str, *arguments: object) -> Any:
        if self._waiting >= _MOST_WAITING:
            detail = f"{_MOST_WAITING} requests are waiting for the model; try again shortly"
            raise HTTPException(429, detail, {"Retry-After": "5"})
        self._waiting += 1
        try:
            child = await self._idle.get()
        finally:
            self._waiting -= 1
        try:
            return await run_in_threadpool(self._request, child, method, arguments)
        finally:
            self._idle.put_nowait(child)

    def _request(
        self, child: Child, method: str, arguments: tuple[object, ...], retries: int = 1
    ) -> Any:
        is_open = child.is_running
        try:
            if not is_open:
                child.request("open", self._location, timeout_s=_TIMEOUT_S)
                is_open = True
            return child.request(method, *arguments, timeout_s=_TIMEOUT_S)
        except RequestFailedError as error:
            if not is_open:
                child.stop()
            if isinstance(kind := getattr(errors, error.kind, None), type):
                raise kind(error.message) from None
            raise
        except RecursionError:
            raise errors.InputError("the request nests too deeply") from None
        except ChildTimeoutError:
            raise errors.InputError(f"this takes over {_TIMEOUT_S:g} s; ask for less") from None
        except ChildDiedError as error:
            if retries:  # it may have been killed while it was idle
                return self._request(child, method, arguments, retries - 1)
            raise HTTPException(503, f"the process that works on this ended: {error}") from None
