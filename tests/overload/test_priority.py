"""Priority decides who gets a slot."""

import heapq
import itertools
import random
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import flask
import pytest

from pyguard import Overload, Rule
from pyguard._runtime import waiting
from pyguard.guard import parts_of
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import make_environ
from tests.support.processes import forking, shared_numbers
from tests.support.waiting import wait_until

PRIORITIES = [Rule(name, path=f"/{name}", priority=name) for name in ("low", "high")]


def ask(guard, priority, **request):
    return parts_of(guard).gate.admit(make_environ(f"/{priority}", **request), False, None)


def is_admitted(permit):
    return not permit.waiting and permit.refusal is None


def finish(permit):
    permit.finish(200, None, True)


def slots(guard):
    found = guard.stats()["slots"]["rules"]["pool"]
    return found["in_use"], found["waiting"]


class Pending:
    """A request that waits as under a sync worker, but tries for its slot only when told to."""

    def __init__(self, guard, priority, **request):
        self.permit = ask(guard, priority, **request)
        self.sleeps = waiting._take_turn(
            self.permit, waiting._COSTLY_QUEUE, lambda: None, blocks=True
        )
        self.step()

    def step(self):
        if self.permit.waiting:
            next(self.sleeps, None)
        if self.permit.waiting:
            return "waiting"
        return "refused" if self.permit.refusal else "admitted"


@pytest.fixture
def pool(make_guard):
    def make(concurrency=1, guard=None, **settings):
        rule = Rule("pool", concurrency=concurrency, **settings)
        return make_guard(rule, *PRIORITIES, **guard or {})

    return make


@pytest.mark.parametrize(
    ("holder", "asker", "outcome"),
    [
        ("low", "low", "refused"),
        ("low", "normal", "waiting"),
        ("low", "high", "waiting"),
        ("normal", "low", "refused"),
        ("normal", "normal", "refused"),
        ("normal", "high", "waiting"),
        ("high", "low", "refused"),
        ("high", "normal", "refused"),
        ("high", "high", "refused"),
    ],
)
def test_request_waits_only_for_the_slot_of_a_lower_priority(pool, workers, holder, asker, outcome):
    guard = pool()
    workers.hold(lambda: ask(guard, holder))
    assert Pending(guard, asker).step() == outcome


def test_request_waits_behind_its_equals_while_a_lower_priority_is_asking(pool, clock):
    guard = pool()
    _held = ask(guard, "high")
    assert ask(guard, "normal").refusal
    clock.advance(9)
    assert ask(guard, "high").waiting
    clock.advance(1)
    assert ask(guard, "high").refusal


def test_high_priority_gets_the_next_slot_through_the_middleware(serve):
    client = serve(Rule("pool", concurrency=1), *PRIORITIES)
    holder, call = client.start().admitted(), client.start("/high")
    wait_until(lambda: slots(client.guard) == (1, 1))
    holder.finish()
    assert client.get().status == 503
    assert call.finish().status == 200
    assert slots(client.guard) == (0, 0)


def test_high_priority_gets_the_next_slot_of_a_views_limit(make_guard):
    app, entered, done = flask.Flask(__name__), Future(), Future()
    guard = make_guard(*PRIORITIES)

    @app.get("/<priority>")
    @FlaskGuard(guard, app=app).limit(name="pool", concurrency=1)
    def view(priority):
        if not entered.done():
            entered.set_result(None)
            done.result(20)
        return priority

    def get(path):
        return app.test_client().get(path, buffered=True).status_code

    with ThreadPoolExecutor() as threads:
        holder = threads.submit(get, "/normal")
        entered.result(20)
        high = threads.submit(get, "/high")
        wait_until(lambda: slots(guard) == (1, 1))
        assert get("/normal") == 503
        done.set_result(None)
        assert (holder.result(), high.result()) == (200, 200)


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 0.25),
        ({"guard": {"overload": Overload(max_wait=2)}}, 2),
        ({"guard": {"overload": Overload(max_wait=2)}, "max_wait": 1}, 1),
        ({"wait": 3}, 3),
        ({"wait": 0.1}, 0.25),
    ],
)
def test_waiter_that_runs_out_of_time_keeps_nothing(pool, clock, settings, seconds):
    guard = pool(rate="2/day", **settings)
    held, high = ask(guard, "normal"), Pending(guard, "high")
    clock.advance(seconds - 0.001)
    assert high.step() == "waiting"
    clock.advance(0.001)
    assert high.step() == "refused"
    finish(held)
    assert slots(guard) == (0, 0)
    assert is_admitted(ask(guard, "low"))


def test_waiters_go_by_priority_and_then_by_arrival(pool):
    guard = pool(wait="1h", queue=9)
    held = ask(guard, "low")
    line = [Pending(guard, name) for name in ("low", "normal", "high", "normal", "high")]
    for index in (2, 4, 1, 3, 0):
        finish(held)
        for each in reversed(line):
            each.step()
        held = line[index].permit
        assert is_admitted(held)
        assert slots(guard)[0] == 1


def test_waiters_are_bounded_and_leave_their_places(pool):
    guard = pool()
    _held = ask(guard, "normal")
    for _ in range(2):
        line = [Pending(guard, "high") for _ in range(9)]
        assert [each.step() for each in line] == ["waiting"] * 8 + ["refused"]
        for each in line:
            each.sleeps.close()
        assert slots(guard) == (1, 0)


def test_lower_priority_cannot_fill_the_queue_of_a_higher(pool):
    guard = pool(wait="1h", queue=2)
    _held = ask(guard, "normal")
    line = [Pending(guard, name) for name in ["normal"] * 3 + ["high"] * 3]
    assert [each.step() for each in line] == ["waiting", "waiting", "refused"] * 2


def test_queue_of_zero_turns_the_wait_off(pool):
    guard = pool(queue=0)
    _held = ask(guard, "normal")
    assert Pending(guard, "high").step() == "refused"


def test_slots_of_a_key_have_no_priority(pool):
    guard = pool(2, concurrency_per_key=1)
    _held = [ask(guard, "low"), ask(guard, "low", peer="192.0.2.1")]
    assert ask(guard, "high").refusal
    assert ask(guard, "high", peer="192.0.2.2").waiting


def test_shadow_rule_makes_nobody_wait(pool):
    guard = pool(shadow=True)
    _held = ask(guard, "low")
    assert is_admitted(ask(guard, "high"))


@pytest.mark.parametrize(
    ("settings", "priority", "expected"),
    [
        ({}, "normal", False),
        ({}, "high", True),
        ({"wait": 1}, "normal", True),
        ({"concurrency": "auto"}, "normal", True),
        ({"shadow": True}, "high", False),
    ],
)
def test_permit_says_whether_its_request_has_a_queue_of_its_own(pool, settings, priority, expected):
    assert ask(pool(**settings), priority).has_own_queue is expected


def test_waiter_in_another_process_keeps_one_slot_free_until_it_is_killed(pool, workers):
    guard = pool(2)
    others = workers.hold(lambda: [ask(guard, "normal") for _ in range(2)])
    waiter = workers.hold(lambda: Pending(guard, "high"))
    others.kill()
    spare = ask(guard, "normal")
    assert is_admitted(spare)
    assert ask(guard, "normal").refusal
    waiter.kill()
    wait_until(lambda: is_admitted(ask(guard, "normal")))


def test_released_worker_counts_with_ours_as_normal(pool, released):
    guard = pool(guard={"clock": None}, max_wait="10m")
    released.run("""
        from pyguard.middleware import WSGIMiddleware

        def app(environ, start_response):
            start_response("200 OK", [])
            yield b""

        guard = Guard("test", [Rule("pool", concurrency=1)], max_keys=1000)
        app, statuses = WSGIMiddleware(app, guard), []

        def start():
            environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "192.0.2.1"}
            body = app(environ, lambda status, *_: statuses.append(status[:3]))
            next(iter(body))
            return body

        body = start()
    """)
    high = Pending(guard, "high")
    assert high.step() == "waiting"
    released.run("body.close()")
    assert high.step() == "admitted"
    released.run("start()")
    assert released.eval("statuses") == ["200", "503"]


def test_racing_processes_never_pass_the_limit_and_lose_no_high_request(pool, workers):
    guard = pool(2)
    assert [ask(guard, "normal") for _ in range(3)][-1].refusal  # so that high priority waits
    running, done, lock = shared_numbers(1), shared_numbers(2), forking.Lock()

    def send(priority):
        permit = ask(guard, priority)
        if permit.waiting:
            waiting.wait(permit)
        if permit.refusal is None:
            with lock:
                running[0] += 1
                assert running[0] <= 2
            time.sleep(0.0005)
            with lock:
                running[0] -= 1
            finish(permit)
        return permit.refusal is None

    def race(index):
        if index < 3:
            while not all(done):
                send("low" if index == 0 else "normal")
                time.sleep(0)
            return None
        try:
            return all(send("high") for _ in range(100))
        finally:
            done[index - 3] = 1

    assert workers.race(5, race)[3:] == [True, True]
    assert slots(guard) == (0, 0)


def serve_commands(guard, pipe):
    """One worker's part in a simulation."""
    requests = {}
    while True:
        pipe.send(carry_out(guard, requests, *pipe.recv()))


def carry_out(guard, requests, number, command):
    if command == "finish":
        return finish(requests.pop(number).permit)
    if number not in requests:
        requests[number] = Pending(guard, command)
    state = requests[number].step()
    if state == "refused":
        del requests[number]
    return state


def simulate(guard, clock, limit, flood, length, processes):
    """Return the share of high-priority requests served, and of the slots' time used.

    Arrivals are Poisson, and `length` draws a request's seconds, so that capacity is 40 a second.
    High priority asks for half of that, in `processes`; the flood asks for ten times it, here.
    """
    rng, order, own = random.Random(1), itertools.count(), {}
    rates, end = {"high": 0.5 * 40, flood: 10 * 40}, 100
    events = [(0.0, next(order), name, None) for name in rates]
    now, used, running, outcomes = 0.0, 0.0, 0, Counter()

    def later(seconds, *event):
        heapq.heappush(events, (now + seconds, next(order), *event))

    def send(priority, number, command):
        if priority != "high" or not processes:
            return carry_out(guard, own, number, command)
        pipe = processes[number % len(processes)]
        pipe.send((number, command))
        return pipe.recv()

    while now < end:
        due, fresh, priority, step = heapq.heappop(events)
        clock.advance(round(due - now, 6))
        used, now = used + running * (due - now), due
        number, command = step or (fresh, priority)
        if step is None:
            later(rng.expovariate(rates[priority]), priority, None)
        state = send(priority, number, command)
        if state == "waiting":
            later(0.002, priority, (number, priority))
        elif state == "admitted":
            running += 1
            assert running <= limit
            later(length(rng, limit / 40), priority, (number, "finish"))
        elif command == "finish":
            running -= 1
        outcomes[priority, state] += 1
    served = outcomes["high", "admitted"]
    return served / (served + outcomes["high", "refused"]), used / limit / now


LENGTHS = {"even": lambda _, mean: mean, "exponential": lambda rng, mean: rng.expovariate(1 / mean)}


@pytest.mark.parametrize(
    ("limit", "flood", "lengths", "processes"),
    [
        (1, "normal", "even", 0),
        (4, "low", "exponential", 0),
        (4, "normal", "exponential", 7),
        (32, "normal", "exponential", 0),
    ],
)
def test_high_priority_is_served_through_a_flood_and_the_slots_stay_busy(
    pool, clock, workers, limit, flood, lengths, processes
):
    guard = pool(limit)
    pipes = [forking.Pipe() for _ in range(processes)]
    for _, theirs in pipes:
        workers.start(serve_commands, guard, theirs)
    ours = [pipe for pipe, _ in pipes]
    served, used = simulate(guard, clock, limit, flood, LENGTHS[lengths], ours)
    assert served >= 0.99
    assert used > 0.9
