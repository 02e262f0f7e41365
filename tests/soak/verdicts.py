"""Judges a record. Each check is a pure function of it."""

import re
from collections import Counter, defaultdict
from functools import partial
from math import inf
from typing import NamedTuple

from tests.soak.bounds import excess
from tests.soak.record import DROPPED, HUNG, Usage
from tests.soak.rules import DEVICE, FLOOD, FULL_SCANS

_ADMITTED = {200, 404, 502, 504}  # 502 and 504 are the service's words for the engine's faults
_EXPECTED = {*_ADMITTED, 429, 503, HUNG, DROPPED}
_ALARMING = re.compile(
    r"Traceback|Exception ignored|Fatal|(ERROR|CRITICAL) pyguard|SIG(?!KILL|TERM)"
)
# For a host: pools of threads fill by need, and a new worker's heap has yet to grow.
SLACK = Usage(memory=8192, threads=8, descriptors=8)


class Verdict(NamedTuple):
    figures: str
    violations: list[str]


def _admitted(record, client, by):
    groups = defaultdict(list)
    for answer in record.answers:
        if answer.client == client and answer.status in _ADMITTED:
            groups[by(answer)].append(answer)
    return groups


def _bounded(groups, limit, outages=(), losses=()):
    found = {name: excess(answers, limit, outages, losses) for name, answers in groups.items()}
    violations = [f"{name}: {over:.1f} over" for name, over in found.items() if over > 0]
    count, room = sum(map(len, groups.values())), -max(found.values(), default=-inf)
    figures = f"{count:,} admitted; at the closest, {room:.2f} under the bound"
    return Verdict(figures, violations if groups else ["nothing was admitted"])


def device_limit(record):
    devices = _admitted(record, "greedy", lambda answer: f"device {answer.device}")
    return _bounded(devices, DEVICE, record.outages, record.losses)


def leased_limit(record):
    everyone = _admitted(record, "flood", lambda _: "the fleet")
    return _bounded(everyone, FLOOD, record.outages, record.losses)


def concurrency_limit(record):
    hosts = _admitted(record, "full", lambda answer: f"host {answer.host}")
    scans = {name: [each for each in its if each.status == 200] for name, its in hosts.items()}
    return _bounded(scans, FULL_SCANS)


def _none_of(answers, figures):
    counts = Counter((each.host, each.client, each.status) for each in answers)
    violations = [
        f"host {h}, {client}: {n} x {status}" for (h, client, status), n in counts.items()
    ]
    return Verdict(figures, violations)


def new_devices_pass(record):
    theirs = [each for each in record.answers if each.client in ("crowd", "full")]
    return _none_of([each for each in theirs if each.status == 429], f"{len(theirs):,} devices")


def nothing_hangs(record):
    slowest = max((each.ended - each.sent for each in record.answers), default=0)
    hung = [each for each in record.answers if each.status == HUNG]
    return _none_of(hung, f"{len(record.answers):,} requests; the slowest took {slowest:.1f} s")


def no_errors(record):
    counts = Counter(str(each.status) for each in record.answers)
    figures = ", ".join(f"{count:,} x {status}" for status, count in sorted(counts.items()))
    return _none_of([each for each in record.answers if each.status not in _EXPECTED], figures)


def no_drops(record):
    def is_explained(answer):
        spans = record.replacements.get(answer.host, [])
        return any(answer.sent < span.end and span.start < answer.ended for span in spans)

    dropped = [each for each in record.answers if each.status == DROPPED]
    figures = f"{sum(map(is_explained, dropped))} went with a worker that was killed or reloaded"
    return _none_of([each for each in dropped if not is_explained(each)], figures)


def clean_logs(record):
    lines = [(host, line) for host, log in record.logs.items() for line in log.splitlines()]
    alarms = [f"host {host}: {line}" for host, line in lines if _ALARMING.search(line)]
    return Verdict(f"{len(lines):,} lines", alarms)


def recovers(what, record):
    found = [each for each in record.recoveries if each.what == what]
    slowest = max((each.seconds for each in found), default=0)
    troubles = [f"host {each.host}: {each.trouble}" for each in found if each.trouble]
    return Verdict(f"within {slowest:.1f} s", troubles if found else ["it was never checked"])


def stays_flat(what, record):
    """The least of the run's last third, against the most of its first: spikes are no leaks."""
    figures, violations = [], []
    for host, usage in record.usage.items():
        readings, third = [getattr(each, what) for each in usage], max(1, len(usage) // 3)
        early, late = max(readings[:third]), min(readings[-third:])
        figures.append(f"{host}: {early:,} to {late:,}")
        if late > early + getattr(SLACK, what):
            violations.append(f"host {host}: {readings}")
    return Verdict("; ".join(figures), violations if figures else ["it was never read"])


CHECKS = {
    "A device's limit holds": device_limit,
    "A leased limit holds": leased_limit,
    "A concurrency limit holds": concurrency_limit,
    "New devices are not limited": new_devices_pass,
    "Nothing hangs": nothing_hangs,
    "No 500": no_errors,
    "No connection is dropped": no_drops,
    "No error is logged": clean_logs,
    "Workers are replaced": partial(recovers, "workers"),
    "Redis is rejoined": partial(recovers, "redis"),
    "ZooKeeper is rejoined": partial(recovers, "zookeeper"),
    "Rules reach every host": partial(recovers, "rules"),
    "Breakers close": partial(recovers, "breaker"),
    "Slots come back": partial(recovers, "slots"),
    "Memory is flat (KiB)": partial(stays_flat, "memory"),
    "Threads are flat": partial(stays_flat, "threads"),
    "Descriptors are flat": partial(stays_flat, "descriptors"),
}


def judge(record):
    return {name: check(record) for name, check in CHECKS.items()}
