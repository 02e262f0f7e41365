"""An open-loop load generator for a server on loopback: arrivals do not wait for answers.

It shares its cores with the server, so it is one thread over bare sockets.
"""

import heapq
import itertools
import math
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from .connection import Endpoint, connect, is_open, parse_answer, request_head
from .traffic import BROKEN, TIMED_OUT, Arrival, Follow, Outcome

MAX_ARRIVALS = 100_000
PIECE_EVERY = 0.02  # seconds between the pieces of a body on a slow link
_ZEROS = memoryview(bytes(1 << 20))


@dataclass(slots=True)
class _Call:
    arrival: Arrival
    connection: socket.socket | None = None
    unsent: bytes | memoryview = b""  # of the head, or of the present piece of the body
    body_left: int = 0  # after that
    received: bytes = b""
    lag: float = 0
    sent: float = 0
    has_ended: bool = False


class _Run:
    def __init__(self, endpoint: Endpoint, follow: Follow | None) -> None:
        self.endpoint = endpoint
        self.follow = follow
        self.timers: list[tuple[float, int, Callable[[], object]]] = []  # a heap
        self.order = itertools.count()
        self.poller = select.epoll()
        self.watched: dict[int, _Call] = {}
        self.idle: dict[int, list[socket.socket]] = {}  # each client's kept connections
        self.unfinished = 0
        self.outcomes: list[Outcome] = []
        self.start = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self.start

    def at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self.timers, (when, next(self.order), action))

    def plan(self, arrival: Arrival) -> None:
        call = _Call(arrival)
        self.unfinished += 1
        if arrival.early:
            self.at(arrival.due - arrival.early, partial(self.open, call))
        self.at(arrival.due, partial(self.begin, call))

    def open(self, call: _Call) -> None:
        kept = self.idle.get(call.arrival.client, []) if call.arrival.keep_alive else []
        while kept and not is_open(kept[-1]):
            kept.pop().close()
        call.connection = kept.pop() if kept else connect(self.endpoint, call.arrival)

    def begin(self, call: _Call) -> None:
        arrival = call.arrival
        call.lag = self.now() - arrival.due
        call.unsent, call.body_left = request_head(arrival, self.start), arrival.size
        if call.connection is None:
            self.open(call)
        if call.connection is None:
            self.end(call, BROKEN)
            return
        self.watched[call.connection.fileno()] = call
        self.poller.register(call.connection, select.EPOLLONESHOT)
        self.at(arrival.due + arrival.timeout, partial(self.end, call, TIMED_OUT))
        self.advance(call)

    def advance(self, call: _Call) -> None:
        """Like most clients, it sends the whole request before it reads."""
        if (connection := call.connection) is None:
            return
        try:
            wanted = self.receive(call, connection) if call.sent else self.send(call, connection)
        except ssl.SSLWantReadError:
            wanted = select.EPOLLIN
        except ssl.SSLWantWriteError:
            wanted = select.EPOLLOUT
        except BlockingIOError:
            wanted = select.EPOLLIN if call.sent else select.EPOLLOUT
        except OSError:
            self.end(call, BROKEN)
            return
        if wanted:
            self.poller.modify(connection, wanted | select.EPOLLONESHOT)

    def send(self, call: _Call, connection: socket.socket) -> int:
        """Returns the event to wait for, if any, as does ``receive``."""
        size, spread = call.arrival.size, call.arrival.spread
        while call.unsent or call.body_left:
            if not call.unsent:
                piece = math.ceil(size * PIECE_EVERY / spread) if spread else size
                call.unsent = _ZEROS[: min(piece, call.body_left)]
                call.body_left -= len(call.unsent)
                if spread:
                    self.at(self.now() + PIECE_EVERY, partial(self.advance, call))
                    return 0
            call.unsent = call.unsent[connection.send(call.unsent) :]
        call.sent = time.monotonic()
        return select.EPOLLIN

    def receive(self, call: _Call, connection: socket.socket) -> int:
        data = connection.recv(65536)
        call.received += data
        if answer := parse_answer(call.received, has_ended=not data):
            keep = call.arrival.keep_alive and not answer.closes
            self.end(call, answer.status, answer.body, keep=keep)
        elif not data:
            self.end(call, BROKEN)
        return 0 if call.has_ended else select.EPOLLIN

    def end(self, call: _Call, status: int, body: bytes = b"", *, keep: bool = False) -> None:
        if call.has_ended:
            return
        arrival, connection = call.arrival, call.connection
        call.has_ended, call.connection = True, None
        self.unfinished -= 1
        if connection is not None:
            del self.watched[connection.fileno()]
            if keep:
                self.poller.unregister(connection)
                self.idle.setdefault(arrival.client, []).append(connection)
            else:
                connection.close()
        outcome = Outcome(arrival, status, self.now() - arrival.due, call.lag, call.sent, body)
        self.outcomes.append(outcome)
        if self.follow and (following := self.follow(outcome)):
            self.plan(following)

    def turn(self) -> None:
        pause = self.timers[0][0] - self.now()
        for descriptor, _ in self.poller.poll(max(pause, 0)):
            self.advance(self.watched[descriptor])
        now = self.now()
        while self.timers and self.timers[0][0] <= now:
            heapq.heappop(self.timers)[2]()


def offer(
    endpoint: Endpoint,
    arrivals: Sequence[Arrival],
    follow: Follow | None = None,
    cues: Iterable[tuple[float, Callable[[], object]]] = (),
) -> list[Outcome]:
    """Send each request when it is due, and call each cue at its time, until the last has ended."""
    if len(arrivals) > MAX_ARRIVALS:
        raise ValueError(f"a run begins with at most {MAX_ARRIVALS:,} requests")
    run = _Run(endpoint, follow)
    for arrival in arrivals:
        run.plan(arrival)
    for cue in cues:
        run.at(*cue)
    run.start = time.monotonic()
    with run.poller:
        while run.unfinished:
            run.turn()
    for connection in itertools.chain(*run.idle.values()):
        connection.close()
    return run.outcomes
