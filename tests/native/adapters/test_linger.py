"""The thread that discards what refused clients send, and its limits."""

import os
import resource
import select
import socket

import pytest

from pyguard._native.adapters import linger
from tests.support.processes import run_python
from tests.support.waiting import wait_until

HOUR, PLENTY = 3600, 1 << 40
PRELUDE = """
import os, resource, select, socket
from pyguard._native.adapters import linger

def refused():
    client, server = socket.socketpair()
    client.settimeout(60)
    with server:
        linger.take_over(server.fileno(), 3600, 1 << 40)
    return client

def is_held(client):
    try:
        client.sendall(b"x")
    except ConnectionError:
        return False
    return True
"""


@pytest.fixture
def pair():
    client, server = socket.socketpair()
    client.settimeout(60)
    with client, server:
        yield client, server


def is_cut(client):
    try:
        client.sendall(b"x")
    except ConnectionError:
        return True
    return False


def run(code):
    result = run_python(f"{PRELUDE}\nif True:{code}")
    assert (result.returncode, result.stderr) == (0, "")


def test_server_sees_the_end_while_the_client_sends_on(pair):
    client, server = pair
    server.sendall(b"answer")
    linger.take_over(server.fileno(), HOUR, PLENTY)
    client.sendall(bytes(8 << 20))
    assert server.recv(1) == b""
    assert not os.get_inheritable(server.fileno())
    assert (client.recv(10), client.recv(10)) == (b"answer", b"")


def test_outlived_connection_is_the_servers_until_it_closes(pair):
    client, server = pair
    linger.outlive(server.fileno(), HOUR, PLENTY)
    client.sendall(b"request")
    server.sendall(server.recv(10))
    server.close()
    client.sendall(bytes(8 << 20))
    assert (client.recv(10), client.recv(10)) == (b"request", b"")


def test_end_of_the_stream_waits_until_the_client_is_quiet():
    for quiet in (HOUR, 0.05):
        client, server = socket.socketpair()
        with client:
            with server:
                linger.outlive(server.fileno(), HOUR, PLENTY, quiet)
            client.sendall(bytes(8 << 20))
            assert bool(select.select([client], [], [], 0 if quiet == HOUR else 60)[0]) == (
                quiet < 1
            )


def test_client_is_cut_at_the_time_limit(pair):
    client, server = pair
    linger.take_over(server.fileno(), 0.05, PLENTY)
    wait_until(lambda: is_cut(client))


def test_client_is_cut_at_the_size_limit(pair):
    client, server = pair
    linger.take_over(server.fileno(), HOUR, 1 << 20)
    with pytest.raises(ConnectionError):
        client.sendall(bytes(8 << 20))


def test_descriptor_that_is_not_open_is_ignored():
    linger.take_over(-1, HOUR, PLENTY)
    linger.outlive(-1, HOUR, PLENTY)
    linger.stop_reading(-1)


def test_file_is_left_alone(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        linger.take_over(file.fileno(), HOUR, PLENTY)
        file.write(b"data")
    assert (tmp_path / "data").read_bytes() == b"data"


@pytest.mark.skipif(0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 9000, reason="a low limit")
def test_app_can_still_select_on_a_new_socket():
    run("""
    import fcntl
    resource.setrlimit(resource.RLIMIT_NOFILE, (9000, 9000))
    clients = []
    for _ in range(1024):
        with refused() as client:
            clients.append(fcntl.fcntl(client, fcntl.F_DUPFD, 4000))
    select.select(socket.socketpair(), [], [], 0)
    """)


def test_oldest_are_dropped_past_an_eighth_of_the_descriptors():
    run("""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    clients = [refused() for _ in range(40)]
    assert all(map(is_held, clients[8:]))
    for client in clients[:8]:
        poll = select.poll()
        poll.register(client, select.POLLHUP)
        assert poll.poll(60_000) and not is_held(client)
    """)


def test_process_that_is_short_of_descriptors_gets_them_back():
    run("""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    clients = [refused() for _ in range(20)]
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(170)]
    while sum(map(is_held, clients)) > 4:
        pass
    assert all(map(is_held, clients[-4:]))
    """)


def test_forked_child_drains_its_own_connections_and_keeps_none_of_its_parents():
    run("""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
    client = refused()
    before = len(os.listdir("/dev/fd"))
    if not (child := os.fork()):
        after = len(os.listdir("/dev/fd"))
        refused().sendall(bytes(8 << 20))
        os._exit(after != before - 1)
    assert os.waitpid(child, 0)[1] == 0
    client.sendall(bytes(8 << 20))
    """)


def test_daemon_keeps_the_sockets_that_reuse_our_descriptors():
    run("""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # so that ours have low numbers
    clients = [refused().detach() for _ in range(3)]
    os.closerange(3, 100)
    pairs = [socket.socketpair() for _ in range(10)]
    for left, right in pairs:
        left.sendall(b"x"), right.sendall(b"x")
    refused().sendall(bytes(8 << 20))
    assert {end.recv(1, socket.MSG_DONTWAIT) for pair in pairs for end in pair} == {b"x"}
    """)


def test_thread_needs_no_gil():
    """As under uWSGI without threads, which holds the GIL between requests."""
    run("""
    import ctypes
    client = refused()
    client.setblocking(True)
    assert ctypes.PyDLL(None).write(client.fileno(), bytes(8 << 20), 8 << 20) == 8 << 20
    """)
