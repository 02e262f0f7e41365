"""What clients ask for and when, and what comes of it."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

DEADLINE = 0.5
BACKOFF = 0.1  # doubled for each retry, and jittered. These clients ignore Retry-After.
TIMED_OUT, BROKEN = 0, -1
PUBLIC = range(1000, 2000)  # the clients, where a scene does not tell them apart
STRANGERS = 10_000  # from here on, a client's number is used once


class Arrival(NamedTuple):
    """A request. Times are seconds, and ``due`` is from the start of the run."""

    due: float
    path: str = "/work"
    client: int = 0  # each has an address; that of 0 is 127.0.0.1
    turn: int = 0  # how many attempts, or calls of its visit, came before it
    seconds: float = 0  # for the handler to take, if not its usual time
    size: int = 0  # of the body
    spread: float = 0  # the time that a slow link takes to send the body
    early: float = 0  # how long before ``due`` the client connects
    keep_alive: bool = False
    skew: float | None = None  # it comes through a proxy whose clock is so far ahead
    timeout: float = DEADLINE
    is_traced: bool = False  # it says when its client hangs up, for the records of a chain


class Outcome(NamedTuple):
    arrival: Arrival
    status: int
    took: float  # from when it was due
    lag: float = 0  # how late the generator began it
    sent: float = 0  # the monotonic clock when its last byte had been sent
    body: bytes = b""

    @property
    def ended(self) -> float:
        return self.arrival.due + self.took

    @property
    def is_good(self) -> bool:
        return 200 <= self.status < 300 and self.took <= self.arrival.timeout


Follow = Callable[[Outcome], Arrival | None]  # what the client asks next


def poisson(
    rate: float, since: float, until: float, clients: Sequence[int] = PUBLIC, **fields: Any
) -> list[Arrival]:
    """The same for every contender, and exactly as many as the rate says."""
    rng = random.Random(f"{since} {clients[0]} {fields}")
    return [
        Arrival(rng.uniform(since, until), client=rng.choice(clients), **fields)
        for _ in range(round(rate * (until - since)))
    ]


def strangers(arrivals: Sequence[Arrival]) -> list[Arrival]:
    """The same, each from an address of its own."""
    return [each._replace(client=STRANGERS + number) for number, each in enumerate(arrivals)]


def _next_turn(outcome: Outcome, pause: float = 0) -> Arrival:
    return outcome.arrival._replace(due=outcome.ended + pause, turn=outcome.arrival.turn + 1)


def retrying(retries: int) -> Follow:
    rng = random.Random(0)

    def follow(outcome: Outcome) -> Arrival | None:
        if outcome.is_good or outcome.arrival.turn == retries:
            return None
        return _next_turn(outcome, BACKOFF * 2**outcome.arrival.turn * rng.uniform(0.5, 1.5))

    return follow


def visiting(calls: int) -> Follow:
    """A visitor makes its calls in turn, and gives up at a failure."""
    return lambda last: _next_turn(last) if last.is_good and last.arrival.turn < calls - 1 else None


def saturating(until: float) -> Follow:
    """A client asks again as soon as it is answered."""
    return lambda last: _next_turn(last) if last.is_good and last.ended < until else None
