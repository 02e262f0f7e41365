"""Hosts on both stores, and the command as it runs on a machine with no guard."""

import json
import socket
import zlib

import pytest

from pyguard._control import reporter, sync_loop
from pyguard.cli.fleet_view import survey
from tests.control import conftest as control
from tests.control.fleet import conftest as both
from tests.support.waiting import wait_until

logged, fleet, proxy = control.logged, both.fleet, both.proxy
redis_fleet, zookeeper_fleet = control.redis_fleet, control.zookeeper_fleet


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Hosts in this process report at once, and the command waits for as long as they take."""
    for name in ("_FIRST_HEARTBEAT", "_SHORTEST_GAP"):
        monkeypatch.setattr(reporter, name, 0)
    monkeypatch.setattr(sync_loop, "_PASS", 0.05)
    for name, seconds in {"_WAIT_SECONDS": 20, "_POLL": 0.02, "_HANDOVER": 0}.items():
        monkeypatch.setattr(survey, name, seconds)
    monkeypatch.setattr(survey, "_ASK_AGAIN", 0.1)


@pytest.fixture
def impatient(monkeypatch):
    """For a test with a host that never answers. It must wait for what it expects of the others."""
    monkeypatch.setattr(survey, "_WAIT_SECONDS", 0.3)


class View:
    def __init__(self, fleet, cli, monkeypatch):
        self.fleet, self._cli, self._monkeypatch = fleet, cli, monkeypatch

    def host(self, hostname, *rules, **options):
        """A guard of that hostname, once it has reported."""
        with self._monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: hostname)
            guard = self.fleet.host(*rules, **options)
        wait_until(lambda: self.stored(guard))
        return guard

    def point_at_the_store(self):
        for variable in ("PYGUARD_REDIS", "PYGUARD_ZOOKEEPER"):
            self._monkeypatch.delenv(variable, raising=False)
        url = self.fleet.hosts + getattr(self.fleet, "chroot", "")
        self._monkeypatch.setenv(f"PYGUARD_{self.fleet.store.upper()}", url)

    def run(self, command="status", *options):
        self.point_at_the_store()
        return self._cli(command, "--fleet", "-g", "test", *options)

    def stats(self):
        return self.run("status", "--json").json

    def states(self):
        return {host["name"]: host["state"] for host in self.stats()["hosts"]}

    def stored(self, guard):
        """A host's report, read without asking."""
        host = guard if isinstance(guard, str) else id_of(guard)
        if self.fleet.store == "Redis":
            data = self.fleet.client.hget("pyguard:1:test:reports", f"{host}:report")
        else:
            data = self.fleet.read(f"reports/v1.{host}")
        return data and json.loads(zlib.decompress(data))

    def plant(self, number, data, age=0, keep=1800):
        """Store a report, of an age that only Redis can be given."""
        host, client = f"{number:016x}", self.fleet.client
        data = data if isinstance(data, bytes) else zlib.compress(json.dumps(data).encode())
        if self.fleet.store == "ZooKeeper":
            return self.fleet.write(f"reports/v1.{host}", data)
        head = b"%d %d" % ((client.time()[0] - age) * 1000, keep * 1000)
        return client.hset("pyguard:1:test:reports", mapping={host: head, f"{host}:report": data})


def id_of(guard):
    return f"{guard._parts.attachment.host.identity:016x}"


@pytest.fixture
def view(fleet, cli, monkeypatch):
    return View(fleet, cli, monkeypatch)


only_redis = pytest.mark.parametrize("fleet", ["redis_fleet"], indirect=True)
only_zookeeper = pytest.mark.parametrize("fleet", ["zookeeper_fleet"], indirect=True)
