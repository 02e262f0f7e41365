"""``concurrency="auto"`` as a setting, and together with slots, waiting and forks."""

import os

import pytest

from pyguard import ConfigError, Rule
from tests.support.clients import ASGIClient, WSGIClient
from tests.support.waiting import wait_until


@pytest.fixture(params=[WSGIClient, ASGIClient], ids=["wsgi", "asgi"])
def serve(request, make_guard):
    clients = []

    def make(*others, **settings):
        guard = make_guard(Rule("pool", concurrency="auto", **settings), *others)
        clients.append(request.param(guard))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


def auto(client):
    return client.guard.stats()["rules"]["pool"]["auto"]


def overload(client, clock):
    """Serve a crowd one at a time until there is a limit. Return the calls that fill it."""
    calls = [client.start().admitted() for _ in range(40)]
    while auto(client)["limit"] is None or len(calls) > auto(client)["limit"]:
        clock.advance(0.03)
        calls.pop(0).finish()
    return calls


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": "automatic"}, 'concurrency "automatic": .*, or "auto"'),
        ({"concurrency_per_key": "auto"}, "whole number"),
        ({"concurrency": "auto", "shadow": True}, "a shadow rule cannot"),
    ],
)
def test_bad_settings_name_the_cause(settings, message):
    with pytest.raises(ConfigError, match=message):
        Rule("pool", **settings)


def test_there_is_no_limit_at_first(serve):
    client = serve()
    for _ in range(30):
        client.start().admitted()
    assert auto(client) == {"limit": None, "in_flight": 30, "baseline": 0}


def test_request_over_the_limit_gets_a_503_until_a_slot_is_free(serve, clock):
    client = serve()
    calls = overload(client, clock)
    assert client.get().status == 503
    calls[0].finish()
    assert client.get().status == 200


def test_reset_by_any_worker_clears_what_was_learnt(make_guard, clock, state_dir):
    client = WSGIClient(make_guard(Rule("pool", concurrency="auto"), state_dir=state_dir))
    other = make_guard(state_dir=state_dir)
    calls = overload(client, clock)
    other.reset()
    assert auto(client) == {"limit": None, "in_flight": len(calls), "baseline": 0}
    for call in calls:
        call.finish()
    other.reset()
    assert len(overload(client, clock)) == len(calls)
    assert client.get().status == 503
    other.reset()
    assert client.get().status == 200
    client.close()


def test_request_may_wait_for_a_slot(serve, clock):
    client = serve(wait="1h", queue=1)
    calls = overload(client, clock)
    pair = [client.start(), client.start()]
    wait_until(lambda: any(call.answer.done() for call in pair))
    refused, waiter = sorted(pair, key=lambda call: not call.answer.done())
    assert (refused.answer.result().status, waiter.raw) == (503, None)
    for call in calls:  # refusals have lowered the limit
        call.finish()
    assert waiter.admitted().finish().status == 200


def test_request_that_another_rule_refuses_teaches_it_nothing(serve, clock):
    client = serve(Rule("one", concurrency=1))
    call = client.start().admitted()
    assert client.statuses(20) == [503] * 20
    clock.advance(0.1)
    call.finish()
    assert auto(client) == {"limit": None, "in_flight": 0, "baseline": pytest.approx(0.1)}


def test_request_that_raises_is_no_longer_in_flight(serve):
    client = serve()
    with pytest.raises(KeyError):
        client.get(outcome=KeyError())
    assert auto(client)["in_flight"] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_process_has_slots_of_its_own(make_guard, clock):
    client = WSGIClient(make_guard(Rule("pool", concurrency="auto")))
    overload(client, clock)
    if (child := os.fork()) == 0:
        served = False
        try:
            served = client.get().status == 200 and auto(client)["in_flight"] == 0
        finally:
            os._exit(not served)
    assert os.waitpid(child, 0)[1] == 0
    assert client.get().status == 503
    client.close()
