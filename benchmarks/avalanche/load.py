"""An open-loop load generator for a server on loopback: arrivals do not wait for answers.

It shares its cores with the server, so it is one thread over bare sockets.
"""

import heapq
import random
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEADLINE = 0.5
BACKOFF = 0.1  # doubled for each retry, and jittered. These clients ignore Retry-After.
MAX_ARRIVALS = 100_000
TIMED_OUT, BROKEN = 0, -1


class Arrival(NamedTuple):
    due: float
    path: str
    attempt: int = 0


class Outcome(NamedTuple):
    """Of one attempt. Times are seconds from the start, and run from when it was due."""

    due: float
    path: str
    attempt: int
    status: int
    took: float

    @property
    def is_good(self) -> bool:
        return 200 <= self.status < 300 and self.took <= DEADLINE


def poisson(rate: float, since: float, until: float, path: str = "/work") -> list[Arrival]:
    """The same for every contender, and exactly as many as the rate says."""
    rng = random.Random(f"{rate} {since} {path}")
    return [Arrival(rng.uniform(since, until), path) for _ in range(round(rate * (until - since)))]


@dataclass(slots=True)
class _Call:
    arrival: Arrival
    connection: socket.socket | None
    received: bytes = b""


class _Run:
    def __init__(self, port: int, arrivals: Sequence[Arrival], retries: int) -> None:
        self.address = ("127.0.0.1", port)
        self.ahead = sorted(arrivals)  # a heap
        self.retries = retries
        self.calls: deque[_Call] = deque()  # in the order of their deadlines
        self.outcomes: list[Outcome] = []
        self.selector = selectors.DefaultSelector()
        self.rng = random.Random(0)
        self.start = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self.start

    def connect(self, arrival: Arrival) -> None:
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        connection.connect_ex(self.address)
        call = _Call(arrival, connection)
        self.calls.append(call)
        self.selector.register(connection, selectors.EVENT_READ, call)
        self.send(call, connection)

    def send(self, call: _Call, connection: socket.socket) -> None:
        request = f"GET {call.arrival.path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n"
        try:
            connection.send(request.encode())
            self.selector.modify(connection, selectors.EVENT_READ, call)
        except BlockingIOError:  # the server's backlog is full
            self.selector.modify(connection, selectors.EVENT_WRITE, call)
        except OSError:
            self.end(call, BROKEN)

    def receive(self, call: _Call, connection: socket.socket) -> None:
        try:
            data = connection.recv(4096)
        except OSError:
            data = b""
        call.received += data
        head, _, body = call.received.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
        if body and len(body) >= int(length or 0):
            self.end(call, int(head[9:12]))
        elif not data:
            self.end(call, BROKEN)

    def end(self, call: _Call, status: int) -> None:
        if call.connection is None:
            return
        self.selector.unregister(call.connection)
        call.connection.close()
        call.connection = None
        due, path, attempt = call.arrival
        self.outcomes.append(Outcome(due, path, attempt, status, self.now() - due))
        if not self.outcomes[-1].is_good and attempt < self.retries:
            pause = BACKOFF * 2**attempt * self.rng.uniform(0.5, 1.5)
            heapq.heappush(self.ahead, Arrival(self.now() + pause, path, attempt + 1))

    def turn(self) -> None:
        now = self.now()
        while self.ahead and self.ahead[0].due <= now:
            self.connect(heapq.heappop(self.ahead))
        pause = min(self.ahead[0].due - self.now(), 0.01) if self.ahead else 0.01
        for key, events in self.selector.select(max(pause, 0)):
            act = self.send if events & selectors.EVENT_WRITE else self.receive
            act(key.data, key.data.connection)
        while self.calls and (
            self.calls[0].connection is None or self.calls[0].arrival.due + DEADLINE < now
        ):
            self.end(self.calls.popleft(), TIMED_OUT)


def offer(
    port: int,
    arrivals: Sequence[Arrival],
    *,
    retries: int = 0,
    cues: Iterable[tuple[float, Callable[[], object]]] = (),
) -> list[Outcome]:
    """Send each request on a new connection when it is due, and call each cue at its time."""
    if len(arrivals) * (1 + retries) > MAX_ARRIVALS:
        raise ValueError(f"a run makes at most {MAX_ARRIVALS:,} requests")
    run, pending = _Run(port, arrivals, retries), deque(sorted(cues, key=lambda cue: cue[0]))
    with run.selector:
        while run.ahead or run.calls:
            run.turn()
            while pending and pending[0][0] <= run.now():
                pending.popleft()[1]()
    return run.outcomes
