"""Wrappers of a streaming response's content, which finish the permit when it ends.

Django sends a response's headers before it asks for any content, and then a refusal can only cut
the connection. So ``begin`` reads the first chunk while the response can still be replaced, and
returns the error that came in its place, if one did.
"""

import asyncio
import contextvars
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Self

from pyguard._native.gate.permit import Permit
from pyguard.middleware._core.adapter import Adapter

_END = object()
_UNREAD = object()
_HOLD_SECONDS = 1.0  # the headers of an async stream wait this long for its first chunk


class _Content:
    """The base of the wrappers. Django calls ``close`` when the response is closed."""

    def __init__(self, adapter: Adapter, permit: Permit, status: int) -> None:
        self._adapter = adapter
        self._permit = permit
        self._status = status
        self._first: object = _UNREAD

    def close(self) -> None:
        self._permit.finish(self._status, None, False)

    def _keep(self, first: object) -> Exception | None:
        self._first = first
        return first if isinstance(first, Exception) else None

    def _pass_on(self, item: Any, stop: type[Exception]) -> Any:
        """Return a chunk, or finish the permit and raise if ``item`` is an error or the end."""
        if item is _END:
            self._permit.finish(self._status, None, True)
            raise stop
        if isinstance(item, BaseException):
            self._permit.finish(self._status, item, False)
            self._adapter.note_cut_short(self._permit, item, self._status)
            raise item
        self._permit.answered(self._status)
        return item


class Chunks(_Content):
    def __init__(
        self, adapter: Adapter, permit: Permit, status: int, chunks: Iterator[bytes]
    ) -> None:
        super().__init__(adapter, permit, status)
        self._read = partial(next, chunks, _END)

    def begin(self) -> Exception | None:
        try:
            return self._keep(self._read())
        except Exception as error:
            return self._keep(error)

    def begin_in_own_context(self) -> Exception | None:
        """``begin``, with one context for all reads: a variable must be reset where it was set."""
        self._read = partial(contextvars.copy_context().run, self._read)
        return self.begin()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item, self._first = self._first, _UNREAD
        if item is _UNREAD:
            try:
                item = self._read()
            except BaseException as error:
                item = error
        return self._pass_on(item, StopIteration)


class FileChunks(Chunks):
    """A file's content. The server may use sendfile, so a close counts as completion."""

    def close(self) -> None:
        self._permit.finish(self._status, None, True)


class AsyncChunks(_Content):
    def __init__(
        self, adapter: Adapter, permit: Permit, status: int, chunks: AsyncIterator[Any]
    ) -> None:
        super().__init__(adapter, permit, status)
        self._chunks = chunks

    async def begin(self) -> Exception | None:
        """Read the first chunk, but for 1 s at most: the client is waiting for the headers."""
        self._chunks = chunks = _InOwnTask(self._chunks)
        return self._keep(await chunks.read(_HOLD_SECONDS))

    async def read_all(self) -> Exception | None:
        """Read all chunks. This replaces ``begin`` under WSGI, where Django buffers them too."""
        try:
            self._chunks = _replay([chunk async for chunk in self._chunks])
        except Exception as error:
            return self._keep(error)
        return None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item, self._first = self._first, _UNREAD
        if item is _UNREAD:
            try:
                item = await anext(self._chunks, _END)
            except BaseException as error:
                item = error
        return self._pass_on(item, StopAsyncIteration)

    def close(self) -> None:
        if isinstance(self._chunks, _InOwnTask):
            self._chunks.stop()
        super().close()


async def _replay(chunks: list[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


class _InOwnTask:
    """An iterator that a reader can stop waiting for, and come back to.

    One task takes all of its steps, as context variables and cancel scopes require, and each only
    when the reader asks for it.
    """

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._items: asyncio.Queue[object] = asyncio.Queue()
        self._has_taken = self._has_ended = False
        self._task = asyncio.create_task(_pump(chunks, self._items))
        self._task.add_done_callback(partial(_put_end, self._items))
        self.stop = weakref.finalize(self, _cancel, self._task)  # also if the response is dropped

    async def read(self, seconds: float | None = None) -> object:
        """The next chunk, error or end; ``_UNREAD`` if it has not come in time."""
        if self._has_taken:
            self._has_taken = False
            self._items.task_done()
        item = _UNREAD
        while item is _UNREAD:
            try:
                async with nullcontext() if seconds is None else asyncio.timeout(seconds):
                    item = await self._items.get()
            except TimeoutError:
                return _UNREAD
            except asyncio.CancelledError:
                # The iterator decides what follows, as it would in this task: it may yield again.
                if not self._task.cancel():
                    raise
                seconds = None
        self._has_ended = item is _END or isinstance(item, BaseException)
        if isinstance(item, asyncio.CancelledError):
            raise item
        self._has_taken = True
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> object:
        return _END if self._has_ended else await self.read()


async def _pump(chunks: AsyncIterator[bytes], items: asyncio.Queue[object]) -> None:
    async for chunk in chunks:
        items.put_nowait(chunk)
        await items.join()


def _put_end(items: asyncio.Queue[object], task: asyncio.Task[None]) -> None:
    items.put_nowait(asyncio.CancelledError() if task.cancelled() else task.exception() or _END)


def _cancel(task: asyncio.Task[None]) -> None:
    if not task.done():
        with suppress(RuntimeError):  # the loop has closed
            task.get_loop().call_soon_threadsafe(task.cancel)
