"""Every call ends, with its own reply or none, and nothing holds up the other calls."""

import logging
import threading
import time
from types import SimpleNamespace

import pytest
import redis

from pyguard._redis import link, store
from pyguard._redis.client import Client
from pyguard._redis.settings import parse_deployment
from pyguard._redis.wire import HOSTS, Wire
from tests.redis.hosts import connect, link_of, make_host, served, state, wait_for_redis
from tests.support.redis import cluster
from tests.support.waiting import wait_until

__all__ = ["make_host"]


def router_of(guard):
    return guard._parts.store._own_session().router


def send_count(router, server, replies):
    """Return once the reply, which is 1, has arrived. The caller holds the router's lock."""
    router.send(HOSTS.call([b"count"], [b"host"], replies.append))
    wait_until(lambda: server.command("ZCARD", "count"))
    server.command("PING")


def test_replies_before_junk_reach_their_calls(redis_server, make_host):
    connect(guard := make_host(redis_server.url))
    router, replies = router_of(guard), []
    with router.lock:
        send_count(router, redis_server, replies)
        link_of(guard)._wire.socket.sendall(b"PUBLISH nobody listens\r\nSET sent junk\r\n")
        wait_until(lambda: redis_server.command("GET", "sent"))
        redis_server.command("PING")
        router.catch_up(lambda: replies)
    assert replies == [b"1"]
    wait_for_redis(guard)
    assert served(guard, make_host(redis_server.url)) == 3


def test_redirect_that_address_remap_cannot_follow_is_an_outage(make_host):
    with cluster(size=2) as group:
        known = {node.address: node.address for node in group.nodes}
        client = redis.RedisCluster(*group.nodes[0].address, address_remap=lambda at: known[at])
        limiter = (guard := make_host(client)).limiter("ten", "10/day")
        assert limiter.allow("key")
        wait_until(lambda: router_of(guard).is_connected)
        [(source, key)] = [(node, key) for node in group.nodes for key in node.bucket_keys()]
        [target] = [node for node in group.nodes if node is not source]
        group.begin_move(key, source, target)
        del known[target.address]
        assert limiter.check("key").remaining == 8
        assert (state(guard)["timeouts"], state(guard)["outages"]) == (0, 1)
        client.close()


def test_lost_descriptor_with_no_thread_to_be_had(redis_server, make_host, monkeypatch):
    connect(guard := make_host(redis_server.url))

    def spawn(*_):
        raise RuntimeError("can't start new thread")

    with router_of(guard).lock:
        monkeypatch.setattr(router_of(guard), "spawn", spawn)
        link_of(guard)._wire.socket._identity = None  # as if its number were another file's
        link_of(guard).receive()
    assert served(guard, make_host(redis_server.url)) == 3


def test_child_does_not_catch_up_on_its_parents_replies(redis_server, make_host, workers):
    connect(guard := make_host(redis_server.url))
    router, replies = router_of(guard), []
    with router.lock:
        send_count(router, redis_server, replies)
        workers.run(lambda: router.catch_up(lambda: replies))
        router.catch_up(lambda: replies)
    assert replies == [b"1"]


def test_child_does_not_go_on_with_its_parents_connecting(redis_server, workers):
    connection = Client(parse_deployment(redis_server.url), 20).topology.connect(None)

    def go_on():
        with pytest.raises(ConnectionResetError):
            wire.exchange([HOSTS.call([b"count"], [b"child"])], 20)
        with pytest.raises(ConnectionResetError):
            wire.socket.recv(1)

    wire, call = Wire(connection), HOSTS.call([b"count"], [b"parent"])
    workers.run(go_on)
    assert wire.exchange([call], 20) == {call: b"1"}
    connection.disconnect()


def test_machine_that_stood_still_listens_once_more(redis_server, make_host, monkeypatch):
    connect(guard := make_host(redis_server.url))
    router, its_link, replies = router_of(guard), link_of(guard), []
    with router.lock, monkeypatch.context() as patch:
        wire = its_link._wire
        redis_server.freeze()
        router.send(HOSTS.call([b"count"], [b"host"], replies.append))
        patch.setattr(link, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
        patch.setattr(its_link, "_reader", link._THREAD)
        assert its_link._check_silence(wire)
        redis_server.thaw()
        wait_until(lambda: router.catch_up(lambda: replies) or replies)
    assert (replies, state(guard)["outages"]) == ([b"1"], 0)


@pytest.mark.parametrize("words", ["Redis is unavailable", "Redis is back"])
def test_log_handler_that_blocks_holds_up_no_call(redis_server, make_host, words):
    connect(guard := make_host(redis_server.url))
    is_logging, may_go_on = threading.Event(), threading.Event()

    def blocking(record):
        if words in record.getMessage():
            is_logging.set()
            may_go_on.wait()
        return True

    logging.getLogger("pyguard").addFilter(blocking)
    try:
        redis_server.stop()
        wait_until(lambda: state(guard)["in_outage"])
        redis_server.start()
        assert is_logging.wait(20)
        assert router_of(guard).lock.acquire(timeout=20)
        router_of(guard).lock.release()
    finally:
        may_go_on.set()
        logging.getLogger("pyguard").removeFilter(blocking)


def test_collector_may_run_in_a_thread_that_is_inside_an_event(redis_server, make_host):
    connect(guard := make_host(redis_server.url))
    router, is_spawned, is_done = router_of(guard), threading.Event(), threading.Event()

    def collect():
        is_spawned.wait()
        with router.closed._cond:
            store._close_all(guard._parts.store._sessions)
        is_done.set()

    router.spawn(collect, is_done.is_set)
    is_spawned.set()
    assert is_done.wait(20)
    wait_until(router.is_over)
