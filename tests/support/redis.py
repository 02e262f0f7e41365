"""Real Redis servers on loopback: one alone, a primary under sentinels, and a cluster.

REDIS_SERVER names another program to test against, such as valkey-server.
"""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.proxy import Proxy
from tests.support.servers import PATIENCE
from tests.support.waiting import wait_until

HOST = "127.0.0.1"


def _program():
    name = os.environ.get("REDIS_SERVER", "redis-server")
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if not found:
        pytest.fail(f"{name} is not on PATH; `make test` installs one in .venv", pytrace=False)
    return found


class RedisServer:
    """It runs within a ``with`` block, and keeps its port when it is stopped.

    Settings are lines of redis.conf, in which {port} and {spare_port} are filled in. ``client``
    is for the test's own commands, and ``login`` is what that needs.
    """

    def __init__(self, *settings, sentinel=False, **login):
        self._settings = settings
        self._mode = ["--sentinel"] if sentinel else []
        self._login = login

    def __enter__(self):
        with ExitStack() as self._cleanup:
            # Not tmp_path, which can be too long for a Unix socket.
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.port, self.spare_port = self._reserve_port(), self._reserve_port()
            self.address = (HOST, self.port)
            self.url = f"redis://{HOST}:{self.port}"
            lines = [f"bind {HOST}", "port {port}", "logfile log", *self._settings]
            if not self._mode:
                lines = ['save ""', "unixsocket socket", "repl-diskless-sync-delay 0", *lines]
            text = "\n".join(lines).format(port=self.port, spare_port=self.spare_port)
            (self.directory / "redis.conf").write_text(text + "\n")
            options = {"socket_timeout": PATIENCE, "retry": Retry(NoBackoff(), 0), "protocol": 2}
            self.client = redis.Redis(*self.address, **options, **self._login)
            self._cleanup.callback(self.client.close)
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self, *, wait=True):
        command = [_program(), self.directory / "redis.conf", *self._mode]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self._cleanup.callback(self.stop)
        if wait:
            wait_until(self._answers, PATIENCE)

    def stop(self):
        """As in a crash: nothing is saved."""
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        """The kernel still accepts connections for it, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def command(self, *words):
        return self.client.execute_command(*words)

    def _reserve_port(self):
        # Bound but not listening: the server can take the port, and nobody else is given it.
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        return reservation.getsockname()[1]

    def _answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_proxy(redis_server):
    """In front of ``redis_server``, with a ``url`` of its own."""
    with Proxy(redis_server.address) as proxy:
        proxy.url = f"redis://{HOST}:{proxy.port}"
        yield proxy
