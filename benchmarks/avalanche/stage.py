"""Starts a contender under a real server on loopback, and stops it."""

import json
import os
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pyguard import Guard
from tests.support.certificates import self_signed

from .apps.common import DIALS, HANDLER
from .apps.records import Record, read_records
from .connection import Endpoint
from .load import offer
from .servers import PROCESSES, command
from .setups import Setup
from .traffic import DEADLINE, Arrival

ROOT = Path(__file__).parents[2]
BARE, PEER, PYGUARD = CONTENDERS = "bare", "Flask-Limiter", "pyguard"
START_TIMEOUT = 60


class Deployment(NamedTuple):
    setup: Setup
    contender: str = PYGUARD
    rules: str = "none"  # pyguard's, by their name in RULES
    limits: Mapping[str, int] = {}  # Flask-Limiter's: requests a second for each path
    behind_proxy: bool = False
    processes: int = 0  # if not the server's usual number
    is_cold: bool = False  # it has served nothing but health checks when the load begins
    threads: int = 2  # in each of gunicorn's threaded workers
    hosts: int = 1  # each has its own server and state; the kernel deals out the connections
    upstream: "Deployment | None" = None  # the next service of a chain
    deadline: float = DEADLINE  # how long a chain expects its clients to wait
    pace: str | None = None  # the ``rate`` of its guarded client


def _kill(server: subprocess.Popen[bytes]) -> None:
    # A graceful stop would first work through all that its clients have abandoned.
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


class Service:
    """A server that has been started, with those that it calls. ``cleanup`` stops them."""

    def __init__(self, deployment: Deployment, redis: str, cleanup: ExitStack) -> None:
        setup = deployment.setup
        self.deployment, self._cleanup = deployment, cleanup
        self.upstream = deployment.upstream and Service(deployment.upstream, "", cleanup)
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="avalanche-")))
        self._processes = deployment.processes or PROCESSES.get(setup.server, 1)
        pem, tls = "", None
        if setup.transport == "tls":
            pem = self_signed(self._folder, "localhost", "DNS:localhost")
            # Checking the certificate would only take CPU time from the server.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        self.endpoint = Endpoint(self._reserve_address(), tls)
        self._dials = cleanup.enter_context((self._folder / "dials").open("wb", buffering=0))
        self.dial()
        # A name of its own keeps it apart from the other services that use the same Redis.
        settings = {"name": self._folder.name, "dials": self._dials.name, "redis": redis}
        settings["records"] = str(self._folder / "records")
        if self.upstream:
            settings["upstream"] = "http://{}:{}".format(*self.upstream.endpoint.address)
        words = command(
            setup,
            self.endpoint.address,
            self._processes,
            pem,
            threads=deployment.threads,
            shares_port=deployment.hosts > 1,
        )
        everything = json.dumps(deployment._asdict() | setup._asdict() | settings)
        self._servers = [self._start(words, everything, host) for host in range(deployment.hosts)]

    def _state_dir(self, host: int) -> Path:
        return self._folder / f"host-{host}"

    def _start(self, words: list[str], settings: str, host: int) -> subprocess.Popen[bytes]:
        self._state_dir(host).mkdir(0o700)
        ours = {
            "AVALANCHE": settings,
            "PYGUARD_STATE_DIR": str(self._state_dir(host)),
            "PYTHONPATH": str(ROOT),
        }
        server = subprocess.Popen(
            words,
            cwd=self._folder,
            env=os.environ | ours,
            stdin=subprocess.DEVNULL,
            stdout=self._cleanup.enter_context((self._folder / "log").open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._cleanup.callback(_kill, server)
        return server

    def _reserve_address(self) -> tuple[str, int] | str:
        if self.deployment.setup.transport == "unix":
            return str(self._folder / "socket")
        # Bound but not listening: the server can take the port, and nobody else is given it.
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return "127.0.0.1", reservation.getsockname()[1]

    @property
    def chain(self) -> list["Service"]:
        """Itself, its upstream, and so on."""
        return [self, *self.upstream.chain] if self.upstream else [self]

    @property
    def records(self) -> list[Record]:
        return read_records(self._folder / "records")

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    @cached_property
    def guard(self) -> Guard:
        """One on the workers' shared memory."""
        return self._cleanup.enter_context(Guard(self._folder.name, state_dir=self._state_dir(0)))

    def dial(self, handler: float = HANDLER, engine: float = HANDLER) -> None:
        """Set the seconds that the handler and the engine take from now on."""
        os.pwrite(self._dials.fileno(), DIALS.pack(handler, engine), 0)

    def wait_until_ready(self) -> None:
        """Until each of its processes has answered, and those of its upstream."""
        if self.upstream:
            self.upstream.wait_until_ready()
        processes = self._processes * self.deployment.hosts
        checks = [Arrival(0.02, "/ready", timeout=START_TIMEOUT)] * processes
        seen: set[bytes] = set()
        deadline = time.monotonic() + START_TIMEOUT
        while len(seen) < processes:
            has_died = any(each.poll() is not None for each in self._servers)
            if has_died or time.monotonic() > deadline:
                raise RuntimeError(f"{self.deployment.setup} did not start:\n{self.log[-4000:]}")
            seen |= {each.body for each in offer(self.endpoint, checks) if each.is_good}

    def warm_up(self) -> None:
        """Frameworks do slow things on their first real request."""
        if not self.deployment.is_cold:
            clients = range(self.deployment.setup.at_once)
            offer(self.endpoint, [Arrival(0, client=each, timeout=5) for each in clients])


@contextmanager
def serve(deployment: Deployment, redis: str = "") -> Iterator[Service]:
    """Starts it without waiting, so that several can start at once. ``redis`` is a URL."""
    with ExitStack() as cleanup:
        yield Service(deployment, redis, cleanup)
