"""Simulated servers in front of the real gate, on the fake clock.

They give the guard only the weakest signals: no socket ages, and no proxy's stamp.
"""

import heapq
import itertools
import math
import random
from collections import deque
from typing import NamedTuple

from pyguard._native.overload.loop_turns import LoopTurns
from pyguard._native.overload.server_queue import SOME, ServerQueue
from pyguard.guard import parts_of
from pyguard.middleware._core.adapter import Adapter

MAX_WAIT, DEADLINE = 0.25, 0.5
UNGUARDED = "/static"  # under a pre-fork server, outer middleware answers this at once
REFUSAL = 0.0003  # seconds of a worker's time
HOPS = {"plain loop": (4, 0, 0), "loop that awaits": (4, 3, 0), "loop with layers": (25, 3, 15)}
CAPACITY = {"counted": 80, "uncounted": 80} | dict.fromkeys(HOPS, 20)  # calls a second
_addresses = (f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in itertools.count(1))


class Call(NamedTuple):
    came: float
    client: str
    seconds: float = 0.05
    path: str = "/"
    calls_left: int = 0  # of a visit, each sent when the one before is answered
    pause: float = 0.01  # before each of those


class Result(NamedTuple):
    call: Call
    waited: float
    ended: float
    is_served: bool

    @property
    def is_good(self):
        return self.is_served and self.ended - self.call.came <= DEADLINE


def clients(count):
    return list(itertools.islice(_addresses, count))


def poisson(rate, since, until, senders=None, seed=0, **fields):
    """With no senders, each call comes from a new address."""
    rng = random.Random(f"{rate} {since} {seed} {fields}")
    return [
        Call(rng.uniform(since, until), rng.choice(senders or clients(1)), **fields)
        for _ in range(round(rate * (until - since)))
    ]


def share(results, test=lambda result: result.is_good):
    return sum(map(test, results)) / len(results)


def good_rate(results, since, until):
    return sum(each.is_good and since <= each.ended < until for each in results) / (until - since)


class _Server:
    def __init__(self, clock):
        self.clock, self.epoch, self.now = clock, clock._memory[0], 0
        self.events, self.order, self.results = [], itertools.count(), []

    def at(self, when, *event):
        heapq.heappush(self.events, (when, next(self.order), *event))

    def move_to(self, when):
        self.now = max(self.now, when)
        self.clock._memory[0] = self.epoch + int(self.now * 1e9)

    def run(self, calls, until=math.inf):
        for call in calls:
            self.at(call.came, self.arrive, call)
        while self.events and self.events[0][0] <= until:
            when, _, action, *arguments = heapq.heappop(self.events)
            self.move_to(when)
            action(*arguments)
        return self.results

    def admit(self, adapter, call):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": call.path, "REMOTE_ADDR": call.client}
        return adapter.admit(environ, asgi=False)

    def answer(self, call, began, is_served):
        self.results.append(Result(call, began - call.came, self.now, is_served))
        if call.calls_left and self.results[-1].is_good:
            following = call._replace(came=self.now + call.pause, calls_left=call.calls_left - 1)
            self.at(following.came, self.arrive, following)


class Prefork(_Server):
    """One worker for each guard, all taking requests from one backlog."""

    def __init__(self, clock, guards, can_count=True):
        super().__init__(clock)
        self.backlog, self.can_count = deque(), can_count
        self.idle = deque(map(Adapter, guards))
        for guard in guards:
            parts = parts_of(guard)
            queue = ServerQueue(self.length, listener=7, threads=1, fake_clock=parts.attachment)
            parts.gate.shedder.find_queue = lambda *_, queue=queue: queue

    def length(self, _):
        return len(self.backlog) if self.can_count or not self.backlog else SOME

    def arrive(self, call):
        self.backlog.append(call)
        if self.idle:
            self.take(self.idle.popleft())

    def take(self, adapter):
        if not self.backlog:
            return self.idle.append(adapter)
        call = self.backlog.popleft()
        if call.path == UNGUARDED:
            return self.take(adapter)
        permit = self.admit(adapter, call)
        seconds = REFUSAL if permit.refusal else call.seconds
        return self.at(self.now + seconds, self.finish, adapter, permit, call, self.now)

    def finish(self, adapter, permit, call, began):
        permit.finish(200, None, True)
        self.answer(call, began, not permit.refusal)
        self.take(adapter)


class EventLoop(_Server):
    """Handlers hold the loop. ``hops`` are the turns before the gate, handler and answer."""

    STEP = 0.00002

    def __init__(self, clock, guard, hops):
        super().__init__(clock)
        self.adapter, self.hops = Adapter(guard), hops
        self.ready, self.is_awake, self.connections = [], False, 0
        attachment = parts_of(guard).attachment
        self.turns = LoopTurns(lambda _: self.soon(self.ticker()), True, attachment)
        queue = ServerQueue(
            lambda _: 0, loop=self.turns, listener=7, threads=1, fake_clock=attachment
        )
        queue.sees_all = True
        queue.connections = lambda: self.connections + self.unaccepted()
        parts_of(guard).gate.shedder.find_queue = lambda *_: queue

    def unaccepted(self, index=0):
        """The calls that have come during this turn: those at the top of the heap."""
        if index >= len(self.events) or self.events[index][0] > self.now:
            return 0
        return 1 + self.unaccepted(2 * index + 1) + self.unaccepted(2 * index + 2)

    def soon(self, task):
        if not self.is_awake:
            self.at(self.now, self.turn)
        self.is_awake = True
        self.ready.append(task)

    def turn(self):
        tasks, self.ready = self.ready, []
        for task in tasks:
            self.move_to(self.now + self.STEP)
            if next(task, True) is None:
                self.ready.append(task)
        self.is_awake = bool(self.ready)
        if self.is_awake:
            self.at(self.now, self.turn)

    def ticker(self):
        while (seconds := self.turns.tick()) == 0:
            yield
        if seconds:
            self.at(self.now + seconds, self.soon, self.ticker())

    def arrive(self, call):
        self.connections += 1
        self.soon(self.request(call))

    def request(self, call):
        before_gate, before_handler, before_answer = self.hops
        yield from [None] * before_gate
        permit, began = self.admit(self.adapter, call), self.now
        if not permit.refusal:
            yield from [None] * before_handler
            began = self.now
        self.move_to(self.now + (REFUSAL if permit.refusal else call.seconds))
        permit.finish(200, None, True)
        yield from [None] * before_answer
        self.connections -= 1
        self.answer(call, began, not permit.refusal)
