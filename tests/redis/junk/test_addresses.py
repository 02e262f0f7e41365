"""Whatever a node or a sentinel says about where keys are, a call ends well or in a failure."""

import socket
from contextlib import closing, suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pyguard._redis.client import FAILURES, Client
from pyguard._redis.settings import parse_deployment
from pyguard._redis.wire import HOSTS
from tests.redis.junk.impostor import impostor_of
from tests.redis.junk.strategies import NUMBERS, VALUES, Instead, few
from tests.support.redis import HOST

NAMES = st.sampled_from([HOST, "", "?", "::1", "a..b", "a" * 64, "é", "\0"])
SLOTS = st.sampled_from([0, 1, 8000, 16383, 16384, 20_000, -1, -2, 2**62])
NODES = st.tuples(NAMES.map(str.encode) | VALUES, SLOTS | NUMBERS | VALUES).map(list)
RANGES = st.builds(lambda *ends, nodes: [*ends, *nodes], SLOTS, SLOTS, nodes=st.lists(NODES))
LAST_KEY = b"39296"  # in the last slot
NODE = [HOST.encode(), 1]


@pytest.fixture
def honest(impostor, redis_server, monkeypatch):
    """A second server. No address but those of the test's servers is looked up, or connected to."""

    def look_up_own(host, port, *args):
        host.encode("idna")  # as the real one does first
        if host != HOST or port not in (impostor.port, honest.port, redis_server.port):
            raise socket.gaierror("not one of the test's servers")
        return look_up(host, port, *args)

    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up_own)
    with impostor_of(redis_server) as honest:
        honest.answers[b"CLUSTER"] = [[0, 16383, [HOST.encode(), honest.port]]]
        honest.answers[b"SENTINEL"] = [HOST.encode(), b"%d" % honest.port]
        yield honest


def client_of(url):
    return closing(Client(parse_deployment(url), 20))


def count_hosts(client):
    return client.run(HOSTS, [LAST_KEY], [b"host"])


def assert_survives(url, impostor, honest, command, junk):
    impostor.answers[command] = junk
    with client_of(url) as client:
        client.topology.discover()  # from the second server, if the first makes no sense
        client.topology.address_of(LAST_KEY)
        with suppress(*FAILURES):
            count_hosts(client)
        impostor.answers[command] = honest.answers[command]
        assert count_hosts(client) == b"1"


@few
@given(junk=VALUES | st.lists(RANGES | st.just([0, 16383, NODE]), max_size=3))
@example(junk="+OK")
@example(junk=[[0, 16383, NODE], [1, -2, NODE]])
@example(junk=[[0, 2**62, NODE]])
@example(junk=[[0, 16383, [b"a..b", 1]]])
def test_junk_for_a_clusters_slots(impostor, honest, junk):
    url = f"redis+cluster://{HOST}:{impostor.port},{HOST}:{honest.port}"
    assert_survives(url, impostor, honest, b"CLUSTER", junk)


@few
@given(junk=VALUES | NODES)
@example(junk="+OK")
def test_junk_for_a_sentinels_primary(impostor, honest, junk):
    url = f"redis+sentinel://{HOST}:{impostor.port},{HOST}:{honest.port}/main"
    assert_survives(url, impostor, honest, b"SENTINEL", junk)


def test_watch_passes_over_a_sentinel_that_talks_junk(impostor, honest):
    impostor.answers[b"SENTINEL"] = "+OK"
    url = f"redis+sentinel://{HOST}:{impostor.port},{HOST}:{honest.port}/main"
    with client_of(url) as client, closing(client.topology.watch()) as has_moved:
        assert not next(has_moved)
        client.topology.discover()
        honest.answers[b"SENTINEL"] = NODE
        assert next(has_moved)


@few
@given(
    redirect=st.builds(
        "-{} {} {}:{}".format, st.sampled_from(["MOVED", "ASK"]), SLOTS, NAMES, SLOTS | NAMES
    )
)
@example(redirect="-MOVED 1 a..b:1")
def test_junk_in_a_redirect(impostor, honest, redirect):
    impostor.lies_to(HOSTS).append(Instead(redirect))
    with client_of(impostor.url) as client:
        with pytest.raises(FAILURES):
            count_hosts(client)
        assert count_hosts(client) == b"1"
