"""Starts the example's apps under gunicorn, talks to them, and stops them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: Any
    seconds: float


class Server(NamedTuple):
    address: str
    pid: int

    def ask(
        self, method: str, path: str, body: bytes | None = None, device: str = "", key: str = ""
    ) -> Reply:
        headers = {"X-Device-Id": device, "X-Api-Key": key}
        if path == "/login":
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        started = time.monotonic()
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
            connection.request(method, path, body, headers)
            answer = connection.getresponse()
            content = json.load(answer)
        return Reply(answer.status, answer.headers, content, time.monotonic() - started)


@contextmanager
def gunicorn(module: str, *options: str, scratch: str, **environment: str) -> Iterator[Server]:
    # The port is bound here and handed over, so nothing can take it in between, and a request
    # sent before the workers are up simply waits.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", f"{__package__}.{module}:app", *options]
        command += ["--bind", f"fd://{listener.fileno()}", "--log-level", "warning"]
        command += ["--no-control-socket", "--worker-tmp-dir", scratch]
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C reaches only the demo, which then stops this group
        )
    try:
        yield Server(address, process.pid)
    finally:
        process.terminate()
        try:
            process.wait(timeout=3)
        except subprocess.TimeoutExpired:
            pass  # a worker is stuck on a hung engine
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
