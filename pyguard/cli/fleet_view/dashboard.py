"""Lays out the fleet's stats as a host's are, with what is amiss first and the hosts last."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from pyguard._control.reports import State
from pyguard.cli.dashboard import Dashboard, Stats, per_second, queue_age
from pyguard.cli.fleet_view.survey import SILENT, UNREADABLE, UNREPORTED
from pyguard.cli.text import span, styled, table

_MOST_WARNINGS = 10
_MOST_NAMES = 3
_COLOURS = {
    State.RUNNING: "green",
    State.IDLE: "",
    SILENT: "bold red",
    UNREPORTED: "yellow",
    UNREADABLE: "yellow",
    State.STOPPED: "dim",
}


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _age(host: Stats) -> str:
    return span(max(int(host["age"]), 1))


def _load(host: Stats) -> list[str]:
    if load := host.get("load"):
        return [f"{load['cpu']:.0%}", f"{load['memory']:.0%}", f"{load['scale']:.2f}"]
    return [""] * 3


def _warnings(hosts: Sequence[Stats]) -> list[Text]:
    """One line for each thing that is amiss, with the hosts that it is true of."""
    found: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for host in hosts:
        if host["state"] == SILENT:
            found["Silent", "not counted"].append(f"{host['name']} (seen {_age(host)} ago)")
    for host in hosts:
        topics = [("Differs", text) for text in host["differences"]]
        if host["state"] == UNREPORTED:
            topics.append(("Not counted", "no report; it is new, a short job, or on pyguard 0.1"))
        if host["state"] == State.RUNNING and "requests" not in host:
            topics.append(("Not counted", "it has only just started"))
        if host["state"] == UNREADABLE:
            topics.append(("Not counted", f"its report cannot be read: {host['problem']}"))
        if host.get("is_cut"):
            topics.append(("Counted in part", "its report was too large"))
        for topic in topics:
            found[topic].append(host["name"])
    lines = [
        styled(f"{title}: {_some(names)}: {text}", "bold red" if title == "Silent" else "yellow")
        for (title, text), names in found.items()
    ]
    if (more := len(lines) - _MOST_WARNINGS) > 0:
        lines[_MOST_WARNINGS:] = [styled(f"...and {more:,} more, which --json lists", "yellow")]
    return lines


def _notes(host: Stats) -> Iterator[str]:
    if host["differences"]:
        yield "rules differ"
    if host.get("redis", {}).get("in_outage"):
        yield "Redis DOWN"
    if host["votes"]:
        yield f"votes: {_some(host['votes'])}"


class FleetDashboard(Dashboard):
    def _subtitle(self) -> str:
        hosts = self._stats["hosts"]
        states = Counter(host["state"] for host in hosts)
        counts = ", ".join(f"{states[state]:,} {state}" for state in _COLOURS if states[state])
        return f"{len(hosts):,} host{'s' * (len(hosts) != 1)}" + (f": {counts}" if hosts else "")

    def _summary(self) -> Iterator[Text]:
        yield from super()._summary()
        yield from _warnings(self._stats["hosts"])
        if not self._stats["hosts"]:
            yield styled("No host has reported. Each does from its first request.", "yellow")

    def _why(self, breaker: Stats) -> str:
        hosts, total = breaker["hosts"], sum(map(len, breaker["hosts"].values()))
        states = [state for state in ("open", "half_open") if hosts[state]]
        return "; ".join(
            f"{state} on {len(hosts[state]):,} of {total:,}: {_some(hosts[state])}"
            for state in states
        )

    def _footer(self) -> Iterator[RenderableType]:
        rows = list(self._blocks())
        if "overload" in self._stats:
            age = self._stats["overload"]["queue_age"]
            recent = self._stats["rates"]["overload"]["queue_age"] if self._history else {}
            rows.append(["Queue age", queue_age(age | recent)])
        if rows:
            yield table(["Fleet", ""], rows)
        if hosts := self._stats["hosts"]:
            load = [">CPU", ">Memory", ">Scale"] * any("load" in host for host in hosts)
            headings = ["Host", "State", ">Served", ">Refused", ">Shed", *load, ""]
            yield table(headings, [self._row(host, has_load=bool(load)) for host in hosts])

    def _row(self, host: Stats, *, has_load: bool) -> list[str | Text]:
        state = host["state"]
        if state != State.RUNNING and host["age"] is not None:
            state += f" {_age(host)}"
        counts, text = (
            (host["rates"], per_second) if self._history else (host.get("requests"), "{:,}".format)
        )
        return [
            host["name"] + " (this host)" * host["is_this_host"],
            styled(state, _COLOURS[host["state"]]),
            *[text(counts[each]) if counts else "" for each in ("served", "refused", "shed")],
            *_load(host) * has_load,
            "; ".join(_notes(host)),
        ]
