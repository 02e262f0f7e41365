"""Keeps live config, votes and reports in three hashes in Redis, which it polls.

Each call is a script with one key, so it works with any proxy, cluster or ACL that buckets do.
"""

import re
import socket
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import quote, unquote

from pyguard._control.entries import BLOCKS, KINDS, encode
from pyguard._control.reports import KEEP_IDLE_SECONDS, MAX_HOSTS, MAX_STORED
from pyguard._control.store import (
    Failure,
    Member,
    Snapshot,
    Stored,
    StoredReport,
    Votes,
    Write,
    Written,
    checksum_of,
)
from pyguard._redis.client import Client
from pyguard._redis.settings import Deployment
from pyguard._redis.wire import Script, WrongReply
from pyguard.config.errors import show

_LIVE = Script(__package__, "live.lua")
_VOTES = Script(__package__, "votes.lua")
_REPORTS = Script(__package__, "reports.lua")

_CALL_SECONDS = 3
_HOST_LIFE_MS = 10_000  # a host and its votes count for this long after its last poll
_CONFIG_LIFE_MS = 90 * 86_400_000  # the live config expires this long after the fleet's last poll
_BATCH = 200  # writes in one call
_REPORT_BATCH = 20  # reports in one reply, so that reading them never holds Redis up
_LATEST = 10**15 - 1  # the highest version
_VALUE = re.compile(rb"([0-9]{1,15})(?: (.*))?", re.DOTALL)
_PAGE = re.compile(BLOCKS + "[0-9a-f]{2}")
# What an ACL's refusal says. Inside a script, that depends on the version of Redis.
_FORBIDDEN = re.compile("NOPERM|ACL failure|The user executing the script")
# Each kind, and the bytes of a value that has a version and too much JSON.
_SIZES = [str(word).encode() for kind, its in KINDS.items() for word in (kind, its.largest + 20)]


def _fields(reply: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Yield each field with its value, or with ``None`` if that is known already."""
    at = 0
    while at < len(reply):
        start = reply.index(b"\n", at) + 1
        field, value = map(int, reply[at:start].split())
        if field < 0:  # it would read the same line for ever
            raise WrongReply
        at = start + field + max(value, 0)
        yield reply[start : start + field], None if value < 0 else reply[start + field : at]


def _stored(value: bytes) -> Stored:
    if found := _VALUE.fullmatch(value):
        return Stored(int(found[1]), found[2])
    return Stored(0, value, "it does not begin with a version")


def _lines(text: bytes) -> list[list[str]]:
    """Split text into lines of words, which are percent-encoded."""
    lines = text.decode(errors="replace").split("\n")
    return [[unquote(word) for word in line.split(" ")] for line in lines]


class RedisControlStore:
    """A ``ControlStore``, in keys that begin with ``prefix``."""

    name = "Redis"
    connect_seconds = 0.0
    rejoin_seconds = 3.0
    keeps_local_entries = True  # release 0.1 keeps its entries on the host, even with Redis

    def __init__(self, deployment: Deployment, prefix: bytes, identity: int) -> None:
        self._deployment = deployment
        self._client = Client(deployment, _CALL_SECONDS)
        self._live_key, self._votes_key = prefix + b"live", prefix + b"votes"
        self._reports_key = prefix + b"reports"
        self.fleet = checksum_of(self._live_key)
        self._host = f"{identity:016x}"
        self._hostname = socket.gethostname() or self._host
        # The last replies, and what the scripts call them: they do not send the same one again.
        self._snapshot, self._stamp = Snapshot(None, 0, {}), b"-"
        self._votes, self._tally = Votes(1, {}), b"-"
        self._seen: dict[str, bytes] = {}  # the text of each version in the snapshot
        # Its pages of blocks. Sending 10,000 blocks would hold Redis up for several milliseconds.
        self._known: dict[str, bytes] = {}
        self._last_ask = 0
        self._reports: dict[str, StoredReport] = {}

    def invalidate(self) -> None:
        self._stamp = self._tally = b"-"

    def close(self) -> None:
        self._client.close()

    def place_of(self, subject: str) -> str:
        return f"Redis field {show(subject)}"

    def explain(self, error: Exception) -> Failure:
        cause = self._deployment.describe(error)
        if _FORBIDDEN.search(cause):
            return Failure(f"{cause[:200]}: check the ACL of its user", True)
        return Failure(cause[:200], False)

    def _call_votes(self, operation: bytes, *arguments: bytes) -> tuple[bytes, bytes]:
        words = [operation, b"%d" % _HOST_LIFE_MS, *arguments]
        first, _, rest = self._client.run(_VOTES, [self._votes_key], words).partition(b"\n")
        return first, rest

    def exchange_votes(self, own: Collection[str]) -> Votes:
        names = [self._hostname, *sorted(own)]
        about = " ".join(quote(name, safe="", errors="replace") for name in names).encode()
        line, rest = self._call_votes(b"vote", self._tally, self._host.encode(), about)
        tally, asked = line.partition(b" ")[::2]
        self._last_ask = int(asked) if asked.isdigit() and len(asked) <= 16 else 0
        if tally != self._tally:
            (hosts, *_), *voters = _lines(rest)
            if re.fullmatch("[0-9]{1,9}", hosts):  # or it is junk, which the next count replaces
                others = [name for host, *its in voters if host != self._host for name in set(its)]
                self._votes, self._tally = Votes(int(hosts), Counter(others)), tally
        return self._votes

    def members(self) -> dict[str, Member]:
        lines = [line for line in _lines(self._call_votes(b"list")[1]) if len(line) > 1]
        return {host: Member(name[:255], host == self._host, votes) for host, name, *votes in lines}

    def _call_reports(self, *words: bytes) -> bytes:
        return self._client.run(_REPORTS, [self._reports_key], words)

    def ask(self) -> int:
        now = int(self._call_reports(b"time"))  # in a cluster, the votes may be on another clock
        self._call_votes(b"ask")
        return now

    def last_ask(self) -> int:
        return self._last_ask

    def send_report(self, data: bytes, keep: int) -> bool:
        lives = [b"%d" % (seconds * 1000) for seconds in (keep, KEEP_IDLE_SECONDS)]
        reply = self._call_reports(b"send", b"%d" % MAX_HOSTS, self._host.encode(), *lives, data)
        return reply == b"1"

    def reports(self) -> dict[str, StoredReport]:
        found, changed = {}, []
        for line in self._call_reports(b"list", b"%d" % MAX_HOSTS).splitlines():
            host, at = line.split()
            if (known := self._reports.get(host.decode())) and known.time == int(at):
                found[host.decode()] = known
            else:
                changed.append(host)
        for start in range(0, len(changed), _REPORT_BATCH):
            batch = changed[start : start + _REPORT_BATCH]
            for head, data in _fields(self._call_reports(b"read", b"%d" % MAX_STORED, *batch)):
                host, at = head.split()
                found[host.decode()] = StoredReport(int(at), data or b"")
        self._reports = found
        return found

    def _call_live(self, operation: bytes, arguments: Sequence[bytes]) -> bytes:
        words = [operation, b"%d" % _CONFIG_LIFE_MS, *arguments]
        return self._client.run(_LIVE, [self._live_key], words)

    def read(self) -> Snapshot:
        words = [self._stamp, b" %b " % b" ".join(self._known.values()), *_SIZES]
        stamp, _, rest = self._call_live(b"read", words).partition(b"\n")
        if stamp == self._stamp:
            return self._snapshot
        root, revision, _ = map(int, stamp.split())
        entries, seen, known, problems = {}, {}, {}, []
        for field, value in _fields(rest):
            try:
                subject = field.decode()
            except UnicodeDecodeError:
                place = self.place_of(field.decode(errors="replace"))
                problems.append(f"{place} is ignored: its name is not UTF-8")
                continue
            if value is None:
                entries[subject] = self._snapshot.entries[subject]
                seen[subject], known[subject] = self._seen[subject], self._known[subject]
                continue
            entries[subject] = _stored(value)
            seen[subject] = value[:20].removesuffix(value[:20].lstrip(b"0123456789"))
            if _PAGE.fullmatch(subject):
                known[subject] = b"%b=%b:%d" % (field, seen[subject], len(value))
        if root == self._snapshot.root and 0 < revision < self._snapshot.revision:
            problems.append(
                "Redis has gone back to older live config, as after a failover or from a backup; "
                "repeat any change that is missing"
            )
        self._snapshot = Snapshot(root or None, revision, entries, problems)
        self._stamp, self._seen, self._known = stamp, seen, known
        return self._snapshot

    def _change(self, changes: Sequence[tuple[str, bytes, bytes]]) -> dict[str, int]:
        """Send subjects with their versions and JSON, and return the versions that were stored."""
        versions: dict[str, int] = {}
        self._stamp = b"-"
        for start in range(0, len(changes), _BATCH):
            batch, arguments = changes[start : start + _BATCH], []
            for subject, version, data in batch:
                arguments += [subject.encode(), self._seen.get(subject, b"-"), version, data]
            stored = map(int, self._call_live(b"write", arguments).split())
            versions |= {each[0]: its for each, its in zip(batch, stored, strict=True) if its}
        return versions

    def write(self, writes: Sequence[Write]) -> Written:
        changes = [
            (
                write.subject,
                b"%b%d" % (b"=" if write.is_exact else b">", min(write.version, _LATEST)),
                b"" if write.content is None else encode(write.content),
            )
            for write in writes
        ]
        return Written(self._change(changes), {})

    def forget(self, subjects: Sequence[str]) -> None:
        self._change([(subject, b"-", b"") for subject in subjects])

    def mark_restored(self, root: int, revision: int) -> None:
        """Release 0.1 keeps no live config in Redis."""
