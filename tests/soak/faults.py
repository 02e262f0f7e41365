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
    """During a reload, an old one: uvicorn gives up the reload if a new one dies."""
    workers = wait_until(host.workers, TIMEOUT)
    old = [worker for worker in workers if worker in host.retired]
    return random.Random(fault.seed).choice(old or workers)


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


def _upgrade(fleet, fault):
    """One worker first, which shares its host with those of the last release for a while."""
    on_each = [fault._replace(hosts=name) for name in fault.hosts]
    for each in on_each:
        fleet.hosts[each.hosts].release_link.unlink()
        next(_kill(fleet, each))
    yield
    for each in on_each:
        next(_reload(fleet, each))


def _restart(server):
    server.stop()
    yield
    server.start()


def _partition(fleet, fault, to):
    proxies = fleet.proxies(to, fault.hosts)
    for proxy in proxies:
        if fault.silent:
            proxy.drop_requests = proxy.drop_replies = True
        else:
            proxy.cut()
    yield
    for proxy in proxies:
        proxy.cut()  # TCP never delivers a stream with a piece missing
        proxy.restore()


def _stall(fleet, fault):
    """Nothing is lost: calls arrive, and are answered, long after their hosts gave up on them."""
    proxies = fleet.proxies("Redis", fault.hosts)
    for proxy in proxies:
        proxy.stall()
    yield
    for proxy in proxies:
        proxy.release()


def _fail_over(fleet, _):
    old = fleet.redis.primary
    fleet.redis.fail_over()
    yield
    fleet.redis.demote(old)


def _crash_primary(fleet, _):
    old = fleet.redis.primary
    old.stop()
    yield
    fleet.redis.fail_over()
    old.start()
    fleet.redis.demote(old)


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
    "reload the server": _reload,
    "upgrade pyguard": _upgrade,
    "restart Redis": lambda fleet, _: _restart(fleet.redis.primary),
    "partition Redis": lambda fleet, fault: _partition(fleet, fault, "Redis"),
    "stall Redis": _stall,
    "fail over Redis": _fail_over,
    "crash Redis's primary": _crash_primary,
    "restart ZooKeeper": lambda fleet, _: _restart(fleet.zookeeper),
    "partition ZooKeeper": lambda fleet, fault: _partition(fleet, fault, "ZooKeeper"),
    "push rules": _push,
    "fail the engine": lambda fleet, _: _upset_engine(fleet, "fail"),
    "hang the engine": lambda fleet, _: _upset_engine(fleet, "hang"),
}


def inflict(fleet, fault, meanwhile):
    """Returns a span that begins before the fault, and ends just before it is undone."""
    start = time.monotonic()
    with contextmanager(_WAYS[fault.kind])(fleet, fault):
        due = time.monotonic() + fault.lasting
        meanwhile(fault)
        time.sleep(max(0, due - time.monotonic()))
        return Span(start, time.monotonic())
