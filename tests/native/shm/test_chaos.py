"""Workers are killed and stopped at random instructions, under load."""

import random
from contextlib import ExitStack, suppress

import pytest

from pyguard import Refused, Rule
from pyguard.middleware import WSGIMiddleware
from tests.support.processes import shared_numbers
from tests.support.waiting import wait_until

WORKERS, SLOTS, PER_SECOND, SIGNALS = 4, 2, 50, 2000


class Load:
    """Each worker writes only its own cell of each array."""

    def __init__(self, make_guard):
        self.guard = make_guard(
            Rule("slots", path="/slots", concurrency=SLOTS, concurrency_per_key=1),
            Rule("rate", path="/rate", rate=f"{PER_SECOND}/second", key="global"),
            Rule("churn", rate="1000/second"),
            max_keys=100,
        )
        self.breaker = self.guard.breaker("engine", min_calls=2, recovery=0.1, probes=SLOTS)
        self.app = WSGIMiddleware(self.view, self.guard)
        self.turns, self.served, self.most_inside = (shared_numbers(WORKERS) for _ in range(3))
        self.all_inside = shared_numbers(1)  # a byte for each worker, so that one read sees all
        self.inside = self.all_inside.cast("B")
        self.index = 0

    def view(self, environ, start_response):
        if environ["PATH_INFO"] == "/rate":
            self.served[self.index] += 1
        else:
            self.inside[self.index] = 1
            for _ in range(10):
                inside = self.all_inside[0].bit_count()
                self.most_inside[self.index] = max(self.most_inside[self.index], inside)
            self.inside[self.index] = 0
        start_response("200 OK", [])
        return iter([b"ok"])

    def request(self, path, client):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": path, "REMOTE_ADDR": client}
        return self.app(environ, lambda *_: None)

    def work(self, index, seed):
        self.index, chance = index, random.Random(seed)
        while True:
            for path in ("/slots", "/rate"):
                list(self.request(path, f"10.0.{chance.randrange(256)}.{chance.randrange(256)}"))
            with suppress(Refused), self.breaker.permit() as permit:
                if chance.random() < 0.5:
                    permit.fail()
            self.turns[index] += 1

    def wait_for_turns(self, indexes):
        before = list(self.turns)
        enough = PER_SECOND // 10  # to spend what a step of the clock refills
        wait_until(lambda: all(self.turns[index] > before[index] + enough for index in indexes))


def test_no_hang_no_limit_exceeded_and_nothing_lost(make_guard, clock, workers):
    load, chance = Load(make_guard), random.Random(1)
    running = {index: workers.start(load.work, index, index) for index in range(WORKERS)}
    stopped = {}
    for signal in range(SIGNALS):
        index = chance.choice(sorted(running))
        victim = running.pop(index)
        victim.stop()
        if chance.random() < 0.5:
            stopped[index] = victim
        else:
            load.inside[index] = 0
            victim.kill()
            running[index] = workers.start(load.work, index, chance.random())
        if len(stopped) > chance.randrange(WORKERS):
            index = chance.choice(sorted(stopped))
            running[index] = stopped.pop(index)
            running[index].resume()
        if signal % 10 == 0:
            load.wait_for_turns(running)
            clock.advance(0.1)
    # All stop first: one that ran on would get a dead worker's slot, and count it as still inside.
    for worker in running.values():
        worker.stop()
    for worker in workers:
        worker.kill()

    allowed = PER_SECOND * (1 + SIGNALS // 100)
    assert allowed / 2 < sum(load.served) <= allowed
    assert 0 < max(load.most_inside) <= SLOTS

    def admitted():
        before = load.guard.stats()["rules"]["slots"]["served"]
        _unread = [load.request("/slots", f"10.1.0.{client}") for client in range(SLOTS + 1)]
        return load.guard.stats()["rules"]["slots"]["served"] - before

    wait_until(lambda: admitted() == SLOTS)
    while load.breaker.state == "closed":
        with load.breaker.permit() as permit:
            permit.fail()
    clock.advance(0.1)
    with ExitStack() as probes:
        for _ in range(SLOTS):
            probes.enter_context(load.breaker.permit())
        with pytest.raises(Refused):
            load.breaker.permit()
