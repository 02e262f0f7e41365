"""Real ZooKeeper servers on loopback: one alone, one with TLS, and an ensemble of three.

ZOOKEEPER_HOME names an unpacked Apache release to test against, in place of Debian's package.
"""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from kazoo.client import KazooClient
from kazoo.retry import KazooRetry

from tests.support.certificates import self_signed
from tests.support.programs import HOST, Program, find_program, reserve_port
from tests.support.proxy import Proxy
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

_JAVA_OPTIONS = [
    *("-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
    *("-Djava.net.preferIPv4Stack=true", "-Dzookeeper.jmx.log4j.disable=true"),
]
_SETTINGS = [
    *("tickTime=200", "initLimit=100", "syncLimit=25", "maxSessionTimeout=60000"),
    *("admin.enableServer=false", "4lw.commands.whitelist=srvr,cons"),
    *("maxClientCnxns=0", "forceSync=no", "preAllocSize=64"),
]
_JARS = """zookeeper zookeeper-jute commons-io metrics-core snappy-java slf4j-api slf4j-simple
    netty-buffer netty-codec netty-common netty-handler netty-resolver netty-transport
    netty-transport-native-epoll netty-transport-native-unix-common"""


def _java():
    """The command that runs a class of ZooKeeper's."""
    if home := os.environ.get("ZOOKEEPER_HOME"):
        jars = sorted(Path(home).glob("lib/*.jar"))
    else:
        roots = Path(sys.prefix, "servers", "zookeeper.jar"), Path("/")
        jars = [root / f"usr/share/java/{name}.jar" for root in roots for name in _JARS.split()]
        jars = [jar for jar in jars if jar.exists()]
    if not any(jar.name.startswith("zookeeper") for jar in jars):
        pytest.fail("ZooKeeper is missing; `make test` installs it", pytrace=False)
    return [find_program("java"), *_JAVA_OPTIONS, "-cp", os.pathsep.join(map(str, jars))]


@contextmanager
def connect(hosts, **options):
    """A kazoo client for the test's own reads and writes."""
    quiet = logging.Logger("tests.kazoo", logging.CRITICAL + 1)
    retry = KazooRetry(max_tries=-1, delay=0.05, max_delay=0.2)
    client = KazooClient(hosts, timeout=30, connection_retry=retry, logger=quiet, **options)
    client.start(TIMEOUT)
    try:
        yield client
    finally:
        client.stop()
        client.close()


class ZooKeeperServer(Program):
    """It runs within a ``with`` block, and keeps its port and its data when it is stopped.

    Settings are lines of zoo.cfg, in which {spare_port} is filled in. ``hosts`` is for a guard's
    ``zookeeper=``. A session may be as short as 0.4 s.
    """

    def __init__(self, *settings, member=None):
        self._settings = settings
        self._member = member

    def __enter__(self):
        with ExitStack() as self._cleanup:
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.port, self.spare_port = (reserve_port(self._cleanup) for _ in range(2))
            self.address = (HOST, self.port)
            self.hosts = f"{HOST}:{self.port}"
            self._data = self.directory / "data"
            self._data.mkdir()
            lines = [
                f"dataDir={self._data}",
                f"clientPortAddress={HOST}",
                f"clientPort={self.port}",
            ]
            text = "\n".join([*lines, *_SETTINGS, *self._settings])
            (self.directory / "zoo.cfg").write_text(text.format(spare_port=self.spare_port) + "\n")
            if self._member:
                (self._data / "myid").write_text(str(self._member))
            self.start(wait=not self._member)  # a member does not answer without the others
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self, *, wait=True):
        main = "quorum.QuorumPeerMain" if self._member else "ZooKeeperServerMain"
        command = [*_java(), f"org.apache.zookeeper.server.{main}", self.directory / "zoo.cfg"]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self._cleanup.callback(self.stop)
        if wait:
            self.wait()

    def wait(self):
        wait_until(lambda: self.mode, TIMEOUT)

    def backup(self):
        """A copy of its data, for ``restart``."""
        return shutil.copytree(self._data, Path(tempfile.mkdtemp(dir=self.directory), "data"))

    def restart(self, *, lose_data=False, backup=None):
        self.stop()
        if lose_data or backup:
            shutil.rmtree(self._data / "version-2")
        if backup:
            shutil.copytree(backup / "version-2", self._data / "version-2")
        self.start()

    def client(self, **options):
        """``with server.client() as client:``"""
        return connect(self.hosts, **options)

    @property
    def mode(self):
        """It is "standalone", "leader" or "follower"; or ``None`` while it does not serve."""
        assert self.process.poll() is None, (self.directory / "log").read_text()[-4000:]
        with suppress(OSError):
            return self._ask(b"srvr").partition("Mode: ")[2].partition("\n")[0] or None

    @property
    def sessions(self):
        """How many are connected to it."""
        return self._ask(b"cons").count("sid=")

    def _ask(self, word):
        with socket.create_connection(self.address, 2) as connection:
            connection.sendall(word)
            return b"".join(iter(lambda: connection.recv(65536), b"")).decode()


class Ensemble(list):
    @property
    def hosts(self):
        return ",".join(server.hosts for server in self)

    @property
    def leader(self):
        running = [server for server in self if server.process.poll() is None]
        return wait_until(lambda: [each for each in running if each.mode == "leader"], TIMEOUT)[0]


@pytest.fixture
def zookeeper_server():
    """The test's own, to stop or freeze."""
    with ZooKeeperServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_zookeeper():
    """For tests that leave the server running, and keep to a chroot or a guard's name."""
    with ZooKeeperServer() as server:
        yield server


@pytest.fixture
def zookeeper_proxy(shared_zookeeper):
    """In front of ``shared_zookeeper``, with ``hosts`` of its own."""
    with Proxy(shared_zookeeper.address) as proxy:
        proxy.hosts = f"{HOST}:{proxy.port}"
        yield proxy


@pytest.fixture
def zookeeper_ensemble():
    with ExitStack() as cleanup:
        members = [
            f"server.{n}={HOST}:{reserve_port(cleanup)}:{reserve_port(cleanup)}" for n in (1, 2, 3)
        ]
        ensemble = Ensemble(
            cleanup.enter_context(ZooKeeperServer(*members, member=n)) for n in (1, 2, 3)
        )
        for server in ensemble:
            server.wait()
        yield ensemble


@pytest.fixture(scope="module")
def tls_zookeeper(tmp_path_factory):
    """Its ``tls`` is kazoo's options for the secure port.

    Its certificate, ``own``, is for 127.0.0.1 and not for localhost. Clients need it too.
    """
    own = self_signed(tmp_path_factory.mktemp("tls"), "own", f"IP:{HOST}")
    with ZooKeeperServer(
        "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory",
        f"secureClientPortAddress={HOST}",
        "secureClientPort={spare_port}",
        f"ssl.keyStore.location={own}",
        f"ssl.trustStore.location={own}",
    ) as server:
        files = dict.fromkeys(["ca", "certfile", "keyfile"], own)
        server.own = own
        server.tls = {"hosts": f"{HOST}:{server.spare_port}", "use_ssl": True, **files}
        yield server
