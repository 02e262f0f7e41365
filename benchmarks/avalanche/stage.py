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
from .connection import Endpoint
from .load import offer
from .servers import PROCESSES, command
from .setups import Setup
from .traffic import Arrival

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


class Service:
    """A server that has been started. ``cleanup`` stops it."""

    def __init__(self, deployment: Deployment, redis: str, cleanup: ExitStack) -> None:
        setup = deployment.setup
        self.deployment, self._cleanup = deployment, cleanup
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
        ours = {
            "AVALANCHE": json.dumps(deployment._asdict() | setup._asdict() | settings),
            "PYGUARD_STATE_DIR": str(self._folder),
            "PYTHONPATH": str(ROOT),
        }
        self._process = subprocess.Popen(
            command(setup, self.endpoint.address, self._processes, pem),
            cwd=self._folder,
            env=os.environ | ours,
            stdin=subprocess.DEVNULL,
            stdout=cleanup.enter_context((self._folder / "log").open("ab")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        cleanup.callback(self._kill)

    def _reserve_address(self) -> tuple[str, int] | str:
        if self.deployment.setup.transport == "unix":
            return str(self._folder / "socket")
        # Bound but not listening: the server can take the port, and nobody else is given it.
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return "127.0.0.1", reservation.getsockname()[1]

    def _kill(self) -> None:
        # A graceful stop would first work through all that its clients have abandoned.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    @cached_property
    def guard(self) -> Guard:
        """One on the workers' shared memory."""
        return self._cleanup.enter_context(Guard(self._folder.name, state_dir=self._folder))

    def dial(self, handler: float = HANDLER, engine: float = HANDLER) -> None:
        """Set the seconds that the handler and the engine take from now on."""
        os.pwrite(self._dials.fileno(), DIALS.pack(handler, engine), 0)

    def wait_until_ready(self) -> None:
        """Until each of its processes has answered."""
        checks = [Arrival(0.02, "/ready", timeout=START_TIMEOUT)] * self._processes
        seen: set[bytes] = set()
        deadline = time.monotonic() + START_TIMEOUT
        while len(seen) < self._processes:
            if self._process.poll() is not None or time.monotonic() > deadline:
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
