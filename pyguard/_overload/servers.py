"""Works out where requests queue under this server, and how that queue can be seen."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from pyguard._native.http.request import Request
from pyguard._native.overload.queueing import descriptor_of
from pyguard._native.overload.server_queue import ServerQueue
from pyguard._native.overload.sockets import listening_sockets, local_address
from pyguard._overload.connections import Connections
from pyguard._overload.idle_gaps import IdleGaps
from pyguard._overload.listeners import Listeners, address_in
from pyguard._overload.tickers import current_loop, watch

_MULTIPLEXED = ("2", "3", "HTTP/2", "HTTP/2.0", "HTTP/3")  # many requests wait on one connection


class QueueFinder:
    """Called with a request each second. It returns the same queue while the server is the same."""

    def __init__(self) -> None:
        # One tuple, since threads may search at once.
        self._found: tuple[object, Listeners, ServerQueue | None] = None, Listeners(), None

    def __call__(self, request: Request, queue: ServerQueue | None) -> ServerQueue:
        raw, is_asgi = request.raw, request.scope is not None
        loop = current_loop(is_asgi=is_asgi)
        if loop is None and queue and queue.loop and queue.loop.run:
            return queue  # a WSGI app that is mounted in an ASGI one
        server = loop, "wsgi.input" in raw and _wsgi_server(raw)
        last_server, listeners, last_queue = self._found
        if queue is None or queue is not last_queue or server != last_server:
            listeners = Listeners()
            queue = _new_queue(raw, loop, listeners)
            queue.connections = Connections()
            self._found = server, listeners, queue
        listeners.add(address_in(raw) if is_asgi else _wsgi_address(raw))
        if loop is not None or (server[1] in ("uwsgi", "gunicorn") and not _server_pool()):
            queue.listener = listeners.inode
        if loop is not None and not queue.sees_all:
            queue.sees_all = bool(queue.listener) or _is_from_socket(raw)
        if (raw.get("http_version") or raw.get("SERVER_PROTOCOL")) in _MULTIPLEXED:
            queue.connections = None
        return queue


def _new_queue(raw: Any, loop: object, listeners: Listeners) -> ServerQueue:
    length, server = partial(_length, listeners, int), _wsgi_server(raw)
    if loop is not None:
        # granian, known by this key, hands requests to the loop from another thread.
        runs_in_order = "http.response.pathsend" not in (raw.get("extensions") or ())
        return ServerQueue(length, loop=watch(loop, runs_in_order=runs_in_order), threads=1)
    if server == "waitress":
        pool = raw["waitress.client_disconnected"].__self__.server.task_dispatcher
        length = partial(_length, listeners, pool.queue.__len__)
        return ServerQueue(length, threads=len(pool.threads))
    if server == "gunicorn" and (pool := _server_pool()):
        length = partial(_length, listeners, pool._work_queue.qsize)
        return ServerQueue(length, threads=pool._max_workers)
    if server == "gunicorn" and not raw.get("wsgi.multithread"):
        return ServerQueue(length, threads=1)
    if server == "uwsgi":
        return ServerQueue(length, threads=getattr(sys.modules["uwsgi"], "cores", 1))
    ports = [str(local_address(fd)) for fd in listening_sockets()]
    if "SERVER_SOFTWARE" in raw or raw.get("SERVER_PORT") in ports:
        return ServerQueue(IdleGaps(), looks_always=True, is_trusted=server == "granian")
    return ServerQueue()  # a test client, or a serverless platform


def _length(listeners: Listeners, in_pool: Callable[[], int], _is_start: bool) -> int:
    lengths = [in_pool(), *listeners.lengths()]
    return sum(each for each in lengths if each > 0) or min(lengths)


def _is_from_socket(raw: Any) -> bool:
    """Whether a request that names none of our sockets came through one, not from a test client."""
    host = (raw.get("server") or [""])[0] or ""
    return "SERVER_SOFTWARE" in raw or (not host[:1].isalpha() and bool(listening_sockets()))


def _wsgi_server(environ: Any) -> str:
    if "gunicorn.socket" in environ:
        return "gunicorn"
    if "uwsgi.version" in environ and "uwsgi" in sys.modules:
        return "uwsgi"
    if "waitress.client_disconnected" in environ:
        return "waitress"
    return "granian" if environ.get("SERVER_SOFTWARE") == "Granian" else ""


def _wsgi_address(environ: Any) -> int | bytes | None:
    if _wsgi_server(environ) == "waitress":
        return local_address(
            environ["waitress.client_disconnected"].__self__.server.socket.fileno()
        )
    return local_address(descriptor_of(environ))


def _server_pool() -> Any:
    """The ``ThreadPoolExecutor`` that runs this thread, as under gunicorn's gthread, or None."""
    thread: Any = threading.current_thread()
    if getattr(getattr(thread, "_target", None), "__module__", "") == "concurrent.futures.thread":
        return thread._args[0]()
    return None
