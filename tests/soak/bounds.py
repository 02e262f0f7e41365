"""The bound of docs/guide/fleet.md, with what outages add to it, as far as clients can tell."""

from bisect import bisect_left
from math import inf
from typing import NamedTuple

from tests.soak.schedule import HOSTS


class Limit(NamedTuple):
    burst: float
    rate: float  # tokens a second
    cost: float = 1
    lease: float = 0  # the seconds for which leased tokens stay good
    shared: bool = False  # on_outage is "share", and not "local"


def _accrued(limit, outages, at):
    """The tokens that have dripped into Redis's bucket, and those of hosts without it, by then."""
    seconds = at
    for outage in outages:
        seconds += max(0, min(at, outage.healed) - outage.start) / (len(HOSTS) * limit.shared or 1)
        seconds += max(0, min(at, outage.end) - outage.healed)
    return limit.rate * seconds


def excess(admitted, limit, outages=(), losses=()):
    """The most tokens by which any span passed the bound; 0 or less if none did.

    A client knows only that its request was admitted between ``sent`` and ``ended``, so a span is
    charged for those that ended by its end, less those that were sent before its start. Each
    outage or loss of data that touches the span allows one more burst.
    """
    refills = [*losses, *(outage for outage in outages for _ in range(outage.times))]
    starts, ends = sorted(each.start for each in refills), sorted(each.end for each in refills)

    def lead(requests, at, edges):
        allowed = _accrued(limit, outages, at) + limit.burst * bisect_left(edges, at)
        return requests * limit.cost - allowed

    worst, least, sent, ended = -inf, inf, 0, 0
    moments = [(each.sent, False) for each in admitted] + [(each.ended, True) for each in admitted]
    for at, is_end in sorted(moments):
        if is_end:
            ended += 1
            worst = max(worst, lead(ended, at, starts) - least)
        else:
            least = min(least, lead(sent, at, ends))
            sent += 1
    return worst - limit.burst - limit.rate * limit.lease
