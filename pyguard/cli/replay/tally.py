"""One rule's part of a replay: what it matched and refused, and the rate that clients need."""

import math
from collections import Counter
from fractions import Fraction
from typing import Any

from pyguard.cli.replay.clients import MostRefused, Sample
from pyguard.cli.replay.demand import CalendarDemand, Demand, RollingDemand, lowest_counts
from pyguard.cli.replay.keys import client_of, describe
from pyguard.cli.replay.rules import fields_needed
from pyguard.config import values
from pyguard.config.calendars import UNITS
from pyguard.config.durations import SECOND
from pyguard.config.rule import Rule


def _demand(rule: Rule, period: int) -> Demand:
    cost, zone = values.cost(rule.cost), rule._parsed.zone
    return CalendarDemand(period, cost, zone) if zone else RollingDemand(period, cost, rule.burst)


def _rate_text(count: float, period: int) -> str:
    seconds = f"{period // SECOND}.{period % SECOND:09}".rstrip("0").rstrip(".")
    return f"{count}/{UNITS.get(period) or seconds + 's'}"


class Tally:
    """``most`` is how many clients it may keep."""

    def __init__(self, rule: Rule, most: int) -> None:
        self.rule, self.fields = rule, fields_needed(rule)
        # Whether a request has had a value for the key, or it needs none.
        self.has_had_value = all(part.source == "ip" for part in rule._parsed.key)
        self._demands = [_demand(rule, rate.period) for rate in rule._parsed.rates]
        self.sample, self.most_refused = Sample(self._demands, most), MostRefused()
        self.requests = self.refused = 0
        self.lacking: Counter[int] = Counter()  # requests whose log lacks a field, by that log

    def add(
        self,
        keys: list[tuple[list[Any], bool]],
        address: str,
        now: int,
        is_refused: bool,
        where: tuple[str, int],
    ) -> None:
        self.requests += 1
        for found, has_own_rate in keys:
            client = client_of(found, address)
            self.has_had_value = self.has_had_value or any(found)
            if is_refused:
                self.refused += 1
                self.most_refused.add(client, *where)
            self.sample.add(client, now, is_refused, has_own_rate)
            is_refused = False  # one refusal is one client's

    def _lowest_rate(self, spare: Fraction) -> dict[str, Any] | None:
        if not (needs := self.sample.needs()):
            return None
        counts = lowest_counts(needs, math.floor(len(needs) * (1 - spare / 100)))
        rates = zip(counts, (demand.period for demand in self._demands), strict=True)
        text = None if math.inf in counts else "; ".join(_rate_text(*each) for each in rates)
        return {"rate": text, "burst": self.rule.burst, "clients": len(needs)}

    def summary(self, spare: Fraction, rows: int, *, show_keys: bool) -> dict[str, Any]:
        rule, sample, refused = self.rule, self.sample, self.most_refused
        show_keys = show_keys or rule.show_keys
        rates = [_rate_text(rate.count, rate.period) for rate in rule._parsed.rates]
        estimate = max(sample.count_refused(), len(refused.clients))
        return {
            "rate": "; ".join(rates),
            "shadow": rule.shadow,
            "requests": self.requests,
            "refused": self.refused,
            "clients": len(sample.clients) * sample.one_in,
            "clients_refused": estimate if refused.missed else len(refused.clients),
            "sampled_one_in": sample.one_in,
            "lowest_rate": self._lowest_rate(spare),
            "top": [
                {
                    "key": describe(rule, client, show_values=show_keys),
                    "count": its.count,
                    "count_error": its.missed,
                    "requests": sample.requests_of(client),
                    "log": its.where[0],
                    "line": its.where[1],
                }
                for client, its in refused.top(rows)
            ],
        }
