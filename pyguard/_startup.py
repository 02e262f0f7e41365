"""Opens a service's guard: its state file, its store of buckets, and its background tasks."""

import os
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from pyguard._control.store import ControlStore
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment
from pyguard._parts import Parts
from pyguard._rules.pacing import pace
from pyguard._runtime.background import Background, Rank, Task, is_uwsgi_without_threads
from pyguard._runtime.logs import fields, logger
from pyguard._state.directory import default_directory, given_directory
from pyguard._state.file import open_host, private_host
from pyguard.config.clock import FakeClock
from pyguard.config.errors import show
from pyguard.config.guard import GuardSettings


def _parse_redis(value: object) -> object:
    from pyguard._redis.settings import parse_deployment

    return parse_deployment(value)


def _parse_zookeeper(value: object) -> object:
    from pyguard._control.zookeeper.settings import parse_ensemble

    return parse_ensemble(value)


# Each imports its client library only if the guard uses it, and at start-up, not in a request.
SERVER_PARSERS = {"redis": _parse_redis, "zookeeper": _parse_zookeeper}

# The hook for test isolation, which pyguard.testing replaces. Given a guard's name, its state_dir
# and the servers it would use, it returns the guard's name in the sandbox, or None outside one.
sandbox_name: Callable[[str, str | None, Collection[str]], str | None] = lambda *_: None  # noqa: E731
sandbox_clock: FakeClock | None = None  # for guards in the sandbox that have no clock of their own

_opened: weakref.WeakValueDictionary[int, Parts] = weakref.WeakValueDictionary()


def open_parts(
    settings: GuardSettings,
    *,
    without_login: frozenset[str] = frozenset(),
    is_stand_in: bool = False,
) -> Parts:
    """Open a guard's state file and store, and set up its background tasks.

    ``without_login`` names the servers, "redis" or "zookeeper", that this process cannot log in to.
    A stand-in runs the host's background tasks only while no other worker is available.
    """
    servers = [name for name in SERVER_PARSERS if settings.enabled and getattr(settings, name)]
    if sandboxed_as := sandbox_name(settings.name, settings.state_dir, servers):
        settings = settings._replace(redis=None, zookeeper=None)
    attachment = _attach(settings, sandboxed_as)
    parts = Parts(settings, open_store(settings, attachment, "redis" not in without_login))
    parts.directory, parts.without_login = directory_of(settings), without_login
    # If a worker without the login were elected, the whole host would be cut off from ZooKeeper.
    sync = [] if "zookeeper" in without_login else _sync_task(parts)
    load = [] if "zookeeper" in without_login else _load_task(parts)
    rank = Rank(is_stand_in, settings.zookeeper is None, not load, not sync)
    parts.run_in_background(Background(parts.publisher.control, [*sync, *load], rank))
    needs_threads = settings.redis or settings.zookeeper or settings.overload
    if needs_threads and settings.enabled and is_uwsgi_without_threads():
        logger().error(
            "guard %s: uWSGI runs no thread in an idle worker, so Redis, ZooKeeper and "
            "adaptive rules will be unreliable; start it with --enable-threads",
            show(settings.name),
            extra=fields("guard.no_threads", guard=settings.name),
        )
    _opened[id(parts)] = parts
    return parts


def opened_parts() -> list[Parts]:
    """Return the parts of every guard in this process, closed ones included."""
    return [parts for reference in _opened.valuerefs() if (parts := reference())]


def directory_of(settings: GuardSettings) -> str | None:
    """Return the state file's directory, or None in a test sandbox, which each process finds."""
    if sandbox_name(settings.name, settings.state_dir, ()):
        return None
    given = os.path.expanduser(given_directory(settings.state_dir))
    return os.path.realpath(given or default_directory())


def has_private_memory(settings: GuardSettings) -> bool:
    """Whether the guard uses anonymous memory in place of a state file."""
    return not settings.enabled or (settings.clock is not None and settings.state_dir is None)


def _attach(settings: GuardSettings, sandboxed_as: str | None) -> Attachment:
    clock = settings.clock or (sandbox_clock if sandboxed_as else None)
    if has_private_memory(settings):
        host = private_host(settings.max_keys if settings.enabled else 1)
    else:
        now = clock._memory[0] if clock else None
        state_dir = None if sandboxed_as else settings.state_dir
        host = open_host(sandboxed_as or settings.name, state_dir, settings.max_keys, now)
    attachment = Attachment(host, clock._buffer if clock else None, settings.enabled)
    # Another thread may have closed the host's last guard just before this one attached.
    return attachment if host.attached else _attach(settings, sandboxed_as)


def open_store(settings: GuardSettings, attachment: Attachment, has_login: bool = True) -> Store:
    if settings.redis is None or not settings.enabled:
        return Store(attachment)
    from pyguard._redis.store import NoLoginStore, RedisStore

    if not has_login:
        return NoLoginStore(attachment, settings.name)
    return RedisStore(attachment, settings.name, settings.redis, settings.redis_timeout)


# Tasks run in threads, so they hold only weak references to the guard's parts.


def _sync_task(parts: Parts) -> list[Callable[[], Task]]:
    """The sync loop, with ZooKeeper if the guard has it, and otherwise with Redis."""
    settings, control = parts.settings, parts.publisher.control
    has_redis = settings.redis is not None and "redis" not in parts.without_login
    if not (settings.enabled and (settings.zookeeper or has_redis)):
        return []
    from pyguard._control.first_sync import FirstSync
    from pyguard._control.reconciler import Reconciler
    from pyguard._control.reporter import Reporter
    from pyguard._control.sync_loop import OutageLog, SyncLoop

    parts.attachment.first_sync = FirstSync(settings, parts.attachment, parts.publisher)
    attachment, registry = weakref.proxy(parts.attachment), weakref.proxy(parts.registry)
    name, host, goodbye, own = settings.name, control.host, parts.goodbye, weakref.proxy(parts)

    def poll() -> None:
        with suppress(ReferenceError):  # the guard is being collected, which is no error to log
            registry.poll_breakers()

    def start(
        store: ControlStore, event: threading.Event, log: OutageLog, is_idle: Callable[[], bool]
    ) -> Task:
        reconciler = Reconciler(name, store, attachment, lambda new: registry.check(new), pace)
        reporter = Reporter(name, store, lambda: own.report(), goodbye)
        return SyncLoop(
            store, event, control, reconciler, reporter, log, after_pass=poll, is_idle=is_idle
        )

    if ensemble := settings.zookeeper:
        from pyguard._control.zookeeper.store import ZooKeeperStore

        def with_zookeeper() -> Task:
            event = threading.Event()
            store = ZooKeeperStore(ensemble, name, host.identity, event.set)
            return start(store, event, OutageLog(name, store.name), lambda: False)

        return [with_zookeeper]
    from pyguard._control.redis.store import RedisControlStore
    from pyguard._runtime.activity import Activity

    deployment, buckets = settings.redis, weakref.proxy(parts.store)

    def with_redis() -> Task:
        store = RedisControlStore(deployment, attachment.prefix, host.identity)
        log = OutageLog(name, "Redis's live config", lambda: buckets.stats()["redis"]["in_outage"])
        return start(store, threading.Event(), log, Activity(host).is_idle)

    return [with_redis]


def _load_task(parts: Parts) -> list[Callable[[], Task]]:
    if parts.settings.overload is None:
        return []
    from pyguard._overload.sampler import HostSampler
    from pyguard._overload.scaler import Scaler

    attachment, registry = weakref.proxy(parts.attachment), weakref.proxy(parts.registry)
    overload = weakref.proxy(parts.settings.overload)  # its sampler may hold the guard

    def sample() -> Any:
        with suppress(ReferenceError):  # the guard is being collected, which is no error to log
            return overload.sampler()
        return None

    def scaler() -> Task:
        sampler = sample if overload.sampler else HostSampler()
        return Scaler(attachment, overload, sampler, lambda: registry.has_adaptive_rules())

    return [scaler]
