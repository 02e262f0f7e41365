"""Hosts for tests: guards in this process, and workers in fresh interpreters."""

import json
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress
from urllib.parse import unquote

from kazoo.exceptions import NoNodeError

from pyguard import BreakerOpen, Guard
from tests.support.released import Interpreter
from tests.support.servers import ROOT
from tests.support.waiting import wait_until

RULES = '[[rules]]\nname = "{}"\nrate = "1/hour"'

_SETUP = """
import json, sys, threading
from pyguard import Guard
from tests.control.fleet.hosts import calls, connected
guard = Guard("test", **{!r})
"""


def calls(breaker, count, *, fail=False):
    """How many of them were let through."""
    made = 0
    for _ in range(count):
        with suppress(BreakerOpen), breaker.permit() as permit:
            made += 1
            if fail:
                permit.fail()
    return made


def rule_names(guard):
    return [rule.name for rule in guard.rules]


def control_of(guard):
    """Asking is a use of the guard, which starts its background work."""
    guard._parts.attachment.refresh()
    return guard._parts.publisher.control


def connected(guard):
    return control_of(guard).connected


class Fleet(ExitStack):
    """One service, with a store to itself. A path is that of a node under ZooKeeper's root."""

    def __init__(self, directory, clock):
        super().__init__()
        self._directory = directory
        self._clock = clock

    def options(self, name=None, *, hosts=None, **more):
        state_dir = str(self._directory / (name or uuid.uuid4().hex))
        return {**self._server(hosts or self.hosts, more), "state_dir": state_dir, "max_keys": 100}

    def host(self, *rules, name=None, wait=True, **more):
        """A guard on the test's clock."""
        guard = Guard("test", rules, clock=self._clock, **self.options(name, **more))
        self.enter_context(guard)
        wait_until(lambda: connected(guard) or not wait)
        return guard

    def of(self, count, *rules, **more):
        """Hosts that all know of each other."""
        guards = [self.host(*rules, wait=False, **more) for _ in range(count)]
        wait_until(lambda: all(connected(it) and control_of(it).hosts == count for it in guards))
        return guards

    def worker(self, name=None, *, prelude="", **more):
        """A process of the host of that name. Its guard is not yet in use."""
        setup = prelude + _SETUP.format(self.options(name, **more))
        return self.enter_context(Interpreter(setup, cwd=ROOT, stderr=subprocess.PIPE))

    def settle(self, *guards):
        """Return once these hosts have acted on all that is in the store now."""
        # The second override is read by a pass that began after the first was.
        for _ in range(2 if guards else 0):
            name = uuid.uuid4().hex
            self.write(f"overrides/{name}", b'{"format": 1, "state": "open"}')
            wait_until(lambda name=name: all(its.breaker(name).state == "open" for its in guards))
            self.delete(f"overrides/{name}")
        wait_until(lambda: all(its.breaker(name).state == "closed" for its in guards))

    def await_votes(self, count, *guards):
        wait_until(lambda: len(self.children("votes")) == count)
        self.settle(*guards)


class ZooKeeperFleet(Fleet):
    store = "ZooKeeper"

    def __init__(self, directory, clock):
        super().__init__(directory, clock)
        self.chroot = f"/{uuid.uuid4().hex}"
        self.root = f"{self.chroot}/pyguard-test"

    def use(self, hosts, client=None):
        self.hosts = hosts
        self.client = client and self.enter_context(client)
        return self

    def _server(self, hosts, options):
        own = {name: options.pop(name) for name in ("overload", "breakers") if name in options}
        return {"zookeeper": {"hosts": hosts + self.chroot, **options}, **own}

    def children(self, path):
        with suppress(NoNodeError):
            return sorted(self.client.retry(self.client.get_children, f"{self.root}/{path}"))
        return []

    def read(self, path):
        with suppress(NoNodeError):
            return self.client.retry(self.client.get, f"{self.root}/{path}")[0]

    def write(self, path, data=b"", **options):
        path = f"{self.root}/{path}"
        if self.client.exists(path):
            self.client.set(path, data)
        else:
            self.client.create(path, data, makepath=True, **options)

    def delete(self, path):
        self.client.delete(f"{self.root}/{path}")

    def version(self, path):
        data, stat = self.client.get(f"{self.root}/{path}")
        return round(json.loads(data).get("restored", stat.mtime / 1000) * 1000)

    def withdrawn(self):
        return [unquote(child) for child in self.children("withdrawn")]

    def lose_tree(self):
        """Delete all its nodes at one stroke."""

        def attempt():
            paths, change = [self.chroot], self.client.transaction()
            for path in paths:
                with suppress(NoNodeError):
                    paths += [f"{path}/{child}" for child in self.client.get_children(path)]
            for path in reversed(paths):
                change.delete(path)
            return set(change.commit()) == {True}

        wait_until(attempt)

    def pids(self, path="hosts"):
        """The process that holds each ephemeral node there."""
        found = [self.read(f"{path}/{child}") for child in self.children(path)]
        return [json.loads(data)["pid"] for data in found if data]


class RedisFleet(Fleet):
    store = "Redis"
    live, votes = "pyguard:1:test:live", "pyguard:1:test:votes"

    def use(self, url, client=None):
        self.hosts, self.client = url, client
        return self

    def _server(self, url, options):
        """``timeout`` is for ZooKeeper's session."""
        options = {name: value for name, value in options.items() if name != "timeout"}
        return {"redis": url, "redis_timeout": 20, **options}

    def _fields(self, key):
        return {
            field.decode(errors="replace"): its for field, its in self.client.hgetall(key).items()
        }

    def children(self, path):
        if path == "overrides":
            fields = [field for field, its in self._fields(self.live).items() if b" " in its]
            return sorted(its.removeprefix("overrides/") for its in fields if "/" in its)
        hosts = {its: value for its, value in self._fields(self.votes).items() if len(its) == 16}
        if path == "hosts":
            return sorted(hosts)
        return sorted(f"{host}.{it}" for host in hosts for it in hosts[host].decode().split()[2:])

    def read(self, path):
        return (self.client.hget(self.live, path) or b"").partition(b" ")[2] or None

    def write(self, path, data=b""):
        with self.client.pipeline() as change:
            change.hset(self.live, path, b"%d %b" % (time.time() * 1000, data))
            change.hincrby(self.live, "revision").execute()

    def delete(self, path):
        self.client.hdel(self.live, path)

    def version(self, path):
        return int(self.client.hget(self.live, path).split()[0])

    def withdrawn(self):
        fields = self._fields(self.live).items()
        return sorted(
            it for it, value in fields if value.isdigit() and it not in ("root", "revision")
        )

    def lose_tree(self):
        self.client.flushall()
