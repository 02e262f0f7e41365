"""One key floods a simulated fleet under ``exact=False``."""

import pytest

from benchmarks.simulation.demand import arrivals, even, exactly_served, overshoot
from benchmarks.simulation.fleet import Fleet

BURST, PERIOD = 1000, 60


@pytest.mark.parametrize(("hosts", "round_trip"), [(3, 0.001), (3, 0.02), (100, 0.001)])
def test_flood_stays_within_a_tenth_of_the_burst(redis_server, hosts, round_trip):
    requests = arrivals(1000, 10, even(hosts))
    fleet = Fleet(redis_server.client, hosts, f"{BURST}/minute", None, round_trip, exact=False)
    served, rate = fleet.run(requests).served, BURST / PERIOD
    assert overshoot(served, rate, BURST) * rate <= BURST / 10
    assert len(served) == pytest.approx(exactly_served(requests, rate, BURST), abs=2)


def test_clients_far_under_their_limit_never_wait(redis_server):
    requests = arrivals(8, 120, even(10))
    fleet = Fleet(redis_server.client, 10, f"{BURST}/minute", exact=False).run(requests)
    assert (len(fleet.served), fleet.waits) == (len(requests), 0)
