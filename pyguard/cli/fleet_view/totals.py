"""Adds hosts' reports up into the shape of ``guard.stats()``, and finds the fleet's rates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

from pyguard._control.reports import State
from pyguard.cli.fleet_view.shapes import COUNTERS, conform
from pyguard.cli.fleet_view.survey import Host

Stats = dict[str, Any]

_ROWS = 100
_TOP_KEYS_LAST = 1800  # seconds: an idle host would have begun to forget its own by then


def _add(one: Any, other: Any) -> Any:
    """Add numbers, or dicts or lists of them. ``None`` is one that is missing."""
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, dict):
        return {name: _add(one.get(name), other.get(name)) for name in one | other}
    if isinstance(one, list):
        return [_add(*pair) for pair in zip_longest(one, other)]
    return one + other


def add_counters(counters: Iterable[Stats]) -> Stats:
    total: Stats = reduce(_add, counters, conform({}, COUNTERS))
    return total


def _by_name(tables: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for table in tables:
        for name, its in table.items():
            found[name].append(its)
    return found


def _slots(hosts: Sequence[Stats], *, is_shared: bool = False) -> Stats:
    """Each host has a limit of its own, unless they share one through Redis."""
    limits = [its["limit"] for its in hosts if its["limit"] is not None]
    limit = "auto" if "auto" in limits else (max if is_shared else sum)(limits) if limits else None
    found = {figure: sum(its[figure] for its in hosts) for figure in ("in_use", "waiting")}
    return found | {"limit": limit}


def _top_lists(hosts: Sequence[Stats]) -> Stats:
    found = {}
    for title in "heaviest", "refused":
        counts = Counter[str]()
        for row in (row for its in hosts for row in its[title]):
            counts[row["key"]] += row["count"]
        rows = sorted(counts.items(), key=lambda row: (-row[1], row[0]))[:_ROWS]
        found[title] = [{"key": key, "count": count} for key, count in rows]
    return found


def _top(hosts: Sequence[Host]) -> Stats:
    tops = [it.report["gauges"]["top"] for it in hosts if (it.age or 0) < _TOP_KEYS_LAST]
    rules = _by_name(top["rules"] for top in tops)
    return {
        "rules": {name: _top_lists(lists) for name, lists in rules.items()},
        "overload": _top_lists([top["overload"] for top in tops]),
    }


def _breaker(name: str, running: Sequence[Host]) -> Stats:
    """The hosts in each state, and the worst of the states."""
    hosts: dict[str, list[str]] = {"open": [], "half_open": [], "closed": []}
    for host in running:
        if breaker := host.report["gauges"]["breakers"].get(name):
            hosts[breaker["state"]].append(host.name)
    return {"state": next((state for state in hosts if hosts[state]), "closed"), "hosts": hosts}


def add_up(hosts: Sequence[Host]) -> Stats:
    """Counts are those of running and idle hosts. What holds now comes from the running alone."""
    counted = [host for host in hosts if host.is_counted]
    running = [host for host in counted if host.state == State.RUNNING]
    gauges = [host.report["gauges"] for host in running]
    sections = {section for host in counted for section in host.report["sections"]}
    found = add_counters(host.report["counters"] for host in counted)
    for name in found["rules"].keys() - found["refusals"].keys():
        found["refusals"][name] = conform({}, COUNTERS["refusals"][str])
    found["slots"] = {
        kind: {
            name: _slots(slots)
            for name, slots in _by_name(its["slots"][kind] for its in gauges).items()
        }
        for kind in ("rules", "breakers")
    }
    found["breakers"] = {
        name: counts | _breaker(name, running) for name, counts in found["breakers"].items()
    }
    held, semaphores = _by_name(its["semaphores"] for its in gauges), {}
    for name, counts in found["semaphores"].items():
        slots = _slots(held[name], is_shared="redis" in sections)
        per_key = next((its["per_key"] for its in held[name]), None)
        semaphores[name] = counts | slots | {"per_key": per_key}
    ranges = max((host.report["gauges"]["blocks"]["ranges"] for host in counted), default=0)
    found |= {"semaphores": semaphores, "blocks": found["blocks"] | {"ranges": ranges}}
    ages = [host.report["gauges"]["overload"]["queue_age"] for host in counted]
    if bounds := max((age["bounds"] for age in ages), key=len, default=None):
        found["overload"]["queue_age"] = found["overload"]["queue_age"] | {"bounds": bounds}
    else:
        del found["overload"]
    return found | {"top": _top(counted)}


def _per_second(new: Any, old: Any, seconds: float) -> Any:
    """A name that is new has no rate yet: its count may be an old one, of a rule that is back."""
    if isinstance(new, dict):
        return {name: _per_second(new[name], old[name], seconds) for name in new if name in old}
    if isinstance(new, list):
        return [_per_second(*pair, seconds) for pair in zip(new, old, strict=False)]
    return max(new - old, 0) / seconds


def rates_by_host(hosts: Sequence[Host], before: Sequence[Host]) -> dict[str, Stats]:
    """The rates of each host that answered both times, over the time on its own clock.

    Those of the fleet are their sum. The totals would jump whenever a host came or went.
    """
    earlier = {it.id: it.report for it in before if it.is_counted and it.state == State.RUNNING}
    found = {}
    for host in hosts:
        new, old = host.report, earlier.get(host.id)
        if (
            host.is_counted
            and old
            and new["resets"] == old["resets"]
            and new["clock"] > old["clock"]
        ):
            seconds = (new["clock"] - old["clock"]) / 1e9
            found[host.id] = _per_second(new["counters"], old["counters"], seconds)
    return found
