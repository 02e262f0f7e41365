"""Judges a record. Each check is a pure function of it."""

import re
from collections import Counter, defaultdict
from functools import partial
from itertools import chain
from math import ceil, inf
from typing import NamedTuple

from tests.soak.bounds import excess
from tests.soak.record import DROPPED, HUNG, Usage
from tests.soak.rules import BAN_SECONDS, DEVICE, FLOOD, FULL_SCANS
from tests.soak.schedule import HOSTS
from tests.soak.service import SLOTS

_ADMITTED = {200, 404, 502, 504}  # 502 and 504 are the service's words for the engine's faults
_DAMAGED = 422  # an upload that was not what its client sent
_EXPECTED = {*_ADMITTED, _DAMAGED, 429, 503, HUNG, DROPPED}
_BAN_SPREADS = 5  # seconds: 50 ms on a machine that is not busy
_ALARMING = re.compile(
    r"Traceback|Exception ignored|Fatal|(ERROR|CRITICAL) pyguard|SIG(?!KILL|TERM|HUP)"
)
_WENT_BACK = "Redis has gone back to older live config"  # the error that a failover may cause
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


def _touch(spans, start, end):
    return sum(span.start <= end and start <= span.end for span in spans)


def semaphore_limit(record):
    """A host never passes the limit. Each that is without Redis adds its share to the fleet's."""
    holders = [each for each in record.answers if each.held]
    running, violations, most = [], [], 0
    for new in sorted(holders, key=lambda each: each.held):
        running = [*(each for each in running if each.held.end > new.held.start), new]
        span = min(each.sent for each in running), new.held.start
        bound = SLOTS + ceil(SLOTS / len(HOSTS)) * _touch(record.outages, *span)
        most = max(most, len(running))
        if len(running) > bound or sum(each.host == new.host for each in running) > SLOTS:
            violations.append(f"held on {[each.host for each in running]} at {new.held.start:.1f}")
    figures = f"{len(holders):,} holders of {SLOTS} slots; at most {most} at once"
    return Verdict(figures, violations if holders else ["nothing was admitted"])


def bans_hold(record):
    """Once any host has told a device that it is banned, none admits it."""
    guesses = [each for each in record.answers if each.client == "guesser"]
    told, first = {}, {}
    for each in sorted(guesses, key=lambda each: each.ended):
        if each.status == 429:
            first[each.device] = min(each.sent, first.get(each.device, inf))
        if each.retry_after > BAN_SECONDS / 2:
            told.setdefault(each.device, each.ended)

    def must_be_refused(guess):
        began, known = first[guess.device], told[guess.device] + _BAN_SPREADS
        return guess.sent > known and not (
            _touch(record.losses, began, guess.ended)
            or _touch(record.outages, guess.sent - _BAN_SPREADS, guess.ended)
            or _touch(chain(*record.freezes.values()), began, known)
        )

    judged = [each for each in guesses if each.device in told and must_be_refused(each)]
    violations = [
        f"host {each.host} admitted {each.device} at {each.sent:.1f}"
        for each in judged
        if each.status in _ADMITTED
    ]
    figures = f"{len(told):,} bans; {len(judged):,} requests that they had to refuse"
    return Verdict(figures, violations if told else ["nobody was banned"])


def uploads_are_whole(record):
    """One that is refused must get its answer too, or ``no_drops`` fails."""
    uploads = [each for each in record.answers if each.client == "uploader"]
    counts = Counter(each.status for each in uploads)
    figures = f"{counts[200]:,} served, {counts[429]:,} refused"
    damaged = _none_of([each for each in uploads if each.status == _DAMAGED], figures)
    return damaged if counts[200] else Verdict(figures, ["nothing was admitted"])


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
    unexplained = [(h, line) for h, line in lines if not (record.losses and _WENT_BACK in line)]
    alarms = [f"host {host}: {line}" for host, line in unexplained if _ALARMING.search(line)]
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
    "A semaphore's limit holds": semaphore_limit,
    "Bans hold": bans_hold,
    "Uploads arrive whole": uploads_are_whole,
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
    "Semaphore slots come back": partial(recovers, "semaphore"),
    "Memory is flat (KiB)": partial(stays_flat, "memory"),
    "Threads are flat": partial(stays_flat, "threads"),
    "Descriptors are flat": partial(stays_flat, "descriptors"),
}


def judge(record):
    names = [name for name in CHECKS if record.has_zookeeper or "ZooKeeper" not in name]
    return {name: CHECKS[name](record) for name in names}
