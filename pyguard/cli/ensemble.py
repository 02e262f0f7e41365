"""The command's reads from ZooKeeper. It creates no node, so it is not counted as a host."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from click import ClickException

from pyguard._control.zookeeper import nodes
from pyguard._control.zookeeper.session import Session
from pyguard._control.zookeeper.settings import Ensemble, parse_ensemble
from pyguard._state.live_config import RULES
from pyguard.cli.target import ReadOnlyGuard
from pyguard.config.environment import from_environment
from pyguard.config.errors import read, show

_TIMEOUT_SECONDS = 9


@contextmanager
def _reach(ensemble: Ensemble, guard: str) -> Iterator[Session]:
    event, deadline = threading.Event(), time.monotonic() + _TIMEOUT_SECONDS
    session = Session(ensemble, nodes.root_of(ensemble.chroot, guard), event.set)
    try:
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                session.check()
                break
            event.wait(0.05)
            event.clear()
        session.check()
        yield session
    except Exception as error:
        raise ClickException(f"ZooKeeper failed: {str(error) or type(error).__name__}") from None
    finally:
        session.close()


def probe_zookeeper(ensemble: Ensemble, guard: str) -> None:
    """Log in and read the guard's rules."""
    with _reach(ensemble, guard) as session:
        session.get(nodes.path_of(RULES))


def _ensemble_of(guard: ReadOnlyGuard) -> Ensemble:
    owner = f"guard {show(guard.name)}"
    if not (given := guard.description["zookeeper"]):
        raise ClickException(f"{owner} has no ZooKeeper, so its hosts' names are unknown")
    options = dict(given["options"])
    if given["has_login"]:
        options["hosts"] = from_environment().get("zookeeper")
        if not options["hosts"]:
            raise ClickException(f"{owner} logs in to ZooKeeper; set PYGUARD_ZOOKEEPER to do so")
    return read(owner, "zookeeper", options, parse_ensemble)


def _children(session: Session, path: str) -> list[str]:
    return session.children(path) if session.get(path) else []  # listing would create it


def list_hosts(guard: ReadOnlyGuard) -> list[dict[str, Any]]:
    """The fleet's hosts, each with the breakers that it votes to open, skipping invalid nodes."""
    own, hosts = nodes.host_node(guard.attachment.host.identity), dict[str, dict[str, Any]]()
    with _reach(_ensemble_of(guard), guard.name) as session:
        for child in _children(session, nodes.HOSTS):
            with suppress(ValueError):
                if node := session.get(f"{nodes.HOSTS}/{nodes.parse_host(child)}"):
                    name = _hostname(node[0]) or child
                    hosts[child] = {"hostname": name, "is_this_host": child == own, "votes": []}
        for child in sorted(_children(session, nodes.VOTES)):
            with suppress(ValueError, KeyError):
                host, breaker = nodes.parse_vote(child)
                hosts[host]["votes"].append(breaker)
    return sorted(hosts.values(), key=lambda host: (host["hostname"], not host["is_this_host"]))


def _hostname(data: bytes | None) -> str:
    try:
        return str(json.loads(data or b"")["hostname"])[:255]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
