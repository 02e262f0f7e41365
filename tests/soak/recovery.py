"""Waits for the hosts to be well again. Each check returns what is still wrong, or ``None``."""

import time
from http.client import HTTPException

from tests.soak.load import REALTIME, new_device
from tests.soak.record import TIMEOUT, Recovery
from tests.soak.rules import marker
from tests.soak.service import SLOTS


def _scan(host):
    return host.server.get(REALTIME, {"X-Device-Id": new_device()})


def workers(fleet, host):
    found = host.workers()
    if len(found) != host.size or host.retired.intersection(found):
        return f"{len(found)} workers, {len(host.retired.intersection(found))} of them retired"
    if fleet.setup.upgrades and not host.release_link.is_symlink() and host.old_workers():
        return "a worker of the last release is left"
    return None


def _connections(server):
    return sum(client["cmd"].startswith("eval") for client in server.client.client_list())


def redis(fleet, host):
    """A worker that has connected goes on alone until Redis has run a script for it."""
    state = host.stats()["redis"]
    ready = [_connections(server) for server in fleet.redis.primaries]
    everyone = sum(each.size for each in fleet.hosts.values())
    for_live_config = 0 if fleet.zookeeper else len(fleet.hosts)
    is_ready = min(ready) >= everyone and sum(ready) >= everyone * len(ready) + for_live_config
    if not state["connected"] or state["hosts"] != len(fleet.hosts) or not is_ready:
        return f"{state}, and {ready} connections from {everyone} workers"
    return None


def zookeeper(fleet, host):
    if not fleet.zookeeper:
        return None
    state = host.stats()["zookeeper"]
    is_whole = state["connected"] and not state.get("in_outage")  # the last release lacks that
    return None if is_whole and state["hosts"] == len(fleet.hosts) else str(state)


def rules(fleet, host):
    policy = _scan(host).headers.get("RateLimit-Policy", "")
    return None if f'"{marker(fleet.release)}"' in policy else f"the policy is {policy!r}"


def breaker(fleet, host):
    state, status = host.stats()["breakers"]["engine"], _scan(host).status
    if (status, state["state"], state["votes"]) != (200, "closed", 0):
        return f"a scan gets {status}, and the breaker is {state}"
    return None


def slots(fleet, host):
    """For when no client has a request in flight."""
    found = host.stats()["slots"]
    held = [
        its["in_use"] + its.get("waiting", 0) for kind in found.values() for its in kind.values()
    ]
    return str(found) if any(held) else None


def semaphore(fleet, host):
    """For when no client has a request in flight: one caller can then take every slot."""
    state = host.stats()["semaphores"]["soak"]
    status = host.server.get(f"/hold/{SLOTS}").status
    if (status, state["in_use"], state["waiting"]) != (200, 0, 0):
        return f"taking every slot gets {status}, and the semaphore is {state}"
    return None


def wait_for(fleet, checks, since):
    """A ``Recovery`` for each check on each host. A host's checks must pass in their order."""
    left = {name: list(checks) for name in fleet.hosts}
    deadline, found = time.monotonic() + TIMEOUT, []
    while any(left.values()):
        for name, pending in left.items():
            while pending:
                is_last_chance = time.monotonic() > deadline
                try:
                    trouble = pending[0](fleet, fleet.hosts[name])
                except (OSError, HTTPException) as error:
                    trouble = repr(error)
                if trouble and not is_last_chance:
                    break
                what = pending.pop(0).__name__
                found.append(Recovery(what, name, time.monotonic() - since, trouble))
        time.sleep(0.1 * any(left.values()))
    return found
