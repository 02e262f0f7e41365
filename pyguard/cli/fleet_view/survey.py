"""Asks the fleet's hosts for reports, waits for them, and finds what state each host is in.

Every time here is the store's, or a span on this machine. No host's date is used.
"""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyguard._control.reports import KEEP_IDLE_SECONDS, KEEP_SECONDS, State
from pyguard._control.store import ControlStore, Member, StoredReport
from pyguard.cli.fleet_view.shapes import read_report

_WAIT_SECONDS = 4.0  # a host polls Redis each second, and a newly elected worker misses one ask
_ASK_AGAIN, _POLL = 1.0, 0.1
_HANDOVER = 3.0  # a host that has just stopped may only be electing another worker
_STOPPED_SHOWN = 300

SILENT, UNREPORTED, UNREADABLE = "silent", "unreported", "unreadable"
_LISTED_FOR = {State.IDLE: KEEP_IDLE_SECONDS, State.STOPPED: _STOPPED_SHOWN}


class Host(NamedTuple):
    id: str
    name: str  # its hostname, with part of its id if another host has the same
    state: str  # a `State`, or one of those above
    age: float | None  # seconds since its last report
    report: Mapping[str, Any]  # see `read_report`; or {"problem": why it is unreadable}
    votes: list[str]

    @property
    def is_counted(self) -> bool:
        return self.state in (State.RUNNING, State.IDLE) and "counters" in self.report


def _named(hosts: list[Host]) -> list[Host]:
    shared = {name for name, count in Counter(it.name for it in hosts).items() if count > 1}
    found = [
        it._replace(name=f"{it.name}#{it.id[:4]}") if it.name in shared else it for it in hosts
    ]
    return sorted(found, key=lambda host: (host.name, host.id))


class Survey:
    """Takes readings through one store."""

    def __init__(self, store: ControlStore) -> None:
        self._store = store
        self._parsed: dict[bytes, Mapping[str, Any]] = {}
        # Hosts that did not answer, with the time of their last report. They are not waited for
        # again until that changes.
        self._given_up: dict[str, int | None] = {}

    def hosts(self) -> list[Host]:
        start, asked_at, next_ask = time.monotonic(), 0, 0.0
        while True:
            if (waited := time.monotonic() - start) >= next_ask:
                now, next_ask = self._store.ask(), waited + _ASK_AGAIN
                asked_at, members = asked_at or now, self._store.members()
            reports = self._store.reports() if asked_at else {}
            hosts = self._classify(reports, members, asked_at)
            awaited = {
                host.id: reports[host.id].time if host.id in reports else None
                for host in hosts
                if host.state in (SILENT, UNREPORTED)
                or (host.state == State.RUNNING and not host.is_counted)
                or (host.state == State.STOPPED and (host.age or 0) < _HANDOVER - waited)
                or (host.state == UNREADABLE and host.id in members)
            }
            if awaited.items() <= self._given_up.items() or waited >= _WAIT_SECONDS:
                self._given_up = awaited
                return _named(hosts)
            time.sleep(_POLL)

    def _classify(
        self, reports: Mapping[str, StoredReport], members: Mapping[str, Member], asked_at: int
    ) -> list[Host]:
        before = self._parsed
        self._parsed = {it.data: before.get(it.data) or _parse(it.data) for it in reports.values()}
        found = {
            each: Host(each, member.hostname, UNREPORTED, None, {}, member.votes)
            for each, member in members.items()
        }
        for each, stored in reports.items():
            report, age = self._parsed[stored.data], max(asked_at - stored.time, 0) / 1000
            state = report.get("state", UNREADABLE)
            if state == State.RUNNING and stored.time < asked_at:
                state = SILENT
            if age <= _LISTED_FOR.get(state, KEEP_SECONDS):
                member = members.get(each, Member(each, False, []))
                name = report.get("hostname") or member.hostname
                found[each] = Host(each, name, str(state), age, report, member.votes)
        return list(found.values())


def _parse(data: bytes) -> Mapping[str, Any]:
    try:
        return read_report(data)
    except ValueError as error:
        return {"problem": str(error)[:200]}
