"""Starts daemon threads, and keeps them from crashing the process at exit.

Two kinds of thread would cause a segmentation fault:

- Once gevent has patched the standard library, a real thread waits in greenlets, under an event
  loop of its own, its hub. Python ends a daemon thread with ``pthread_exit``, which unwinds a stack
  that greenlets have overwritten. Such a thread is halted beforehand.
- OpenSSL frees its tables at exit, under a thread that is loading certificates without the GIL.
  Such a thread is waited for.
"""

import atexit
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from pyguard._runtime.libraries import imported

_TIMEOUT_SECONDS = 1
_LAST_GREENLET_SECONDS = 30
_SPARE_DESCRIPTORS = 8


class _UnsafeThread(NamedTuple):
    """An OS thread that is running a gevent hub, or is inside OpenSSL."""

    pid: int
    ident: int
    hub: Any  # None if it is inside OpenSSL
    running: threading.Lock  # held until it has halted, or is safe again


_unsafe_threads: set[_UnsafeThread] = set()
_exiting = False
_hooks_before_halt: list[Callable[[], object]] = []
_last_hooks: list[Callable[[], object]] = []


class Wakeup:
    """An event for one sleeper, which a signal handler's exception cannot leave locked.

    ``threading.Event`` takes its lock in Python code, so a ``KeyboardInterrupt`` or Celery's soft
    time limit inside ``set`` can make every later call hang. This is a held lock, to be released.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # it is set already
            self._lock.release()

    def clear(self) -> None:
        self._lock.acquire(False)

    def wait(self, seconds: float) -> bool:
        """Sleep until it is set, and clear it. False if the time ran out."""
        return self._lock.acquire(True, seconds)


def unpatched(module: str, name: str) -> Any:
    """Return an imported module's attribute as it was before gevent patched it."""
    original = imported("gevent.monkey", "get_original")
    return original(module, name) if original else getattr(sys.modules[module], name)


def start_os_thread(work: Callable[[], object]) -> None:
    """Start an OS thread, even under gevent: greenlets cannot starve it, nor a fork copy it.

    Under gevent it opens a hub, and libev aborts the process if no descriptor is free for that. So
    this raises ``OSError`` unless a few are, and lets no greenlet take them until the hub is open.
    """
    start = unpatched("_thread", "start_new_thread")
    if not _is_patched():
        start(work, ())
        return
    with ExitStack() as spare:
        for _ in range(_SPARE_DESCRIPTORS):
            spare.callback(unpatched("os", "close"), os.open(os.devnull, os.O_RDONLY))
    starting = _held_lock()

    def run() -> None:
        starting.release()
        work()

    start(_haltable(run), ())
    starting.acquire(True, _TIMEOUT_SECONDS)


def start_daemon(work: Callable[[], object], name: str) -> threading.Thread:
    """Start a daemon thread, which is a greenlet if gevent has patched threads."""
    thread = threading.Thread(target=_haltable(work), name=name, daemon=True)
    thread.start()
    return thread


def _is_patched() -> bool:
    is_patched = imported("gevent.monkey", "is_anything_patched")
    return bool(is_patched and is_patched())


def _haltable(work: Callable[[], object]) -> Callable[[], object]:
    """Under gevent, wrap ``work`` so that its thread can be halted at exit."""
    if not _is_patched():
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
    """Mark this thread as making a TLS connection. The exit waits up to a second for it."""
    return nullcontext() if _is_greenlet() else _watched(None)


def _is_greenlet() -> bool:
    """Whether the caller is a greenlet inside another thread, rather than an OS thread."""
    current = imported("greenlet", "getcurrent")
    return current is not None and current().parent is not None


@contextmanager
def _watched(hub: Any) -> Iterator[None]:
    thread = _UnsafeThread(os.getpid(), unpatched("_thread", "get_ident")(), hub, _held_lock())
    _unsafe_threads.add(thread)
    try:
        if _exiting:
            _halt(thread)
        yield
    finally:
        _unsafe_threads.discard(thread)
        thread.running.release()


def _held_lock() -> Any:
    lock = unpatched("_thread", "allocate_lock")()
    lock.acquire()
    return lock


def _halt(thread: _UnsafeThread) -> bool:
    """Block the calling thread for ever, so that none of its greenlets runs again."""
    thread.running.release()
    return bool(_held_lock().acquire())


def _interrupt(thread: _UnsafeThread) -> None:
    """Halt a thread that does not return to its hub, at its next Python instruction."""
    import ctypes  # some builds of Python lack it

    class Halt(BaseException):
        def __init__(self) -> None:  # it is made in the thread that raises it
            _halt(thread)

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Halt))


def _is_on_its_own_stack(thread: _UnsafeThread) -> bool:
    """Whether the thread is in its main greenlet, where it may block and never reach its hub."""
    return thread.hub is not None and thread.hub.parent.gr_frame is None


def _still_running(threads: list[_UnsafeThread]) -> list[_UnsafeThread]:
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
    threads = [each for each in _unsafe_threads.copy() if each.pid == os.getpid()]
    for thread in threads:
        if thread.hub is not None:
            with suppress(AttributeError, ValueError):  # it is ending, and its loop has gone
                thread.hub.loop.run_callback_threadsafe(_halt, thread)
    threads = [each for each in _still_running(threads) if each.hub is not None]
    for thread in threads:
        _interrupt(thread)
    _still_running(threads)


def before_threads_halt(hook: Callable[[], object]) -> None:
    """Register a hook to run after all ``atexit`` hooks, while our threads still work."""
    _hooks_before_halt.append(hook)


def at_last_exit(hook: Callable[[], object]) -> None:
    """Register a hook to run after all ``atexit`` hooks."""
    _last_hooks.append(hook)


class _LastExitHook:
    """Halts threads when ``atexit`` drops it: after all other hooks, which may need them."""

    is_due = False  # multiprocessing drops the hooks of a new child, without calling them

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            try:
                for hook in _hooks_before_halt:
                    hook()
            finally:  # even after a second Ctrl-C
                _halt_all()
            for hook in _last_hooks:
                hook()


atexit.register(_LastExitHook())
