"""The clients: about 130 requests a second in all, and fewer when the service is slow."""

import random
import threading
import time
import uuid
from collections.abc import Callable
from http.client import HTTPException
from typing import NamedTuple

from tests.soak.record import DROPPED, HUNG, Answer
from tests.soak.rules import DEVICE, FLOOD_PATH
from tests.support.servers import read_answer

REALTIME = "/scan/realtime?sha256=" + "0" * 64


def new_device():
    return uuid.uuid4().hex


class Client(NamedTuple):
    name: str
    path: str
    threads: int  # for each host
    pause: float  # the mean, in seconds, after each answer
    device: Callable[[], str] = new_device
    body: bytes = b""


CROWD = Client("crowd", REALTIME, threads=2, pause=0.3)
# One device at a time, on every host at once, for long enough to pass its burst on each.
GREEDY = Client("greedy", REALTIME, 2, 0.3, device=lambda: f"greedy-{time.monotonic() // 4:.0f}")
FLOOD = Client("flood", FLOOD_PATH, threads=3, pause=0.1)
FULL = Client("full", "/scan/full", threads=3, pause=0.2, body=b"a sample")


def ask(host, client):
    device, sent = client.device(), time.monotonic()
    how = {"method": "POST" if client.body else "GET", "body": client.body}
    try:
        status = read_answer(host.server.send(client.path, {"X-Device-Id": device}, **how)).status
    except TimeoutError:
        status = HUNG
    except (OSError, HTTPException):
        status = DROPPED
    return Answer(client.name, host.name, device, sent, time.monotonic(), status)


def roam(hosts):
    """A new device asks each host in turn, for more than its burst in all."""
    device = new_device()
    client = GREEDY._replace(device=lambda: device)
    return [ask(host, client) for _ in range(DEVICE.burst // len(hosts) + 3) for host in hosts]


class Load:
    """The clients run within a ``with`` block, at whose end all of them have had their answers."""

    def __init__(self, clients, hosts, answers):
        self._answers = answers
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=[host, client], daemon=True)
            for client in clients
            for host in hosts
            for _ in range(client.threads)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def stop(self):
        self._stopped.set()

    def __exit__(self, error, *_):
        self.stop()
        for thread in () if error else self._threads:
            thread.join()

    def _run(self, host, client):
        while not self._stopped.wait(random.expovariate(1 / client.pause)):
            self._answers.append(ask(host, client))
