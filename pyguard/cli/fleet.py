"""The command's own calls to the fleet's store. It is never counted as a host."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from click import ClickException

from pyguard._control.reconciler import Reconciler
from pyguard._control.store import ControlStore
from pyguard._state.live_config import RULES
from pyguard.cli.target import ReadOnlyGuard
from pyguard.cli.text import say
from pyguard.config.environment import from_environment
from pyguard.config.errors import read, show

if TYPE_CHECKING:
    from pyguard._control.zookeeper.settings import Ensemble
    from pyguard._control.zookeeper.store import ZooKeeperStore

_TIMEOUT_SECONDS = 9


@contextmanager
def _using(store: ControlStore) -> Iterator[None]:
    try:
        with closing(store):
            yield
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


@contextmanager
def _store_of(guard: ReadOnlyGuard, redis_url: str | None) -> Iterator[ControlStore]:
    identity = guard.attachment.host.identity
    if guard.publisher.store == "ZooKeeper":
        with _zookeeper(_ensemble_of(guard), guard.name, identity) as zookeeper:
            yield zookeeper
        return
    from pyguard._control.redis.store import RedisControlStore
    from pyguard.cli.servers import deployment_of

    deployment = deployment_of(guard.description, redis_url)
    with _using(redis := RedisControlStore(deployment, guard.attachment.prefix, identity)):
        yield redis


def list_hosts(guard: ReadOnlyGuard, redis_url: str | None) -> list[dict[str, Any]]:
    """The fleet's hosts, each with the breakers that it votes to open."""
    if guard.publisher.store is None:
        raise ClickException(f"guard {show(guard.name)} has no ZooKeeper or Redis, so no fleet")
    with _store_of(guard, redis_url) as store:
        members = sorted(store.members(), key=lambda its: (its.hostname, not its.is_this_host))
    return [member._asdict() for member in members]


def sync_with_redis(guard: ReadOnlyGuard, redis_url: str | None) -> str | None:
    """Exchange live config with Redis, unless a worker is doing so. Returns why that failed.

    No worker calls Redis on a host that is idle or stopped, or has had no request.
    """
    control = guard.publisher.control  # `connected` outlives the worker that reported it
    if guard.publisher.store != "Redis" or (control.connected and control.has_leader):
        return None
    try:
        with _store_of(guard, redis_url) as store:
            Reconciler(guard.name, store, guard.attachment, guard.registry.check).exchange_config()
    except ClickException as error:
        return error.message
    return None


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
