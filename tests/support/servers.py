"""Starts real servers on loopback.

with serve("gunicorn-sync", "tests.middleware.servers.apps:wsgi", tmp_path) as server:
    assert server.get("/").status == 200
"""

import http.client
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import HOST, reserve_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
TIMEOUT = int(os.environ.get("TEST_TIMEOUT", 60))  # seconds; an emulated processor needs more

_GUNICORN = {
    "gunicorn-sync": [],
    "gunicorn-gthread": ["--threads", "8"],
    "gunicorn-gevent": ["--worker-class", "gevent"],
    "gunicorn-preload": ["--preload"],
    "gunicorn-asgi": ["--worker-class", "asgi"],
}
WSGI_SERVERS = ["gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent", "gunicorn-preload", "uwsgi"]
ASGI_SERVERS = ["uvicorn"]
SERVERS = WSGI_SERVERS + ASGI_SERVERS
# For tests of what differs from one server to the next. waitress has one process.
ALL_WSGI_SERVERS = [*WSGI_SERVERS, "granian-wsgi", "waitress"]
ALL_ASGI_SERVERS = [*ASGI_SERVERS, "granian-asgi", "gunicorn-asgi", "hypercorn"]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def read_answer(connection):
    """Read the answer to what was sent on a socket, and close it."""
    with connection, closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


class Server(NamedTuple):
    kind: str
    address: tuple[str, int] | str  # text for a Unix socket
    process: subprocess.Popen
    directory: Path

    @property
    def log(self):
        return (self.directory / "server.log").read_text(errors="replace")

    def connect(self):
        with ExitStack() as cleanup:
            family = socket.AF_UNIX if isinstance(self.address, str) else socket.AF_INET
            connection = cleanup.enter_context(socket.socket(family))
            connection.settimeout(TIMEOUT)
            connection.connect(self.address)
            cleanup.pop_all()
        return connection

    def send(self, path, headers=None, *, method="GET", body=b""):
        """Send a request on a new connection, and return that without waiting for the answer."""
        fields = {"Host": "localhost", "Connection": "close", **(headers or {})}
        if body and "Transfer-Encoding" not in fields:
            fields.setdefault("Content-Length", len(body))
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        connection = self.connect()
        connection.sendall("\r\n".join(lines).encode("latin-1") + body)
        return connection

    def get(self, path, headers=None):
        return read_answer(self.send(path, headers))


def _command(kind, app, address, workers, extra):
    unix = isinstance(address, str)
    where = address if unix else "{}:{}".format(*address)
    bind = ["--bind", f"unix:{where}" if unix else where]
    listen = ["--uds", address] if unix else ["--host", address[0], "--port", address[1]]
    program = [sys.executable, "-m", kind.partition("-")[0]]
    if kind == "waitress":
        return [*program, f"--unix-socket={where}" if unix else f"--listen={where}", *extra, app]
    if kind == "uwsgi":
        program = Path(sysconfig.get_path("scripts"), "uwsgi")
        options = ["--master", "--need-app", "--die-on-term", "--disable-logging"]
        options += ["--virtualenv", sys.prefix, "--processes", workers]
        return [program, "--module", app, "--http-socket", where, *options, *extra]
    if kind == "uvicorn":
        # Left on, uvicorn would itself take the client's address from X-Forwarded-For.
        options = [*listen, "--no-proxy-headers", "--no-access-log"]
        options += ["--timeout-worker-healthcheck", 60]
    elif kind == "hypercorn":
        options = bind
    elif kind.startswith("granian"):
        options = [*listen, "--interface", kind.removeprefix("granian-")]
    else:
        options = [*bind, "--no-control-socket", *_GUNICORN[kind]]
    return [*program, app, "--workers", workers, *options, *extra]


def _answers(server, path):
    assert server.process.poll() is None, f"{server.kind} has stopped"
    try:
        return server.get(path)
    except (ConnectionError, FileNotFoundError):
        return None


def _stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def serve(kind, app, directory, *, workers=4, unix=False, ready="/healthz", env=None, options=()):
    """Run ``app`` ("module:name") in ``directory``, which also gets the log and the state.

    The block begins once a worker has answered a request for ``ready``; with None, at once.
    """
    with ExitStack() as cleanup:
        address = str(directory / "socket") if unix else (HOST, reserve_port(cleanup))
        ours = {"PYTHONPATH": str(ROOT), "PYGUARD_STATE_DIR": str(directory / "state")}
        process = subprocess.Popen(
            [str(word) for word in _command(kind, app, address, workers, options)],
            cwd=directory,
            env=os.environ | ours | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=cleanup.enter_context((directory / "server.log").open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        cleanup.callback(_stop, process)
        server = Server(kind, address, process, directory)
        try:
            wait_until(lambda: ready is None or _answers(server, ready), TIMEOUT)
            yield server
        except Exception as error:
            error.add_note(f"The log of {kind} ends:\n{server.log[-4000:]}")
            raise
