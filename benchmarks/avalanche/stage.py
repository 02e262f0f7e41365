"""Starts a contender under a real server on loopback, and stops it."""

import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from pyguard import Guard

from .apps import DIALS, HANDLER, WORKERS

ROOT = Path(__file__).parents[2]
BARE, PEER, PYGUARD = CONTENDERS = "bare", "Flask-Limiter", "pyguard"

_GUNICORN = f"gunicorn {__package__}.apps:flask_app() --preload --no-control-socket --bind fd://"
SERVERS = {
    "sync": f"{_GUNICORN}{{fd}} --workers {{workers}}",
    "gthread": f"{_GUNICORN}{{fd}} --workers {{workers}} --threads 2",
    "uvicorn": f"uvicorn {__package__}.apps:asgi_app --factory --no-access-log --fd {{fd}}",
}


class Service(NamedTuple):
    port: int
    dials: mmap.mmap
    guard: Guard  # on the workers' host memory

    def dial(self, handler: float = HANDLER, engine: float = HANDLER) -> None:
        """Set the seconds that the handler and the engine take from now on."""
        self.dials[:] = DIALS.pack(handler, engine)

    def get(self, path: str) -> str:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def scale(self) -> float:
        return self.guard.scale

    def saturate(self, path: str, clients: int, seconds: float) -> float:
        """Answers a second, to clients that each ask again as soon as they are answered."""
        start = time.monotonic()

        def ask(_: int) -> int:
            answers = 0
            while time.monotonic() < start + seconds:
                self.get(path)
                answers += 1
            return answers

        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(ask, range(clients))) / (time.monotonic() - start)

    def warm_up(self, processes: int) -> None:
        seen, deadline = set(), time.monotonic() + 30
        while len(seen) < processes and time.monotonic() < deadline:
            seen.add(self.get("/ready"))
        self.get("/work")  # frameworks do slow things on their first real request


@contextmanager
def serve(
    server: str, contender: str, rules: str = "none", *, workers: int = 0, **more: object
) -> Iterator[Service]:
    workers = workers or {"sync": WORKERS, "gthread": WORKERS // 2, "uvicorn": 1}[server]
    with (
        tempfile.TemporaryDirectory(prefix="pyguard-avalanche-") as scratch,
        open(Path(scratch, "dials"), "w+b") as file,
    ):
        file.write(DIALS.pack(HANDLER, HANDLER))
        file.flush()
        settings = {"contender": contender, "rules": rules, "dials": file.name, **more}
        environment = {"AVALANCHE": json.dumps(settings), "PYGUARD_STATE_DIR": scratch}
        with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
            command = SERVERS[server].format(fd=listener.fileno(), workers=workers).split()
            port = listener.getsockname()[1]
            process = subprocess.Popen(
                [sys.executable, "-m", *command, "--log-level", "error"],
                cwd=ROOT,
                env=os.environ | environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        try:
            with (
                mmap.mmap(file.fileno(), DIALS.size) as dials,
                Guard("avalanche", state_dir=scratch) as guard,
            ):
                service = Service(port, dials, guard)
                service.warm_up(workers)
                yield service
        finally:
            # A graceful stop would first work through all that its clients have abandoned.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
