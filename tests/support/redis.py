"""Real Redis servers on loopback: one alone, a primary under sentinels, and a cluster.

REDIS_SERVER names another program to test against, such as valkey-server.
"""

import bisect
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from tests.support.certificates import self_signed
from tests.support.programs import HOST, Program, find_program, reserve_port
from tests.support.proxy import Proxy
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until


class RedisServer(Program):
    """It runs within a ``with`` block, and keeps its port when it is stopped.

    Settings are lines of redis.conf, in which {port} and {spare_port} are filled in. ``client``
    is for the test's own commands, and ``login`` is what that needs.
    """

    def __init__(self, *settings, sentinel=False, bus=False, **login):
        self._settings = settings
        self._mode = ["--sentinel"] if sentinel else []
        self._login = login
        self._has_bus = bus

    def __enter__(self):
        with ExitStack() as self._cleanup:
            # Not tmp_path, which can be too long for a Unix socket.
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.port, self.spare_port = reserve_port(self._cleanup), reserve_port(self._cleanup)
            while self._has_bus and not self._reserve_bus():
                self.port = reserve_port(self._cleanup)
            self.socket_path = str(self.directory / "socket")
            self.address = (HOST, self.port)
            self.url = f"redis://{HOST}:{self.port}"
            lines = [f"bind {HOST}", "port {port}", "logfile log", *self._settings]
            if not self._mode:
                lines = ['save ""', "unixsocket socket", "repl-diskless-sync-delay 0", *lines]
            text = "\n".join(lines).format(port=self.port, spare_port=self.spare_port)
            (self.directory / "redis.conf").write_text(text + "\n")
            options = {"socket_timeout": TIMEOUT, "retry": Retry(NoBackoff(), 0), "protocol": 2}
            self.client = redis.Redis(*self.address, **options, **self._login)
            self._cleanup.callback(self.client.close)
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self, *, wait=True):
        program = find_program(os.environ.get("REDIS_SERVER", "redis-server"))
        command = [program, self.directory / "redis.conf", *self._mode]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self._cleanup.callback(self.stop)
        if wait:
            wait_until(self._answers, TIMEOUT)

    def stop(self):
        super().stop()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.stop()
        self.start()

    def command(self, *words):
        return self.client.execute_command(*words)

    def bucket_keys(self, name="*"):
        """The keys of a rule's or a limiter's buckets. A guard has others, some only briefly."""
        patterns = (f"pyguard:1:*:{kind}:{name}:*" for kind in ("limiter", "rule"))
        return sorted(key for pattern in patterns for key in self.client.keys(pattern))

    @cached_property
    def proxy(self):
        """In front of it, with a ``url`` of its own."""
        proxy = self._cleanup.enter_context(Proxy(self.address))
        proxy.url = f"redis://{HOST}:{proxy.port}"
        return proxy

    def _reserve_bus(self):
        """Before Redis 7, the port on which a cluster's nodes talk cannot be chosen."""
        with suppress(OSError, OverflowError):
            return reserve_port(self._cleanup, self.port + 10000)

    def _answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with suppress(redis.ConnectionError):
            return self.client.ping()


def _replicate(replica, address):
    replica.command("REPLICAOF", *address)
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up", TIMEOUT)


class Sentinels:
    """A primary, its replica, and a sentinel that knows them as the service "main"."""

    def __init__(self, primary, replica, sentinel):
        self.primary, self.replica, self.sentinel = primary, replica, sentinel
        self.url = f"redis+sentinel://{HOST}:{sentinel.port}/main"

    def fail_over(self):
        """Return once the sentinel names the replica, whether or not the primary is alive."""

        def is_begun():
            with suppress(redis.ResponseError):  # it has yet to hear from the replica
                return self.sentinel.command("SENTINEL", "FAILOVER", "main")
            return None

        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        before = self.sentinel.command(*question)
        wait_until(is_begun, TIMEOUT)
        wait_until(lambda: self.sentinel.command(*question) != before, TIMEOUT)
        self.primary, self.replica = self.replica, self.primary


@contextmanager
def sentinels(password=None, sentinel_password=None, *, proxied=False):
    """With ``proxied``, the sentinel names each server's ``proxy``."""
    login = [f"requirepass {password}", f"masterauth {password}"] if password else []
    with (
        RedisServer(*login, password=password) as primary,
        RedisServer(*login, password=password) as replica,
    ):
        for server in (primary, replica) if proxied else ():
            server.command("CONFIG", "SET", "replica-announce-port", server.proxy.port)
        port = primary.proxy.port if proxied else primary.port
        _replicate(replica, (HOST, port))
        settings = [f"sentinel monitor main {HOST} {port} 1"]
        settings += [f"sentinel auth-pass main {password}"] if password else []
        settings += [f"requirepass {sentinel_password}"] if sentinel_password else []
        with RedisServer(*settings, sentinel=True, password=sentinel_password) as sentinel:
            yield Sentinels(primary, replica, sentinel)


class Cluster:
    """Primaries with equal shares of the slots. With ``proxied``, each names its ``proxy``."""

    def __init__(self, nodes, *, proxied=False):
        self.nodes, self._size = nodes, len(nodes)
        ports = [node.proxy.port if proxied else node.port for node in nodes]
        self.url = "redis+cluster://" + ",".join(f"{HOST}:{port}" for port in ports)
        for i, node in enumerate(nodes):
            if proxied:
                node.command("CONFIG", "SET", "cluster-announce-port", node.proxy.port)
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // len(nodes) for n in (i, i + 1))
            node.command("CLUSTER", "ADDSLOTS", *range(first, end))
            node.command("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
        for i, node in enumerate(nodes):
            for other in nodes[:i]:
                self._meet(node, other)
        self.wait_until_whole()

    def wait_until_whole(self):
        def is_whole(node):
            return b"cluster_state:ok" in node.command("CLUSTER", "INFO")

        wait_until(lambda: all(map(is_whole, self.nodes)), TIMEOUT)

    def owner(self, key):
        """The node that was given the key's slot at the start."""
        ends = [REDIS_CLUSTER_HASH_SLOTS * (i + 1) // self._size for i in range(self._size)]
        return self.nodes[bisect.bisect(ends, key_slot(key))]

    def fail(self, primary):
        """Stop it, and return once the others have marked it as failed."""
        others = [node for node in self.nodes if node is not primary]
        primary.stop()
        for node in others:  # only for now: a busy machine could miss it
            node.command("CONFIG", "SET", "cluster-node-timeout", 1000)
        for node in others:
            wait_until(lambda n=node: b"master,fail " in n.command("CLUSTER", "NODES"), TIMEOUT)
        for node in others:
            node.command("CONFIG", "SET", "cluster-node-timeout", 15000)

    def begin_move(self, key, source, target):
        """Until ``end_move``, the source answers ASK for the key."""
        target.command("CLUSTER", "SETSLOT", key_slot(key), "IMPORTING", self._id(source))
        source.command("CLUSTER", "SETSLOT", key_slot(key), "MIGRATING", self._id(target))
        keys = source.command("CLUSTER", "GETKEYSINSLOT", key_slot(key), 100)
        source.command("MIGRATE", *target.address, "", 0, TIMEOUT * 1000, "KEYS", *keys)

    def end_move(self, key, source, target):
        for node in (target, source):
            node.command("CLUSTER", "SETSLOT", key_slot(key), "NODE", self._id(target))

    def add_replica(self, replica, primary):
        for node in self.nodes:
            self._meet(replica, node)
        wait_until(lambda: self._id(primary) in replica.command("CLUSTER", "NODES"), TIMEOUT)
        replica.command("CLUSTER", "REPLICATE", self._id(primary))
        wait_until(lambda: replica.client.info().get("master_link_status") == "up", TIMEOUT)
        # Until all know of each other, a takeover would go unheard.
        self.nodes = [*self.nodes, replica]
        self.wait_until_whole()
        for node in self.nodes:
            wait_until(lambda n=node: b"slave" in n.command("CLUSTER", "NODES"), TIMEOUT)

    def _id(self, node):
        return node.command("CLUSTER", "MYID")

    def _meet(self, node, other):
        node.command("CLUSTER", "MEET", *other.address, other.port + 10000)


def cluster_node(*settings, **login):
    return RedisServer("cluster-enabled yes", *settings, bus=True, **login)


@contextmanager
def cluster(*settings, size=3, proxied=False, **login):
    with ExitStack() as stack:
        nodes = [stack.enter_context(cluster_node(*settings, **login)) for _ in range(size)]
        yield Cluster(nodes, proxied=proxied)


def partial_cluster(size=4, **options):
    """A cluster that goes on serving the other slots when a primary has failed."""
    return cluster("cluster-require-full-coverage no", size=size, **options)


@contextmanager
def one_node_cluster(*settings, forbid_slots=False):
    """A cluster behind one endpoint, as clouds sell it. The node's ``url`` is a plain redis://."""
    with cluster(*settings, size=1) as group:
        [node] = group.nodes
        if forbid_slots:  # Redis 6 cannot forbid one subcommand
            node.command("ACL", "SETUSER", "default", "-cluster")
        yield node


@pytest.fixture
def redis_sentinels():
    with sentinels() as group:
        yield group


@pytest.fixture
def redis_cluster():
    with cluster() as group:
        yield group


@pytest.fixture
def cache_name(monkeypatch):
    """A host name for loopback. redis-py would replace "localhost" by its address."""
    name, look_up = "cache.test", socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: look_up(host.replace(name, HOST), *a, **k)
    )
    return name


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The path of one that is self-signed for 127.0.0.1, with its key in the same file."""
    return Path(self_signed(tmp_path_factory.mktemp("tls"), "tests", f"IP:{HOST}"))


@pytest.fixture
def redis_tls(certificate):
    """It speaks TLS on its ``spare_port``, and asks clients for the same certificate."""
    files = [f"tls-{kind}-file {certificate}" for kind in ("cert", "key", "ca-cert")]
    with RedisServer("tls-port {spare_port}", *files) as server:
        yield server


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_proxy(redis_server):
    return redis_server.proxy
