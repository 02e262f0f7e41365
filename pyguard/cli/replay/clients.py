"""What is kept about a rule's clients, in bounded memory: a sample of all, and the most refused."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from pyguard.cli.replay.demand import Demand
from pyguard.cli.replay.keys import Client

MAX_REFUSED = 10_000


class Sample:
    """All of the requests of one client in ``one_in``, which doubles whenever the sample is full.

    A client is chosen by a hash with no secret, so the same logs give the same answer. Its value is
    its number of requests, whether any was refused, and then its state under each rate.
    """

    def __init__(self, demands: Sequence[Demand], most: int) -> None:
        self._demands, self._most = demands, most
        self.one_in = 1
        self.clients: dict[Client, list[Any]] = {}

    def add(self, client: Client, now: int, is_refused: bool, has_own_rate: bool) -> None:
        if (seen := self.clients.get(client)) is None:
            while len(self.clients) >= self._most and self._has_place_for(client):
                self.one_in *= 2
                for each in [each for each in self.clients if not self._has_place_for(each)]:
                    del self.clients[each]
            if not self._has_place_for(client):
                return
            states = () if has_own_rate else [demand.start(now) for demand in self._demands]
            seen = self.clients[client] = [0, False, *states]
        seen[0] += 1
        if is_refused:
            seen[1] = True
        if not has_own_rate:
            for index, demand in enumerate(self._demands, 2):
                demand.add(seen[index], now, seen[0])

    def _has_place_for(self, client: Client) -> bool:
        if self.one_in == 1:
            return True
        digest = blake2b(repr(client).encode(), digest_size=8).digest()
        return int.from_bytes(digest) % self.one_in == 0

    def requests_of(self, client: Client) -> int | None:
        return self.clients[client][0] if client in self.clients else None

    def count_refused(self) -> int:
        return self.one_in * sum(seen[1] for seen in self.clients.values())

    def needs(self) -> list[list[float]]:
        """The counts that each client needs, but for those that have rates of their own."""
        return [[state[0] for state in seen[2:]] for seen in self.clients.values() if seen[2:]]


@dataclass(slots=True)
class Refusals:
    count: int
    missed: int  # the most that it may have had before it was last forgotten
    where: tuple[str, int]  # the log and the line of the first that is counted


class MostRefused:
    """Counts each client's refusals. When full, it forgets the lesser half, as Space-Saving does.

    To raise ``missed`` by one takes a refusal of each of half the entries. So no count is short by
    more than 2 / ``MAX_REFUSED`` of all refusals.
    """

    def __init__(self) -> None:
        self.clients: dict[Client, Refusals] = {}
        self.missed = 0

    def add(self, client: Client, log: str, line: int) -> None:
        if (seen := self.clients.get(client)) is None:
            if len(self.clients) >= MAX_REFUSED:
                bounds = {each: its.count + its.missed for each, its in self.clients.items()}
                self.missed = sorted(bounds.values())[MAX_REFUSED // 2]
                for each, bound in bounds.items():
                    if bound <= self.missed:
                        del self.clients[each]
            seen = self.clients[client] = Refusals(0, self.missed, (log, line))
        seen.count += 1

    def top(self, rows: int) -> list[tuple[Client, Refusals]]:
        return heapq.nlargest(rows, self.clients.items(), key=lambda item: item[1].count)
