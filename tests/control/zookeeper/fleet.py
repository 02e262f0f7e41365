"""Hosts for tests: guards in this process, and workers in fresh interpreters."""

import json
import subprocess
import uuid
from contextlib import ExitStack, suppress

from kazoo.exceptions import NoNodeError

from pyguard import BreakerOpen, Guard
from tests.support.released import Interpreter
from tests.support.servers import ROOT
from tests.support.waiting import wait_until

RULES = '[[rules]]\nname = "{}"\nrate = "1/hour"'

_SETUP = """
import json, sys, threading
from pyguard import Guard
from tests.control.zookeeper.fleet import calls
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


def connected(guard):
    return guard.stats()["zookeeper"]["connected"]


class Fleet(ExitStack):
    """One service, in a chroot of its own. Paths are under the service's root node."""

    def __init__(self, directory, clock):
        super().__init__()
        self._directory = directory
        self._clock = clock
        self.chroot = f"/{uuid.uuid4().hex}"
        self.root = f"{self.chroot}/pyguard-test"

    def use(self, hosts, client=None):
        self.hosts = hosts
        self.client = client and self.enter_context(client)
        return self

    def options(self, name=None, *, hosts=None, **zookeeper):
        return {
            "zookeeper": {"hosts": (hosts or self.hosts) + self.chroot, **zookeeper},
            "state_dir": str(self._directory / (name or uuid.uuid4().hex)),
            "max_keys": 100,
        }

    def host(self, *rules, name=None, wait=True, **zookeeper):
        """A guard on the test's clock."""
        guard = Guard("test", rules, clock=self._clock, **self.options(name, **zookeeper))
        self.enter_context(guard)
        wait_until(lambda: connected(guard) or not wait)
        return guard

    def of(self, count, *rules, **zookeeper):
        """Hosts that all know of each other."""
        guards = [self.host(*rules, wait=False, **zookeeper) for _ in range(count)]
        wait_until(lambda: all(each.stats()["zookeeper"]["hosts"] == count for each in guards))
        return guards

    def worker(self, name=None, *, prelude="", **zookeeper):
        """A process of the host of that name. Its guard is not yet in use."""
        setup = prelude + _SETUP.format(self.options(name, **zookeeper))
        return self.enter_context(Interpreter(setup, cwd=ROOT, stderr=subprocess.PIPE))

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

    def settle(self, *guards):
        """Return once these hosts have acted on all that is in ZooKeeper now."""
        # The second override is read by a pass that began after the first was.
        for _ in range(2):
            name = uuid.uuid4().hex
            self.write(f"overrides/{name}", b'{"format": 1, "state": "open"}')
            wait_until(lambda name=name: all(its.breaker(name).state == "open" for its in guards))
            self.client.delete(f"{self.root}/overrides/{name}")
        wait_until(lambda: all(its.breaker(name).state == "closed" for its in guards))

    def await_votes(self, count, *guards):
        wait_until(lambda: len(self.children("votes")) == count)
        self.settle(*guards)
