"""What a run saw. Times are on the monotonic clock."""

from dataclasses import dataclass, field
from typing import NamedTuple

TIMEOUT = 60  # seconds for an answer or a recovery. Longer is taken for never.
HUNG, DROPPED = "hung", "dropped"


class Answer(NamedTuple):
    client: str
    host: str
    device: str
    sent: float
    ended: float
    status: int | str  # or HUNG or DROPPED
    retry_after: int = 0
    held: "Span | None" = None  # when its view had a slot of the semaphore


class Outage(NamedTuple):
    """When a host may have been limiting without Redis."""

    start: float
    healed: float  # from then on, the hosts are being counted afresh
    end: float
    times: int = 1  # that it lost Redis meanwhile
    provoked: bool = True


class Span(NamedTuple):
    start: float
    end: float


class Recovery(NamedTuple):
    what: str
    host: str
    seconds: float  # since the last fault ended
    trouble: str | None = None  # what was still wrong at the time-out


class Usage(NamedTuple):
    """Of all of a host's processes together, while it has no requests."""

    memory: int  # KiB that belong to no file
    threads: int
    descriptors: int


@dataclass
class Record:
    has_zookeeper: bool = True
    faults: list = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    losses: list[Span] = field(default_factory=list)  # of Redis's data
    replacements: dict[str, list[Span]] = field(default_factory=dict)  # of each host's workers
    freezes: dict[str, list[Span]] = field(default_factory=dict)  # of one of them
    recoveries: list[Recovery] = field(default_factory=list)
    usage: dict[str, list[Usage]] = field(default_factory=dict)  # of each host, after each storm
    logs: dict[str, str] = field(default_factory=dict)
