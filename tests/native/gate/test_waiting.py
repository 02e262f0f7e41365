"""Requests that wait for a token or a slot."""

import pytest

from pyguard import Rule
from pyguard._runtime import waiting
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until


@pytest.fixture
def queue_up(monkeypatch):
    """Starts a request, and returns once it has begun to wait."""
    naps, take_turn = {}, waiting._take_turn

    def spy(permit, *args, **options):
        call, sleeps = permit.request.raw["test.call"], take_turn(permit, *args, **options)
        try:
            for seconds in sleeps:
                naps[call] = naps.get(call, 0) + 1
                yield seconds
        finally:
            sleeps.close()

    monkeypatch.setattr(waiting, "_take_turn", spy)

    def start(client, *args, **request):
        call = client.start(*args, **request)
        wait_until(lambda: call in naps or call.answer.done() or call.raw)
        assert call in naps, "it did not wait"
        return call

    start.naps = naps
    return start


def assert_run_in_turn(calls):
    for position, call in enumerate(calls):
        wait_until(lambda rest=calls[position:]: any(each.raw for each in rest))
        assert [n for n, each in enumerate(calls) if each.raw] == [*range(position + 1)]
        assert call.finish().status == 200


def test_tokens_go_in_arrival_order(serve, clock, queue_up):
    client = serve(Rule("a", rate="1/minute", wait="3m", queue=9))
    client.get()
    calls = [queue_up(client) for _ in range(3)]
    assert client.get().headers["Retry-After"] == "240"
    for position, call in enumerate(calls):
        assert not any(each.raw for each in calls[position:])
        clock.advance(60)
        assert call.finish().status == 200


def test_slots_go_in_arrival_order(serve, queue_up):
    client = serve(Rule("a", concurrency=1, wait="1h", queue=9))
    assert_run_in_turn([client.start().admitted(), *[queue_up(client) for _ in range(5)]])


def test_waiter_keeps_its_turn_when_it_needs_the_slots_of_two_rules(serve, queue_up):
    a, b = (Rule(n, path=[f"/{n}", "/both"], concurrency=1, wait="1h", queue=9) for n in "ab")
    client = serve(a, b, clock=None)
    holds_b, wants_b = client.start("/b").admitted(), queue_up(client, "/b")
    early = [queue_up(client, "/both") for _ in range(2)]
    holds_a = client.start("/a").admitted()
    late = [queue_up(client, "/both") for _ in range(2)]
    holds_b.finish()
    wants_b.finish()
    wait_until(lambda: all(queue_up.naps[call] > 1 for call in early))  # they have changed lines
    holds_a.finish()
    assert_run_in_turn(early + late)


def test_waiter_for_one_key_holds_up_no_other(serve, queue_up):
    client = serve(Rule("a", concurrency=2, concurrency_per_key=1, wait="1h"))
    client.start().admitted()
    queue_up(client)
    assert client.get(peer="192.0.2.1").status == 200


@pytest.mark.parametrize(("limit", "status"), [({"rate": "1/m"}, 429), ({"concurrency": 1}, 503)])
@pytest.mark.parametrize("queue", [None, 0, 3])
def test_queue_is_bounded(serve, queue_up, clock, limit, status, queue):
    client = serve(Rule("a", wait="3h", queue=queue, **limit))
    client.start().admitted()
    default = 1 if isinstance(client, WSGIClient) else 100
    for _ in range(default if queue is None else queue):
        queue_up(client)
    assert client.get().status == status
    clock.advance("3h")


def test_waiter_that_runs_out_of_time_keeps_no_token_or_place(serve, clock, queue_up):
    client = serve(Rule("slot", concurrency=1, wait=5, queue=1), Rule("rate", rate="2/day"))
    holder = client.start().admitted()
    for _ in range(3):
        call = queue_up(client)
        clock.advance(5)
        assert call.finish().status == 503
    holder.finish()
    assert client.statuses(2) == [200, 429]


def test_wait_covers_the_token_and_the_slot_together(serve, clock, queue_up):
    client = serve(Rule("a", rate="1/minute", concurrency=1, wait=90))
    client.start().admitted()
    call = queue_up(client)
    clock.advance(90)
    assert call.finish().status == 503


def test_one_rules_wait_does_not_extend_to_another(serve):
    client = serve(Rule("a", rate="1/minute", wait="1h"), Rule("b", rate="1/second"))
    assert client.statuses(2) == [200, 429]


def test_breaker_that_opens_meanwhile_refuses_the_waiter(serve, queue_up):
    client = serve(Rule("a", concurrency=1, wait="1h", breaker={"min_calls": 1}))
    holder, call = client.start().admitted(), queue_up(client)
    holder.finish(500)
    assert call.finish().status == 503


def test_closing_the_guard_strands_no_waiter(serve, queue_up):
    client = serve(Rule("a", concurrency=1, wait="1h"))
    holder, call = client.start().admitted(), queue_up(client)
    client.guard.close()
    assert [holder.finish().status, call.finish().status] == [200, 200]


def test_waiting_on_the_real_clock(serve, queue_up):
    client = serve(Rule("a", concurrency=1, wait="1h", queue=9), clock=None)
    assert_run_in_turn([client.start().admitted(), *[queue_up(client) for _ in range(3)]])
    client = serve(Rule("b", rate="50/second", burst=1, wait=1), name="other", clock=None)
    assert client.statuses(3) == [200] * 3
