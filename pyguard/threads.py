"""Our threads never hold up the process's exit, and must not spoil it either.

At exit, Python ends a daemon thread with ``pthread_exit``, which unwinds its stack. Once gevent has
patched the standard library, a real thread waits in greenlets, under an event loop of its own, its
hub. Unwinding a greenlet's stack is a segmentation fault, so such threads are halted beforehand.
"""

from __future__ import annotations

import _thread
import atexit
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from threading import Thread

_PATIENCE_SECONDS = 1


class _Looping(NamedTuple):
    """A real thread that has a hub."""

    pid: int
    ident: int
    hub: Any
    running: _thread.LockType  # held until it has halted or ended


_looping: set[_Looping] = set()
_exiting = False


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

    def run() -> object:
        if gevent.getcurrent().parent is not None:  # only a greenlet, in its starter's thread
            return work()
        thread = _Looping(
            os.getpid(), unpatched("_thread", "get_ident")(), gevent.get_hub(), _held_lock()
        )
        _looping.add(thread)
        try:
            return _halt(thread) if _exiting else work()
        finally:
            _looping.discard(thread)
            thread.running.release()

    return run


def _held_lock() -> Any:
    lock = unpatched("_thread", "allocate_lock")()
    lock.acquire()
    return lock


def _halt(thread: _Looping) -> bool:
    """In that thread. It never returns, so none of the thread's greenlets runs again."""
    thread.running.release()
    return bool(_held_lock().acquire())


def _interrupt(thread: _Looping) -> None:
    """Halt it at its next instruction of Python: a user's callable keeps it from its hub."""
    import ctypes

    class Halt(BaseException):
        def __init__(self) -> None:  # it is made in the thread that raises it
            _halt(thread)

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Halt))


def _still_running(threads: list[_Looping]) -> list[_Looping]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    return [
        each
        for each in threads
        if not each.running.acquire(True, max(deadline - time.monotonic(), 0))
    ]


def _halt_all() -> None:
    global _exiting
    _exiting = True
    threads = [each for each in _looping.copy() if each.pid == os.getpid()]
    for thread in threads:
        thread.hub.loop.run_callback_threadsafe(_halt, thread)
    threads = _still_running(threads)
    for thread in threads:
        _interrupt(thread)
    _still_running(threads)


class _LastExitHook:
    """It acts when it is dropped, which is after all exit hooks: those may need our threads."""

    is_due = False  # multiprocessing drops the hooks of a new child, without calling them

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            _halt_all()


atexit.register(_LastExitHook())
