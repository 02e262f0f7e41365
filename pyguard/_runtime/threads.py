"""Our threads never keep a process alive, and must not spoil its exit either.

Two kinds would end it with a segmentation fault:

- Once gevent has patched the standard library, a real thread waits in greenlets, under an event
  loop of its own, its hub. Python ends a daemon thread with ``pthread_exit``, which unwinds a stack
  that greenlets have overwritten. Such a thread is halted beforehand.
- OpenSSL frees its tables at exit, under a thread that is loading certificates without the GIL.
  Such a thread is waited for.
"""

from __future__ import annotations

import _thread
import atexit
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from threading import Thread

_TIMEOUT_SECONDS = 1
_LAST_GREENLET_SECONDS = 30


class _Fragile(NamedTuple):
    """A real thread, while it is of one of those kinds."""

    pid: int
    ident: int
    hub: Any  # None for the second kind
    running: _thread.LockType  # held until it has halted, or is no longer fragile


_fragile: set[_Fragile] = set()
_exiting = False
_last_hooks: list[Callable[[], object]] = []


def unpatched(module: str, name: str) -> Any:
    """As it was before gevent. The module is one that has been imported."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(sys.modules[module], name)


def start_real(work: Callable[[], object]) -> None:
    """A real thread even under gevent: busy greenlets cannot starve it, and no fork copies it."""
    unpatched("_thread", "start_new_thread")(_haltable(work), ())


def start_daemon(work: Callable[[], object], name: str) -> Thread:
    """It is a greenlet if gevent has patched threads."""
    from threading import Thread

    thread = Thread(target=_haltable(work), name=name, daemon=True)
    thread.start()
    return thread


def _haltable(work: Callable[[], object]) -> Callable[[], object]:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_anything_patched():
        return work
    gevent = importlib.import_module("gevent")
    # Under gevent, two real threads that import one module deadlock. A hub imports these.
    for setting in ("loop", "format_context", "resolver", "threadpool"):
        getattr(gevent.config, setting)
    once = [work]  # a destroyed hub keeps the frame of `run`, which must not keep the work

    def run() -> object:
        if _is_greenlet():
            return once.pop()()
        with _watched(hub := gevent.get_hub()):
            try:
                return once.pop()()
            finally:  # the greenlets that it started may still be closing their connections
                hub.join(_LAST_GREENLET_SECONDS)
                hub.destroy(destroy_loop=True)  # or its descriptors would stay

    return run


def using_openssl() -> AbstractContextManager[None]:
    """For making a TLS connection in one of our threads. The exit waits a little for it."""
    return nullcontext() if _is_greenlet() else _watched(None)


def _is_greenlet() -> bool:
    """Whether it only has turns in the thread of its starter."""
    greenlet = sys.modules.get("greenlet")
    return greenlet is not None and greenlet.getcurrent().parent is not None


@contextmanager
def _watched(hub: Any) -> Iterator[None]:
    thread = _Fragile(os.getpid(), unpatched("_thread", "get_ident")(), hub, _held_lock())
    _fragile.add(thread)
    try:
        if _exiting:
            _halt(thread)
        yield
    finally:
        _fragile.discard(thread)
        thread.running.release()


def _held_lock() -> Any:
    lock = unpatched("_thread", "allocate_lock")()
    lock.acquire()
    return lock


def _halt(thread: _Fragile) -> bool:
    """In that thread. It never returns, so none of the thread's greenlets runs again."""
    thread.running.release()
    return bool(_held_lock().acquire())


def _interrupt(thread: _Fragile) -> None:
    """Halt it at its next instruction of Python: something keeps it from its hub."""
    import ctypes

    class Halt(BaseException):
        def __init__(self) -> None:  # it is made in the thread that raises it
            _halt(thread)

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Halt))


def _is_on_its_own_stack(thread: _Fragile) -> bool:
    """Then it may be waiting for a real lock, and never come to its hub."""
    return thread.hub is not None and thread.hub.parent.gr_frame is None


def _still_running(threads: list[_Fragile]) -> list[_Fragile]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    return [
        each
        for each in threads
        if _is_on_its_own_stack(each)  # Python can end it safely, once it is kept from its hub
        or not each.running.acquire(True, max(deadline - time.monotonic(), 0))
    ]


def _halt_all() -> None:
    global _exiting
    _exiting = True
    threads = [each for each in _fragile.copy() if each.pid == os.getpid()]
    for thread in threads:
        if thread.hub is not None:
            with suppress(AttributeError, ValueError):  # it is ending, and its loop has gone
                thread.hub.loop.run_callback_threadsafe(_halt, thread)
    threads = [each for each in _still_running(threads) if each.hub is not None]
    for thread in threads:
        _interrupt(thread)
    _still_running(threads)


def at_last_exit(hook: Callable[[], object]) -> None:
    """Call it after all ``atexit`` hooks."""
    _last_hooks.append(hook)


class _LastExitHook:
    """It acts when it is dropped, which is after all exit hooks: those may need our threads."""

    is_due = False  # multiprocessing drops the hooks of a new child, without calling them

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            _halt_all()
            for hook in _last_hooks:
                hook()


atexit.register(_LastExitHook())
