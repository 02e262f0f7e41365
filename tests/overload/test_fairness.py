"""Who is served when not all can be, in simulated servers."""

import pytest

from pyguard import Overload, Rule
from tests.overload.simulation import (
    CAPACITY,
    MAX_WAIT,
    Call,
    EventLoop,
    Prefork,
    clients,
    good_rate,
    poisson,
    share,
)

KINDS = ["counted", "uncounted", "plain loop"]
REGULARS, HEAVY = clients(40), clients(20)
FLOOD, SETTLED, END = 3, 5, 13
FLOODS = {
    "one client": lambda capacity: poisson(10 * capacity, FLOOD, END, HEAVY[:1]),
    "several": lambda capacity: poisson(10 * capacity, FLOOD, END, HEAVY[:5]),
    "invented keys": lambda capacity: poisson(10 * capacity, FLOOD, END),
    "a flood and invented keys": lambda capacity: [
        *poisson(5 * capacity, FLOOD, END, HEAVY[:1]),
        *poisson(5 * capacity, FLOOD, END, seed=1),
    ],
    "few but slow": lambda _: poisson(8, FLOOD, END, HEAVY[:1], seconds=1),
}


def regulars(capacity):
    first_calls = [Call(number / 20, client) for number, client in enumerate(REGULARS)]
    return first_calls + poisson(capacity / 2, 2, END, REGULARS)


def settled(results, senders):
    return [each for each in results if each.call.client in senders and each.call.came > SETTLED]


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("kind", KINDS)
def test_regular_clients_are_served_beside_a_flood(simulate, kind, flood):
    capacity = CAPACITY[kind]
    results = simulate(kind, regulars(capacity) + FLOODS[flood](capacity))
    assert share(settled(results, REGULARS)) >= (0.99 if capacity == 80 else 0.97)
    if flood != "few but slow":  # the flood gets what is spare
        assert good_rate(results, SETTLED, END) >= 0.88 * capacity


def test_global_key_turns_fairness_off(simulate):
    results = simulate("counted", regulars(80) + FLOODS["one client"](80), key="global")
    assert share(settled(results, REGULARS)) < 0.2


def test_any_key_of_a_rule_tells_clients_apart(simulate):
    (address,) = clients(1)
    calls = regulars(80) + FLOODS["one client"](80)
    calls = [call._replace(client=address, path=f"/{call.client}") for call in calls]
    results = simulate("counted", calls, key=lambda request: request.path)
    paths = {f"/{client}" for client in REGULARS}
    assert share([each for each in results if each.call.path in paths][200:]) >= 0.99


def test_priority_comes_before_fairness(simulate):
    calls = poisson(800, 0, END, REGULARS) + poisson(40, 0, END, HEAVY[:1], path="/urgent")
    results = simulate("counted", calls, Rule("urgent", path="/urgent", priority="high"))
    assert share(settled(results, HEAVY)) >= 0.99


def test_sole_repeat_client_does_not_outrank_newcomers_by_flooding(simulate):
    newcomers = poisson(30, 0, END)
    results = simulate("counted", newcomers + FLOODS["one client"](80))
    assert share(settled(results, {call.client for call in newcomers})) >= 0.99


def test_newcomers_keep_a_twentieth(simulate):
    newcomers = poisson(80, 0, END)
    results = simulate("counted", newcomers + poisson(100, 0, END, clients(200)))
    served = settled(results, {call.client for call in newcomers})
    assert good_rate(served, SETTLED, END) >= 0.05 * 80


@pytest.mark.parametrize("kind", KINDS)
def test_visits_of_four_calls_are_completed(simulate, kind):
    fit = CAPACITY[kind] / 4
    results = simulate(kind, poisson(3 * fit, 0, 23, calls_left=3))
    assert good_rate([each for each in results if not each.call.calls_left], 3, 23) >= 0.85 * fit


@pytest.mark.parametrize("senders", [None, clients(1), clients(40)], ids=["new", "one", "forty"])
def test_clients_that_look_alike_fill_the_capacity(simulate, senders):
    assert good_rate(simulate("counted", poisson(240, 0, 8, senders)), 2, 8) >= 0.95 * 80


def most_at_once(results):
    spans = [(each.ended - each.call.seconds, each.ended) for each in results if each.is_served]
    return max(sum(start <= at < end - 1e-6 for start, end in spans) for at, _ in spans)


def test_slow_heavy_client_holds_at_most_half_of_the_workers(simulate):
    results = simulate("counted", poisson(10, 0, END, REGULARS) + FLOODS["few but slow"](80))
    assert 1 <= most_at_once(settled(results, HEAVY)) <= 2


@pytest.mark.parametrize(
    ("others", "rules"),
    [
        ([], []),
        (poisson(1.5, 0, END, REGULARS[:4], seconds=0.002), []),
        (poisson(10, 0, END, REGULARS), [Rule("patient", path="/slow", max_wait=2)]),
    ],
    ids=["alone", "beside probes", "within its max_wait"],
)
def test_slow_client_may_otherwise_have_them_all(simulate, others, rules):
    slow = poisson(8, FLOOD, END, HEAVY[:1], seconds=1, path="/slow")
    assert most_at_once(settled(simulate("counted", others + slow, *rules), HEAVY)) == 4


def test_slow_client_keeps_a_lone_worker_that_others_hardly_use(make_guard, clock):
    server = Prefork(clock, [make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))])
    slow = poisson(8, 0, END, HEAVY[:1], seconds=0.3)
    results = server.run(slow + poisson(2, 0, END, REGULARS))
    assert sum(each.is_served for each in settled(results, HEAVY)) * 0.3 > (END - SETTLED) / 2


def test_long_polls_on_a_loop_hold_no_worker(make_guard, clock):
    guard = make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))
    server, polls = EventLoop(clock, guard, (0, 0, 0)), []
    for second in range(20):
        server.at(second, lambda: polls.append(server.admit(server.adapter, Call(0, HEAVY[0]))))
    assert share(server.run(poisson(5, 0, 20, REGULARS, seconds=0.001))) == 1
    assert [permit.refusal for permit in polls] == [None] * 20


def test_requests_of_a_killed_worker_stop_counting_against_their_client(make_guard, clock):
    def served(calls):
        others = poisson(5, 0, 70, REGULARS)
        return [each.is_served for each in server.run(others + calls) if each.call in calls]

    overload = Overload(MAX_WAIT, sampler=lambda: (0, 0))
    server = Prefork(clock, [make_guard(overload=overload)])
    never_ended = [server.admit(server.idle[0], Call(0, HEAVY[0])) for _ in range(2)]
    assert served([Call(5, HEAVY[0]), Call(68, HEAVY[0])]) == [False, True]
    assert [permit.refusal for permit in never_ended] == [None, None]


def test_slow_callable_does_not_erase_its_clients_running_requests(make_guard, clock):
    def look_up(_):
        server.move_to(2)
        never_ended.extend(server.admit(server.idle[0], Call(2, HEAVY[0])) for _ in range(2))
        return "10/second"

    overload, never_ended = Overload(MAX_WAIT, sampler=lambda: (0, 0)), []
    guard = make_guard(Rule("plan", path="/plan", rate=look_up), overload=overload)
    server, later = Prefork(clock, [guard]), Call(7, HEAVY[0])
    server.admit(server.idle[0], Call(0, HEAVY[0], path="/plan")).finish(200, None, True)
    results = server.run([later, *poisson(5, 2, 8, REGULARS)])
    assert [permit.refusal for permit in never_ended] == [None, None]
    assert [each.is_served for each in results if each.call is later] == [False]


def test_slow_callable_does_not_erase_the_hosts_demand(make_guard, clock, state_dir):
    def look_up(_):
        server.run([], until=server.now + 2)  # the other workers carry on
        return "normal"

    rule = Rule("plan", path="/plan", priority=look_up)
    overload = Overload(MAX_WAIT, sampler=lambda: (0, 0))
    guards = [make_guard(rule, overload=overload, state_dir=state_dir) for _ in range(4)]
    server = Prefork(clock, guards)
    results = server.run([*poisson(400, 0, 6), Call(2, HEAVY[0], path="/plan")])
    waits = [each.waited for each in results if each.is_served and each.call.came > 2]
    assert max(waits) < 0.8 * MAX_WAIT


def test_one_request_that_held_the_loop_does_not_mark_its_client(make_guard, clock):
    guard = make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))
    server, polls = EventLoop(clock, guard, (0, 0, 0)), []
    for second in range(5, 15):
        server.at(second, lambda: polls.append(server.admit(server.adapter, Call(0, HEAVY[0]))))
    cold_start = [Call(1, HEAVY[0], 0.4), Call(2, HEAVY[0], 0.001)]
    server.run(cold_start + poisson(5, 0, 15, REGULARS, seconds=0.001))
    assert [permit.refusal for permit in polls] == [None] * 10


def test_client_that_was_slow_is_not_kept_from_a_lone_worker_for_ever(make_guard, clock):
    server = Prefork(clock, [make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))])
    slow = poisson(8, 1, 3, HEAVY[:1], seconds=1)
    quick = [Call(3 + each / 5, HEAVY[0], 0.001) for each in range(600)]
    results = server.run(poisson(2, 0, 123, REGULARS, seconds=0.001) + slow + quick)
    assert all(each.is_served for each in results if each.call in quick[-100:])
