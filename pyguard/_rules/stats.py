"""A snapshot of the host's counters and breaker states, as dicts."""

import time
from collections.abc import Mapping
from typing import Any

from pyguard._native.gate.snapshot import RecordView, count_keys, count_requests, find_records
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.semaphore import fleet_counts
from pyguard._rules.live_registry import LiveRegistry
from pyguard._state.live_config import OVERRIDE, RULES, ConfigEntry, live_entries
from pyguard._state.manifest import Manifest
from pyguard.breaker import BreakerState
from pyguard.config.semaphore import Settings

_STATES = [state.value for state in BreakerState]


def snapshot(
    attachment: Attachment, registry: LiveRegistry, manifest: Manifest, *, has_votes: bool
) -> dict[str, Any]:
    host = attachment.host
    config = live_entries(ControlBlock(host))
    requests = count_requests(host)
    found: dict[str, Any] = {
        "requests": requests,
        "abandoned": requests.pop("abandoned"),
        "published": RULES in config and config[RULES].content is not None,
        "rules": {},
        "refusals": {},
        "limiters": {},
        "breakers": {},
        "slots": {"rules": {}, "breakers": {}},
        "keys": {
            "max_keys": host.max_keys,
            "in_use": count_keys(attachment),
            "evictions": host.evictions,
        },
    }
    own_rules = registry.rules  # first, as it waits for any that are being compiled
    rules = {rule.name: rule for rule in (*registry.view_rules, *own_rules)}
    for name, record in find_records(host, "rule", registry.names("rule")).items():
        served, refused, shadow, _ = record.counts()
        found["rules"][name] = {"served": served, "refused": refused, "shadow": shadow}
        found["refusals"][name] = {"causes": record.causes(), **record.besides()}
        rule = rules.get(name)
        limit = rule and rule.concurrency
        in_use, waiting = record.slots(limit == "auto")
        if limit or in_use or waiting or (rule and rule.wait):
            found["slots"]["rules"][name] = {"in_use": in_use, "limit": limit, "waiting": waiting}
    for name, record in find_records(host, "limiter", registry.names("limiter")).items():
        served, refused, _, _ = record.counts()
        found["limiters"][name] = {"served": served, "refused": refused}
    described = manifest.read().get("breakers", {})
    for name, record in find_records(host, "breaker", registry.names("breaker")).items():
        settings = registry.breaker_settings(name, described.get(name, {}))
        entry = _breaker(record, settings, config.get(OVERRIDE + name), attachment.now())
        if not has_votes:
            del entry["votes"]
        found["breakers"][name] = entry
        if limit := settings.get("concurrency"):
            found["slots"]["breakers"][name] = {"in_use": record.slots()[0], "limit": limit}
    return found


def semaphore_stats(
    attachment: Attachment, registry: LiveRegistry, given: Mapping[str, Settings]
) -> dict[str, Any]:
    """``given`` has the settings in this process's code. Other workers' are in the manifest."""
    found: dict[str, Any] = {}
    described = registry.manifest.read().get("semaphores", {})
    records = find_records(attachment.host, "semaphore", registry.names("semaphore"))
    for name, record in records.items():
        settings = given.get(name) or described.get(name, {})
        settings = settings | registry.published.semaphores.get(name, {})
        (served, refused, _, _), (in_use, waiting) = record.counts(), record.slots()
        found[name] = {"served": served, "refused": refused, "in_use": in_use, "waiting": waiting}
        found[name] |= {setting: settings.get(setting) for setting in ("limit", "per_key")}
        if attachment.prefix:
            found[name]["fleet"] = fleet_counts(attachment.host, name)
    return found


def _breaker(
    record: RecordView, settings: dict[str, Any], override: ConfigEntry | None, now: int
) -> dict[str, Any]:
    forced = (override.content if override and now < override.expires else None) or {}
    state, why, probes_at, votes = record.breaker(
        now, settings.get("quorum") or 0, forced.get("state")
    )
    until = round(time.time() + (probes_at - now) / 1e9, 3) if probes_at else None
    served, refused, _, failed = record.counts()
    return {
        "served": served,
        "refused": refused,
        "failed": failed,
        "state": _STATES[state],
        "why": why,
        "until": forced["until"] if forced else until,
        "transitions": dict(zip(_STATES, record.transitions(), strict=True)),
        "votes": votes,
    }
