"""More upstreams than there are records for: the least used is evicted."""

import gc
import inspect
import sys

import httpx
import pytest

from pyguard import Breaker, BreakerOpen
from pyguard.clients.httpx import GuardedTransport

MAX_RECORDS = 500


def answer(request):
    status = 500 if request.url.host.startswith("sick") else 200
    return httpx.Response(status, stream=httpx.ByteStream(b""))


def connect(guard, min_calls=2):
    transport = GuardedTransport(guard, httpx.MockTransport(answer), min_calls=min_calls)
    return httpx.Client(transport=transport)


@pytest.fixture
def guard(make_guard, state_dir):
    return make_guard(state_dir=state_dir)


@pytest.fixture
def client(guard):
    with connect(guard) as client:
        yield client


@pytest.fixture
def flood(client, clock):
    def call_each_once(count, prefix="host"):
        for number in range(count):
            client.get(f"http://{prefix}{number}.test")
            clock.advance(0.001)

    return call_each_once


def served(guard):
    found = guard.stats()["breakers"].items()
    return {name[7:].removesuffix(".test:80"): entry["served"] for name, entry in found}


def assert_opens(client, url):
    assert [client.get(url).status_code for _ in range(2)] == [500, 500]
    with pytest.raises(BreakerOpen):
        client.get(url)


@pytest.mark.parametrize("others", [100, MAX_RECORDS + 10])
def test_newcomer_gets_a_breaker(client, flood, others):
    flood(others)
    assert_opens(client, "http://sick.test")


def test_new_upstream_takes_a_record_from_an_idle_worker(guard, client, flood, workers):
    workers.hold(lambda: flood(MAX_RECORDS))
    assert_opens(client, "http://sick.test")
    assert len(served(guard)) == MAX_RECORDS


def test_flood_evicts_only_its_own_and_memory_stays_bounded(guard, client, flood, workers):
    guard.breaker("http://named.test:80")
    workers.hold(lambda: guard.breaker("http://elsewhere.test:80"))
    assert_opens(client, "http://sick.test")
    for _ in range(10):
        client.get("http://busy.test")
    with client.stream("GET", "http://streaming.test"):
        flood(2 * MAX_RECORDS)
    kept = served(guard)
    assert {name: kept[name] for name in kept if not name.startswith("host")} == {
        "named": 0,
        "elsewhere": 0,
        "sick": 2,
        "busy": 10,
        "streaming": 1,
    }
    assert "host0" not in kept
    assert f"host{2 * MAX_RECORDS - 1}" in kept
    assert len(kept) <= MAX_RECORDS + 2
    mine = [each for each in gc.get_objects() if type(each) is Breaker and "host" in each.name]
    assert (
        len([each for each in mine if each._force.__self__ is guard._parts.publisher])
        <= MAX_RECORDS
    )


def test_upstream_that_was_busy_long_ago_is_evicted(guard, client, flood, clock):
    for _ in range(10):
        client.get("http://busy.test")
    clock.advance(3600)
    flood(MAX_RECORDS)
    assert "busy" not in served(guard)
    assert f"host{MAX_RECORDS - 1}" in served(guard)


def test_override_survives_its_upstreams_eviction(guard, client, flood, clock, workers):
    client.get("http://forced.test")
    workers.run(lambda: guard.breaker("http://forced.test:80").force("open"))
    for _ in range(2):
        with pytest.raises(BreakerOpen):
            client.get("http://forced.test")
        clock.advance(3600)
        flood(MAX_RECORDS)
        assert "forced" not in served(guard)


def test_naming_an_upstream_that_has_been_called_keeps_its_settings(guard, client):
    client.get("http://sick.test")
    with guard.breaker("http://sick.test:80").permit() as permit:
        permit.fail()
    with pytest.raises(BreakerOpen):
        client.get("http://sick.test")


def test_clients_settings_fill_in_those_published_before_its_first_call(guard, client):
    guard.publish('[breakers."http://sick.test:80"]\nconcurrency = 5')
    assert_opens(client, "http://sick.test")


def test_clients_with_different_settings_may_make_their_first_calls_at_once(guard, client):
    guard.breaker("http://sick.test:80")

    def overtake(frame, event, _):  # as another thread would, once the slow one is in the breaker
        if frame.f_code.co_filename == inspect.getfile(Breaker):
            sys.setprofile(before)
            client.get("http://sick.test")

    before = sys.getprofile()
    with connect(guard, min_calls=50) as slow:
        sys.setprofile(overtake)
        try:
            assert slow.get("http://sick.test").status_code == 500
        finally:
            sys.setprofile(before)
    assert guard.breaker("http://sick.test:80").state == "open"


def test_call_goes_through_while_every_other_breaker_is_open(guard, client, flood, clock, caplog):
    for _ in range(2):
        flood(MAX_RECORDS, "sick")
    assert [client.get("http://sick.test").status_code for _ in range(3)] == [500] * 3
    assert caplog.text.count("too many upstreams") == 1
    clock.advance(600)
    assert_opens(client, "http://sick.test")


def test_only_busy_upstreams_among_many_cost_a_write_of_the_manifest(guard, client, flood):
    flood(100)
    for name, calls in [("seldom", 3), ("busy", 101)]:
        for _ in range(calls):
            client.get(f"http://{name}.test")
    noted = guard._parts.manifest.read()["breakers"]
    assert ("http://seldom.test:80" in noted, "http://busy.test:80" in noted) == (False, True)
