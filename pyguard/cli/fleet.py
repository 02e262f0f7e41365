"""The command's own calls to the fleet's store. It is never counted as a host."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from click import ClickException

from pyguard._control.reconciler import Reconciler
from pyguard._control.store import ControlStore
from pyguard._state.live_config import RULES
from pyguard.cli.target import NotRunning, ReadOnlyGuard, Target
from pyguard.cli.text import say, warn
from pyguard.config.environment import from_environment
from pyguard.config.errors import read, show

if TYPE_CHECKING:
    from pyguard._control.zookeeper.settings import Ensemble
    from pyguard._control.zookeeper.store import ZooKeeperStore
    from pyguard._redis.settings import Deployment

_TIMEOUT_SECONDS = 9


@contextmanager
def _using(store: ControlStore) -> Iterator[ControlStore]:
    try:
        with closing(store):
            yield store
    except Exception as error:
        raise ClickException(f"{store.name} failed: {store.explain(error).cause}") from None


@contextmanager
def _zookeeper(ensemble: "Ensemble", guard: str, identity: int) -> Iterator["ZooKeeperStore"]:
    from pyguard._control.zookeeper.store import ZooKeeperStore

    event, deadline = threading.Event(), time.monotonic() + _TIMEOUT_SECONDS
    with _using(store := ZooKeeperStore(ensemble, guard, identity, event.set)):
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                store.session()
                break
            event.wait(0.05)
            event.clear()
        yield store


def probe_zookeeper(ensemble: "Ensemble", guard: str) -> None:
    """Log in and read the guard's rules."""
    with _zookeeper(ensemble, guard, 0) as store:
        store.session().get(RULES)


def _ensemble_of(guard: ReadOnlyGuard) -> "Ensemble":
    from pyguard._control.zookeeper.settings import parse_ensemble

    owner, given = f"guard {show(guard.name)}", guard.description["zookeeper"]
    options = dict(given["options"])
    if given["has_login"]:
        options["hosts"] = from_environment().get("zookeeper")
        if not options["hosts"]:
            raise ClickException(f"{owner} logs in to ZooKeeper; set PYGUARD_ZOOKEEPER to do so")
    return read(owner, "zookeeper", options, parse_ensemble)


class Fleet(NamedTuple):
    name: str  # the guard's
    this_host: str | None  # its id; None on a machine with no guard
    connect: Callable[[], AbstractContextManager[ControlStore]]  # a failure is a ClickException


def _redis(
    deployment: "Deployment", prefix: bytes, identity: int
) -> AbstractContextManager[ControlStore]:
    from pyguard._control.redis.store import RedisControlStore

    return _using(RedisControlStore(deployment, prefix, identity))


def _fleet_of(guard: ReadOnlyGuard, redis_url: str | None) -> Fleet:
    if guard.publisher.store is None:
        raise ClickException(f"guard {show(guard.name)} has no ZooKeeper or Redis, so no fleet")
    name, identity = guard.name, guard.attachment.host.identity
    host = f"{identity:016x}"
    if guard.publisher.store == "ZooKeeper":
        return Fleet(name, host, partial(_zookeeper, _ensemble_of(guard), name, identity))
    from pyguard.cli.servers import deployment_of

    deployment = deployment_of(guard.description, redis_url)
    return Fleet(name, host, partial(_redis, deployment, guard.attachment.prefix, identity))


def _fleet_named(name: str, redis_url: str | None) -> Fleet | None:
    """The fleet in the store that the option or the environment gives, if either does."""
    owner, given = f"guard {show(name)}", from_environment()
    if "zookeeper" in given and not redis_url:
        from pyguard._control.zookeeper.settings import parse_ensemble

        ensemble = read(owner, "zookeeper", given["zookeeper"], parse_ensemble)
        return Fleet(name, None, partial(_zookeeper, ensemble, name, 0))
    if url := redis_url or given.get("redis"):
        from pyguard._redis.settings import parse_deployment
        from pyguard._redis.store import key_prefix

        deployment = read(owner, "redis", url, parse_deployment)
        return Fleet(name, None, partial(_redis, deployment, key_prefix(name), 0))
    return None


def find_fleet(target: Target, redis_url: str | None) -> Fleet:
    """The fleet of the guard on this host; or with none, that of the name and the store given."""
    try:
        with target.attach() as guard:
            return _fleet_of(guard, redis_url)
    except NotRunning as error:
        if target.name and (fleet := _fleet_named(target.name, redis_url)):
            return fleet
        raise ClickException(
            f"{error.message}. On another machine, --fleet needs --guard NAME, and --redis URL, "
            "PYGUARD_REDIS or PYGUARD_ZOOKEEPER"
        ) from None


def list_hosts(guard: ReadOnlyGuard, redis_url: str | None) -> list[dict[str, Any]]:
    """The fleet's hosts, each with the breakers that it votes to open."""
    with _fleet_of(guard, redis_url).connect() as store:
        members = sorted(
            store.members().values(), key=lambda it: (it.hostname, not it.is_this_host)
        )
    return [member._asdict() for member in members]


def sync_with_redis(guard: ReadOnlyGuard, redis_url: str | None) -> str | None:
    """Exchange live config with Redis, unless a worker is doing so. Returns why that failed.

    No worker calls Redis on a host that is idle or stopped, or has had no request.
    """
    control = guard.publisher.control  # `connected` outlives the worker that reported it
    if guard.publisher.store != "Redis" or (control.connected and control.has_leader):
        return None
    try:
        with _fleet_of(guard, redis_url).connect() as store:
            Reconciler(guard.name, store, guard.attachment, guard.registry.check).exchange_config()
    except ClickException as error:
        return error.message
    return None


def catch_up(guard: ReadOnlyGuard, redis_url: str | None, what: str) -> None:
    """Fetch the fleet's live config, or else say that this host's ``what`` may be behind."""
    failure, control = sync_with_redis(guard, redis_url), guard.publisher.control
    if guard.publisher.store == "ZooKeeper" and not (control.connected and control.has_leader):
        failure = "no worker is connected to ZooKeeper"
    if failure:
        warn(f"these are the {what} last known here; {failure}")


def make_change(
    guard: ReadOnlyGuard, change: Callable[[], bool], done: str, redis: str | None
) -> None:
    """Make a change to the live config, and say how far it has reached."""
    store, failures = guard.publisher.store, list[str | None]()
    guard.publisher.send_now = lambda: failures.append(sync_with_redis(guard, redis))
    if not change():
        why = "".join(f" ({failure})" for failure in failures if failure)
        raise ClickException(
            f"{done} on this host only: {store} has not stored the change{why}. "
            "The elected worker will send it once it is running and connected."
        )
    say(f"{done} on {'every host' if store else 'this host'}.")
