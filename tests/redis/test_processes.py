"""Threads, forks and greenlets."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pyguard import Guard
from pyguard._redis import store
from tests.redis.hosts import connect, link_threads, links_through, logged, make_host, served, state
from tests.support.processes import fork_without_hooks, run_python
from tests.support.waiting import wait_until

__all__ = ["make_host"]


@pytest.mark.parametrize("how", ["closed", "collected", "closed in an outage"])
def test_threads_and_connections_end_with_the_guard(redis_sentinels, caplog, how):
    before = link_threads()
    guard = Guard("test", redis=redis_sentinels.url, redis_timeout=20, max_keys=100)
    connect(guard)
    wait_until(lambda: len(link_threads() - before) == 3)  # the link, upkeep, and the sentinel's
    threads = link_threads() - before
    if how == "closed in an outage":
        redis_sentinels.primary.stop()
        assert served(guard) == 3
    if how != "collected":
        guard.close()
    else:
        del guard
    wait_until(lambda: gc.collect() >= 0 and not threads & link_threads())
    wait_until(lambda: len(redis_sentinels.sentinel.client.client_list()) == 1)
    assert len(logged(caplog)) == (how == "closed in an outage")


def test_uwsgis_parent_keeps_no_thread_that_could_hang_its_workers(
    redis_server, make_host, workers, monkeypatch
):
    parent, before = os.getpid(), link_threads()
    monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(masterpid=lambda: parent))
    guard = make_host(redis_server.url)
    limiter, busy = guard.limiter("ten", "10/day"), guard.limiter("busy", "1000/second")
    assert limiter.allow("key")
    assert all(busy.allow() for _ in range(40))
    assert link_threads() <= before
    assert workers.run(lambda: limiter.check("key").remaining, fork=fork_without_hooks) == 8
    assert make_host(redis_server.url).limiter("ten", "10/day").check("key").remaining == 7
    assert state(guard)["outages"] == 0


def test_forked_worker_connects_anew(redis_proxy, make_host, workers):
    guard = make_host(redis_proxy.url)
    limiter = guard.limiter("ten", "10/day")
    assert limiter.allow("key")
    assert workers.run(lambda: limiter.check("key").remaining) == 8
    assert limiter.check("key").remaining == 7
    assert (links_through(redis_proxy), state(guard)["outages"]) == (2, 0)


@pytest.mark.parametrize("used_before_fork", [False, True])
def test_thread_may_call_while_another_is_starting_the_link(
    redis_proxy, make_host, workers, monkeypatch, used_before_fork
):
    guard = make_host(redis_proxy.url)
    limiter, topology_of, answers = guard.limiter("ten", "10/day"), store.topology_of, []
    if used_before_fork:
        connect(guard)

    def interrupted(*args):
        monkeypatch.setattr(store, "topology_of", topology_of)
        answers.append(ThreadPoolExecutor().submit(limiter.check, "key").result().remaining)
        return topology_of(*args)

    def worker():
        monkeypatch.setattr(store, "topology_of", interrupted)
        answers.append(limiter.check("key").remaining)
        return answers, state(guard)["outages"]

    assert workers.run(worker) == ([9, 8], 0)
    assert links_through(redis_proxy) == 1 + used_before_fork


@pytest.mark.parametrize("how", ["closes", "drops"])
def test_worker_that_releases_the_guard_leaves_its_parent_connected(redis_proxy, workers, how):
    guards = [Guard("test", redis=redis_proxy.url, redis_timeout=20, max_keys=100)]
    connect(*guards)
    served(*guards)

    def let_go():
        guards.pop().close() if how == "closes" else guards.clear()
        gc.collect()

    workers.run(let_go)
    with guards[0] as guard:
        assert served(guard) == 3
        assert (links_through(redis_proxy), state(guard)["outages"]) == (1, 0)


GEVENT = """
import gevent.monkey
if {patched}:
    gevent.monkey.patch_all()
import os, gevent, pyguard
guard = pyguard.Guard("test", redis={url!r}, redis_timeout=20, max_keys=100)
limiter = guard.limiter("twenty", "20/day")
"""


@pytest.mark.parametrize("patched", [False, True])
def test_greenlets_yield_while_they_wait_for_redis(redis_server, patched):
    redis_server.freeze()
    code = f"""
import signal
calls = [gevent.spawn(limiter.allow, "key") for _ in range(30)]
gevent.sleep(0)
early = sum(call.ready() for call in calls)
os.kill({redis_server.process.pid}, signal.SIGCONT)
print(early, sum(call.get() for call in calls))
"""
    done = run_python(GEVENT.format(patched=patched, url=redis_server.url) + code, "-P")
    assert (done.stdout, done.stderr) == ("0 20\n", "")


@pytest.mark.parametrize("child_calls", [False, True])
def test_greenlet_that_outlives_a_fork_leaves_the_connection_alone(redis_proxy, child_calls):
    code = f"""
limiter.allow("key")
if not (pid := os.fork()):
    if {child_calls}:
        limiter.peek("key")
    gevent.sleep(1)
    os._exit(0)
while not os.waitpid(pid, os.WNOHANG)[0]:
    assert limiter.peek("key").remaining == 19
print(guard.stats()["redis"]["outages"])
"""
    done = run_python(GEVENT.format(patched=True, url=redis_proxy.url) + code, "-P")
    assert (done.stdout, done.stderr) == ("0\n", "")
    assert links_through(redis_proxy) == 1 + child_calls


@pytest.mark.parametrize("patched_first", [False, True])
def test_tls_under_gevent_outlasts_a_full_socket(redis_tls, certificate, patched_first):
    query = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}"
    url = f"rediss://127.0.0.1:{redis_tls.spare_port}?{query}"
    code = f"""
import signal, socket
if not {patched_first}:  # as in a gevent worker of gunicorn --preload
    gevent.monkey.patch_all()
limiter.peek("key")
wire = guard._parts.store._own_session().router.link_for(b"")._wire
wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
os.kill({redis_tls.process.pid}, signal.SIGSTOP)
calls = [gevent.spawn(limiter.allow, "key") for _ in range(2000)]
while guard.stats()["redis"]["calls"] <= 2000:
    gevent.sleep(0.01)
assert wire._unsent
os.kill({redis_tls.process.pid}, signal.SIGCONT)
print(sum(call.get() for call in calls), guard.stats()["redis"]["outages"])
"""
    done = run_python(GEVENT.format(patched=patched_first, url=url) + code, "-P")
    assert done.stdout == "20 0\n", done.stderr
