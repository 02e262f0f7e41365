"""The clients: about 180 requests a second in all, and fewer when the service is slow."""

import json
import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import NamedTuple

from tests.soak.record import DROPPED, HUNG, Answer, Span
from tests.soak.rules import DEVICE, FLOOD_PATH, GUESS_PATH
from tests.soak.schedule import HOSTS
from tests.soak.service import SAMPLE
from tests.support.servers import read_answer

REALTIME = "/scan/realtime?sha256=" + "0" * 64


def new_device(_host=None):
    return uuid.uuid4().hex


def _guesser(host):
    """Each host has a new one every 2 s. Those of the last minute try any host, now and then.

    They come back too seldom to be banned again, so only a ban that has spread keeps them out.
    """
    home, age = random.choice([(host, 0), (random.choice(HOSTS), random.randrange(1, 30))])
    return f"guesser-{home}-{time.monotonic() // 2 - age:.0f}"


class Client(NamedTuple):
    name: str
    path: str
    threads: int  # for each host
    pause: float  # the mean, in seconds, after each answer
    device: Callable[[str], str] = new_device  # given the host's name
    body: bytes = b""
    quits: bool = False  # half-way through its body


CROWD = Client("crowd", REALTIME, threads=2, pause=0.3)
# One device at a time, on every host at once, for long enough to pass its burst on each.
GREEDY = Client("greedy", REALTIME, 2, 0.3, device=lambda _: f"greedy-{time.monotonic() // 4:.0f}")
FLOOD = Client("flood", FLOOD_PATH, threads=3, pause=0.1)
FULL = Client("full", "/scan/full", threads=3, pause=0.2, body=b"a sample")
GUESSER = Client("guesser", GUESS_PATH, threads=1, pause=0.15, device=_guesser)
HOLDER = Client("holder", "/hold/1", threads=3, pause=0.4)
UPLOADER = Client("uploader", "/upload", threads=1, pause=0.4, body=SAMPLE)
QUITTER = UPLOADER._replace(name="quitter", pause=1, quits=True)


def ask(host, client):
    device, sent, more = client.device(host.name), time.monotonic(), {}
    how = {"method": "POST" if client.body else "GET", "body": client.body}
    try:
        answer = read_answer(host.server.send(client.path, {"X-Device-Id": device}, **how))
    except TimeoutError:
        status = HUNG
    except (OSError, HTTPException):
        status = DROPPED
    else:
        status, more["retry_after"] = answer.status, int(answer.headers.get("Retry-After", 0))
        if client is HOLDER and status == 200:
            more["held"] = Span(*json.loads(answer.body))
    return Answer(client.name, host.name, device, sent, time.monotonic(), status, **more)


def _quit(host, client):
    promise = {"Content-Length": 2 * len(client.body)}
    with suppress(OSError):
        host.server.send(client.path, promise, method="POST", body=client.body).close()


def roam(hosts):
    """A new device asks each host in turn, for more than its burst in all."""
    device = new_device()
    client = GREEDY._replace(device=lambda _: device)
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
            if client.quits:
                _quit(host, client)
            else:
                self._answers.append(ask(host, client))
