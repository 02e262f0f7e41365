"""Connects a worker to Redis before its first request, which would otherwise wait for that.

Only a process that is about to serve connects, and only its server knows which that is. So this
joins the server's own hook: gunicorn's ``post_worker_init``, which comes after gevent's patching
and the change of user, or uWSGI's ``post_fork_hook``. ASGI's lifespan calls ``connect`` itself.
"""

import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from pyguard._runtime.background import is_uwsgi_without_threads
from pyguard._runtime.logs import catch_errors
from pyguard.guard import Guard, parts_of

_GUNICORN = "gunicorn.app.base"

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()  # those with Redis that are in a middleware


def _never_raising(function: Callable[..., None]) -> Callable[..., None]:
    return catch_errors(function, "connecting to Redis at start-up", None, "a request connects")


@_never_raising
def connect(guard: Guard) -> None:
    """Start to connect, without waiting."""
    parts_of(guard).store.connect()
    parts_of(guard).attachment.refresh()  # which starts the first sync


def connect_when_serving(guard: Guard) -> None:
    """Have each worker that will serve with this guard connect as it starts."""
    if parts_of(guard).settings.redis is not None and guard.enabled:
        _guards.add(guard)
        _join_gunicorn()
        _join_uwsgi()


def _connect_all() -> None:
    for guard in list(_guards):
        connect(guard)


class _PostWorkerInit:
    def __init__(self, earlier: Callable[[Any], object]) -> None:
        self._earlier = earlier

    def __call__(self, worker: object) -> None:
        self._earlier(worker)
        _connect_all()


def _gunicorn_config() -> Any:
    """The settings of the gunicorn application that has called us. No global holds it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != _GUNICORN:
        frame = frame.f_back
    return frame and getattr(frame.f_locals.get("self"), "cfg", None)


@_never_raising
def _join_gunicorn() -> None:
    config = _gunicorn_config() if _guards and _GUNICORN in sys.modules else None
    if config and not isinstance(config.post_worker_init, _PostWorkerInit):
        config.set("post_worker_init", _PostWorkerInit(config.post_worker_init))


class _PostFork:
    def __init__(self, earlier: Callable[[], object] | None) -> None:
        self._earlier = earlier

    def __call__(self) -> None:
        if self._earlier is not None:
            self._earlier()
        _connect_uwsgi_worker()


def _connect_uwsgi_worker() -> None:
    """Connect, unless this is uWSGI's parent, a mule, a spooler or a worker's own child."""
    uwsgi = sys.modules["uwsgi"]
    if uwsgi.worker_id() and uwsgi.masterpid() in (0, os.getppid()):
        _connect_all()


@_never_raising
def _join_uwsgi() -> None:
    uwsgi: Any = sys.modules.get("uwsgi")
    # A thread would not run until a request came, or would start before gevent's patching.
    if (
        not hasattr(uwsgi, "opt")
        or is_uwsgi_without_threads()
        or "gevent-monkey-patch" in uwsgi.opt
    ):
        return
    if not isinstance(hook := getattr(uwsgi, "post_fork_hook", None), _PostFork):
        uwsgi.post_fork_hook = _PostFork(hook)
    _connect_uwsgi_worker()  # under lazy-apps, the hook has run before the app is loaded


# An app may be made before gunicorn starts, and SIGHUP gives gunicorn new settings.
os.register_at_fork(before=_join_gunicorn)
