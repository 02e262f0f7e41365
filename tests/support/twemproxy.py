"""twemproxy on loopback: a proxy that shards keys over plain Redis servers.

It sends a script to the shard of its first key, and hangs up on a command that it does not know.
"""

import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.programs import HOST, find_program, reserve_port
from tests.support.redis import RedisServer
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until


class Twemproxy(NamedTuple):
    address: tuple[str, int]
    url: str
    shards: list[RedisServer]


@contextmanager
def twemproxy(*settings, size=2, password=None):
    """Settings are lines of its pool, such as ``hash_tag: "{}"``."""
    with ExitStack() as stack:
        login = [f"requirepass {password}"] if password else []
        shards = [stack.enter_context(RedisServer(*login, password=password)) for _ in range(size)]
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port, stats_port = reserve_port(stack), reserve_port(stack)
        lines = [f"listen: {HOST}:{port}", "redis: true", *settings]
        lines += [f"redis_auth: {password}"] if password else []
        # With names, a key's shard does not depend on the ports.
        lines += ["servers:", *(f" - {HOST}:{s.port}:1 shard{i}" for i, s in enumerate(shards))]
        (directory / "conf").write_text("\n  ".join(["pool:", *lines]) + "\n")
        command = [find_program("nutcracker"), "--conf-file=conf", "--output=log", "--pid-file=pid"]
        command += [f"--stats-addr={HOST}", f"--stats-port={stats_port}"]
        process = stack.enter_context(subprocess.Popen(command, cwd=directory))
        stack.callback(process.kill)

        def is_listening():
            assert process.poll() is None, (directory / "log").read_text()
            with suppress(ConnectionError), socket.create_connection((HOST, port)):
                return True

        wait_until(is_listening, TIMEOUT)
        login = f":{password}@" if password else ""
        yield Twemproxy((HOST, port), f"redis://{login}{HOST}:{port}", shards)


@pytest.fixture
def redis_twemproxy():
    with twemproxy() as group:
        yield group
