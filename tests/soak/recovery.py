"""Waits for the hosts to be well again. Each check returns what is still wrong, or ``None``."""

import time
from http.client import HTTPException

from tests.soak.load import REALTIME, new_device
from tests.soak.record import TIMEOUT, Recovery
from tests.soak.rules import marker


def _scan(host):
    return host.server.get(REALTIME, {"X-Device-Id": new_device()})


def workers(fleet, host):
    found = host.workers()
    if len(found) != host.size or host.retired.intersection(found):
        return f"{len(found)} workers, {len(host.retired.intersection(found))} of them retired"
    return None


def redis(fleet, host):
    """A worker that has connected goes on alone until Redis has run a script for it."""
    state = host.stats()["redis"]
    ready = sum(client["cmd"].startswith("eval") for client in fleet.redis.client.client_list())
    everyone = sum(each.size for each in fleet.hosts.values())
    if not state["connected"] or state["hosts"] != len(fleet.hosts) or ready != everyone:
        return f"{state}, and {ready} connections from {everyone} workers"
    return None


def zookeeper(fleet, host):
    state = host.stats()["zookeeper"]
    whole = {"connected": True, "in_outage": False, "hosts": len(fleet.hosts)}
    return None if state == whole else str(state)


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
