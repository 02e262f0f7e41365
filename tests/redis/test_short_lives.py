"""Workers that end, jobs that make one call, and hosts that fall idle; with the default timeout."""

import gc
import threading
import time
from collections import Counter

import pytest

from pyguard import Guard
from pyguard._redis.link import SILENT_SECONDS
from pyguard._runtime import activity
from tests.redis.fleet import (
    admitted,
    assert_exact,
    assert_spent,
    join,
    script_calls,
    spent,
    take_turns,
    wait_until_answered,
)
from tests.redis.hosts import link_threads, state
from tests.support.processes import forking, run_python
from tests.support.redis import HOST, RedisServer, cluster
from tests.support.servers import serve
from tests.support.waiting import wait_until

__all__ = ["join"]

JOB = """
import atexit, time
atexit.register(lambda: print(time.monotonic() - began))  # after pyguard's own hook
from pyguard import Guard

guard = Guard("jobs", redis={url!r}, state_dir={directory!r}, max_keys=100)
began = time.monotonic()
sms = guard.limiter("sms", {rate!r}, exact={exact})
print({work})
"""


def upkeep_of(guard):
    return guard._parts.store._own_session().upkeep


@pytest.fixture
def run_jobs(tmp_path):
    """Run one-shot jobs, each a host of its own. Returns how many were admitted, and missed.

    A job has missed Redis only if it logged so, or waited as long as a silent server is given.
    """

    def run(count, url, rate, exact=True, work='sms.allow("ann")'):
        passed = missed = 0
        for number in range(count):
            directory = str(tmp_path / f"job{number}")
            job = JOB.format(url=url, directory=directory, rate=rate, exact=exact, work=work)
            done = run_python(job)
            assert "Traceback" not in done.stderr
            is_admitted, seconds = done.stdout.split()
            passed += is_admitted == "True"
            missed += float(seconds) >= SILENT_SECONDS or "unavailable" in done.stderr
        return passed, missed

    return run


def test_first_call_of_a_job_waits_to_connect(run_jobs):
    with RedisServer("requirepass pw", password="pw") as server:
        server.proxy.round_trip = 0.04  # and connecting takes five
        passed, missed = run_jobs(4, f"redis://:pw@{HOST}:{server.proxy.port}/1", "2/hour")
    assert 2 <= passed <= 2 + missed


def test_first_call_of_a_job_waits_for_a_tls_cluster(run_jobs, certificate, join):
    files = [f"tls-{kind}-file {certificate}" for kind in ("cert", "key", "ca-cert")]
    with cluster("tls-port {spare_port}", "cluster-announce-port {spare_port}", *files) as group:
        url = f"rediss+cluster://{HOST}:{group.nodes[0].spare_port}"
        url += f"?ssl_ca_certs={certificate}&ssl_certfile={certificate}"
        join(url)
        passed, missed = run_jobs(4, url, "2/hour")
        assert 2 <= passed <= 2 + missed
        assert spent(group.nodes, "sms") >= 2 - missed


@pytest.mark.parametrize("first", ["True", 'guard.limiter("other", "9/day").allow()'])
def test_inexact_jobs_are_limited(redis_server, run_jobs, state_dir, first):
    with Guard("jobs", redis=redis_server.url, redis_timeout=20, state_dir=state_dir) as guard:
        assert guard.limiter("sms", "100/day").allow("ann", cost=99)
    work = f'{first} and sms.allow("ann")'
    passed, missed = run_jobs(3, redis_server.url, "100/day", exact=False, work=work)
    assert 1 <= passed <= 1 + missed


def test_job_sends_its_inexact_debits_as_it_exits(redis_server, redis_proxy, run_jobs):
    redis_proxy.round_trip = 0.02
    work = 'all(sms.allow("ann") for _ in range(4))'  # only the first asks
    passed, missed = run_jobs(3, redis_proxy.url, "100/day", exact=False, work=work)
    wait_until(lambda: not redis_proxy.open_connections)
    assert passed == 3
    assert 4 * (3 - missed) <= spent([redis_server], "sms") <= 12


def test_closing_sends_the_debits_that_wait_behind_a_batch(redis_server, redis_proxy, make_guard):
    guard = make_guard(redis=redis_proxy.url, redis_timeout=20, clock=None)
    limiter, upkeep = guard.limiter("l", "100/day", exact=False), upkeep_of(guard)
    assert limiter.allow("ann")  # a first call asks
    redis_proxy.hold_replies = True
    assert limiter.allow("ann")
    wait_until(lambda: spent([redis_server], "l") == 2)
    assert all(limiter.allow("ann") for _ in range(4))
    threading.Timer(0.1, redis_proxy.release).start()
    upkeep.drain(20)  # as `close` does, but with time for a busy machine
    assert spent([redis_server], "l") == 6


def test_guard_that_is_dropped_in_an_outage_ends_its_threads(redis_server, state_dir, monkeypatch):
    monkeypatch.setattr("pyguard._redis.upkeep._KEPT_SECONDS", 0.1)
    redis_server.stop()
    others = link_threads()
    guard = Guard("test", redis=redis_server.url, state_dir=state_dir, max_keys=100)
    assert guard.limiter("l", "100/day").allow()
    threads = link_threads() - others
    assert threads
    del guard
    wait_until(lambda: gc.collect() >= 0 and not threads & link_threads())


def test_job_is_answered_when_redis_is_away(redis_server, run_jobs):
    redis_server.stop()
    assert run_jobs(1, redis_server.url, "2/hour") == (1, 1)


@pytest.mark.parametrize("exact", [True, False])
def test_debits_of_a_worker_that_is_killed_in_an_outage_are_sent_by_another(
    redis_server, redis_proxy, make_guard, workers, exact
):
    def spend():
        guard = Guard("test", redis=redis_proxy.url, max_keys=1000)
        wait_until_answered(guard)
        is_answered.set()
        redis_proxy_cut.wait()
        wait_until(lambda: guard.limiter("warm", "1/day").peek() and state(guard)["in_outage"])
        assert all(guard.limiter("l", "100/day", exact=exact).allow("ann") for _ in range(7))

    is_answered, redis_proxy_cut = forking.Event(), forking.Event()
    heir = make_guard(redis=redis_proxy.url, clock=None)
    worker = workers.start(spend)
    wait_until(is_answered.is_set)
    redis_proxy.cut()
    redis_proxy_cut.set()
    worker.result()
    redis_proxy.restore()
    wait_until_answered(heir)
    assert_spent([redis_server], [heir], l=7)


def test_debits_behind_a_killed_workers_batch_are_sent_by_another(
    redis_server, redis_proxy, make_guard, workers
):
    def spend():
        limiter = heir.limiter("l", "100/day", exact=False)
        assert limiter.allow("bob")  # a first call asks
        is_held.wait()
        assert limiter.allow("ann")
        has_landed.wait()
        assert all(limiter.allow("ann") for _ in range(4))

    is_held, has_landed = forking.Event(), forking.Event()
    heir = make_guard(redis=redis_proxy.url, redis_timeout=20, clock=None)
    worker = workers.start(spend)
    wait_until(lambda: heir.stats()["limiters"].get("l", {}).get("served"))
    redis_proxy.hold_replies = True
    is_held.set()
    wait_until(lambda: spent([redis_server], "l") == 2)
    has_landed.set()
    worker.result()
    redis_proxy.release()
    wait_until_answered(heir)
    assert_spent([redis_server], [heir], l=6)


def test_recycled_workers_lose_no_debit(redis_server, redis_proxy, tmp_path):
    redis_proxy.round_trip = 0.02
    env, options = {"REDIS_URL": redis_proxy.url}, ["--max-requests", 3]
    app = "tests.redis.starting:app"
    with serve("gunicorn-preload", app, tmp_path, workers=2, env=env, options=options) as server:
        statuses = Counter(server.get("/inexact").status for _ in range(20))
        assert statuses == {200: 20}
        wait_until(lambda: spent([redis_server], "inexact") >= 20)
        assert "Traceback" not in server.log
    wait_until(lambda: not redis_proxy.open_connections)
    assert spent([redis_server], "inexact") == 20


def test_after_a_flush_the_fleet_shares_a_full_bucket(redis_server, redis_proxy, join):
    redis_proxy.round_trip = 0.002
    hosts = [join(redis_proxy.url) for _ in range(2)]

    def allow(host):
        return host.limiter("l", "6/day").allow("ann")

    before = take_turns(hosts, allow, 2)
    assert_spent([redis_server], [], l=admitted(before))
    redis_server.client.flushall()
    redis_server.command("SCRIPT", "FLUSH")
    verdicts = take_turns(hosts, allow, 5)
    if not any(each.has_missed for each in verdicts):  # the hosts' copies know of no flush
        assert admitted(verdicts) == 6
    assert_spent([redis_server], hosts, l=admitted(verdicts))


def test_idle_host_makes_no_call_and_is_exact_at_its_next_request(redis_server, join, monkeypatch):
    def is_quiet():
        calls = script_calls(redis_server)
        time.sleep(0.6)  # three heartbeats of each
        return script_calls(redis_server) == calls

    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    hosts = [join(redis_server.url) for _ in range(2)]
    wait_until(lambda: all(host._parts.store._own_session().router.is_idle for host in hosts))
    wait_until(is_quiet)  # calls may still be on their way
    redis_server.command("CLIENT", "KILL", "TYPE", "normal")  # as its `timeout` does
    assert_exact(take_turns(hosts, lambda host: host.limiter("l", "3/day").allow(), 3), 3)
