"""The interface of the fleet's store of live config, votes and reports: ZooKeeper, or else Redis.

A store only stores. merge.py decides what is written, and what a host applies.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

# A client that has failed for this long is replaced: a ZooKeeper that was restored from older data
# refuses an old client for ever.
NEW_CLIENT_SECONDS = 8.0

Content = dict[str, Any] | None  # None is a withdrawal


class Stored(NamedTuple):
    """An entry as a store holds it. A version is a Unix time in milliseconds."""

    version: int
    data: bytes | None  # JSON; None for a withdrawal
    problem: str | None = None  # why it cannot be read


class Snapshot(NamedTuple):
    """All of a store's live config. A store returns the same object until that may have changed."""

    root: int | None  # when the root was made, as a version; None if there is none
    revision: int  # it rises with each change
    entries: Mapping[str, Stored]  # by subject
    problems: Sequence[str] = ()  # for the log


class Write(NamedTuple):
    """An entry to store. Its version is the store's clock, or ``version`` if that is more."""

    subject: str
    content: Content
    version: int
    is_exact: bool = False  # its version is ``version``, whatever the clock says


class Written(NamedTuple):
    """The results of some writes. One that is in neither has lost a race with another host."""

    versions: dict[str, int]
    refusals: dict[str, str]  # a message for the log


class Votes(NamedTuple):
    hosts: int  # this one included
    others: Mapping[str, int]  # by breaker: how many other hosts vote to open it
    problems: Sequence[str] = ()


class Member(NamedTuple):
    """A host of the fleet, for the command."""

    hostname: str
    is_this_host: bool
    votes: list[str]


class StoredReport(NamedTuple):
    time: int  # when it was stored, in milliseconds on the store's clock
    data: bytes


class Failure(NamedTuple):
    cause: str  # safe to log
    needs_a_person: bool


class ControlStore(Protocol):
    """One host's connection to a store. It connects on use, and raises whatever its client does."""

    name: str  # in logs
    fleet: int  # a checksum of where its root is, never 0
    connect_seconds: float  # a first connection may fail for this long before that is an outage
    rejoin_seconds: float  # after an outage or a loss of data, all hosts are back within this long
    keeps_local_entries: bool  # whether entries that were made without this store stay in force

    def exchange_votes(self, own: Collection[str]) -> Votes:
        """Register this host with the breakers that it votes to open, and count the others."""

    def members(self) -> dict[str, Member]:
        """List the hosts by id, without registering this one."""

    def ask(self) -> int:
        """Ask all hosts for full reports. Returns the time on the reports' clock, or 0 if none."""

    def last_ask(self) -> int:
        """A number that changes with each ``ask``, or 0. It follows ``exchange_votes``."""

    def send_report(self, data: bytes, keep: int) -> bool:
        """Replace this host's report, for ``keep`` seconds. False if too many hosts have one."""

    def reports(self) -> dict[str, StoredReport]:
        """The reports by host's id. Only those that have changed are fetched again."""

    def read(self) -> Snapshot: ...

    def write(self, writes: Sequence[Write]) -> Written:
        """Store each entry, unless it has changed since the last ``read``."""

    def forget(self, subjects: Sequence[str]) -> None:
        """Delete each withdrawal, unless it has changed since the last ``read``."""

    def mark_restored(self, root: int, revision: int) -> None:
        """Tell hosts of release 0.1 that this much of a lost root has been written back."""

    def place_of(self, subject: str) -> str:
        """Say where an entry is stored, for the log."""

    def explain(self, error: Exception) -> Failure: ...

    def invalidate(self) -> None:
        """Have the next calls read everything again."""

    def close(self) -> None:
        """Disconnect, until the next call."""


def checksum_of(place: bytes) -> int:
    return zlib.crc32(place) + 1
