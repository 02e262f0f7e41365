"""Works out where requests queue under this server, and how that queue can be seen."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from pyguard._native.http.request import Request
from pyguard._native.overload.queueing import descriptor_of
from pyguard._native.overload.server_queue import ServerQueue
from pyguard._native.overload.sockets import listening_sockets, local_address
from pyguard._overload.idle_gaps import IdleGaps
from pyguard._overload.listeners import Listeners, address_in
from pyguard._overload.tickers import current_loop, watch


class QueueFinder:
    """Called with a request each second. It returns the same queue while the server is the same."""

    def __init__(self) -> None:
        self._server: object = None
        self._listeners = Listeners()

    def __call__(self, request: Request, queue: ServerQueue | None) -> ServerQueue:
        raw, is_asgi = request.raw, request.scope is not None
        loop = current_loop(is_asgi=is_asgi)
        server = loop, "wsgi.input" in raw and _wsgi_server(raw)
        if queue is None or server != self._server:
            self._server, self._listeners = server, Listeners()
            queue = self._new_queue(raw, loop)
        self._listeners.add(address_in(raw) if is_asgi else _wsgi_address(raw))
        if loop is not None or (server[1] in ("uwsgi", "gunicorn") and not _server_pool()):
            queue.listener = self._listeners.inode
        if loop is not None and not queue.sees_all:
            queue.sees_all = bool(queue.listener) or _is_from_socket(raw)
        return queue

    def _new_queue(self, raw: Any, loop: object) -> ServerQueue:
        length, server = self._length, _wsgi_server(raw)
        if loop is not None:
            # granian, known by this key, hands requests to the loop from another thread.
            runs_in_order = "http.response.pathsend" not in (raw.get("extensions") or ())
            return ServerQueue(length(), loop=watch(loop, runs_in_order=runs_in_order), threads=1)
        if server == "waitress":
            pool = raw["waitress.client_disconnected"].__self__.server.task_dispatcher
            return ServerQueue(length(pool.queue.__len__), threads=len(pool.threads))
        if server == "gunicorn" and (pool := _server_pool()):
            return ServerQueue(length(pool._work_queue.qsize), threads=pool._max_workers)
        if server == "gunicorn" and not raw.get("wsgi.multithread"):
            return ServerQueue(length(), threads=1)
        if server == "uwsgi":
            return ServerQueue(length(), threads=getattr(sys.modules["uwsgi"], "cores", 1))
        ports = [str(local_address(fd)) for fd in listening_sockets()]
        if "SERVER_SOFTWARE" in raw or raw.get("SERVER_PORT") in ports:
            return ServerQueue(IdleGaps(), looks_always=True, is_trusted=server == "granian")
        return ServerQueue()  # a test client, or a serverless platform

    def _length(self, in_pool: Callable[[], int] = int) -> Callable[[bool], int]:
        listeners = self._listeners

        def length(_: bool) -> int:
            lengths = [in_pool(), *listeners.lengths()]
            return sum(each for each in lengths if each > 0) or min(lengths)

        return length


def _is_from_socket(raw: Any) -> bool:
    """Whether a request that names none of our sockets came through one, not from a test client."""
    host = (raw.get("server") or [""])[0]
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
