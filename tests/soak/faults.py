"""Carries out the schedule's faults. Each is done up to its ``yield``, and undone after it."""

import random
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from tests.soak.record import TIMEOUT, Span
from tests.support.waiting import wait_until


def _signal(worker, number):
    with suppress(psutil.NoSuchProcess):  # another fault got there first
        worker.send_signal(number)


def _any_worker(host, fault):
    return random.Random(fault.seed).choice(wait_until(host.workers, TIMEOUT))


def _kill(fleet, fault):
    host = fleet.hosts[fault.hosts]
    worker = _any_worker(host, fault)
    host.retired.add(worker)
    _signal(worker, signal.SIGKILL)
    yield


def _freeze(fleet, fault):
    worker = _any_worker(fleet.hosts[fault.hosts], fault)
    _signal(worker, signal.SIGSTOP)
    yield
    _signal(worker, signal.SIGCONT)


def _reload(fleet, fault):
    host = fleet.hosts[fault.hosts]
    host.retired.update(host.workers())
    host.server.process.send_signal(signal.SIGHUP)
    yield


def _restart(server):
    server.stop()
    yield
    server.start()


def _partition(fleet, fault, way):
    proxies = [getattr(fleet.hosts[name], way) for name in fault.hosts]
    for proxy in proxies:
        if fault.silent:
            proxy.drop_requests = proxy.drop_replies = True
        else:
            proxy.cut()
    yield
    for proxy in proxies:
        proxy.cut()  # TCP never delivers a stream with a piece missing
        proxy.restore()


def _push(fleet, fault):
    fleet.push_rules(fault.hosts, fault.seed)
    yield


def _upset_engine(fleet, mode):
    fleet.tell_engine(mode)
    yield
    fleet.tell_engine("work")


_WAYS = {
    "kill a worker": _kill,
    "freeze a worker": _freeze,
    "reload gunicorn": _reload,
    "restart Redis": lambda fleet, _: _restart(fleet.redis),
    "partition Redis": lambda fleet, fault: _partition(fleet, fault, "to_redis"),
    "restart ZooKeeper": lambda fleet, _: _restart(fleet.zookeeper),
    "partition ZooKeeper": lambda fleet, fault: _partition(fleet, fault, "to_zookeeper"),
    "push rules": _push,
    "fail the engine": lambda fleet, _: _upset_engine(fleet, "fail"),
    "hang the engine": lambda fleet, _: _upset_engine(fleet, "hang"),
}


def inflict(fleet, fault):
    """Returns a span that begins before the fault, and ends just before it is undone."""
    start = time.monotonic()
    with contextmanager(_WAYS[fault.kind])(fleet, fault):
        time.sleep(fault.lasting)
        return Span(start, time.monotonic())
