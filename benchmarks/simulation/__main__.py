"""Prints the simulation's tables: python -m benchmarks.simulation"""

import resource

from benchmarks.report import markdown
from benchmarks.simulation import demand
from benchmarks.simulation.fleet import Fleet
from tests.support.redis import RedisServer

RATE, SECONDS = 5000, 20


def row(client, hosts, spread, load):
    requests = demand.arrivals(RATE * load, SECONDS, spread(hosts))
    fleet = Fleet(client, hosts, f"{RATE}/second").run(requests)
    used = len(fleet.served) / demand.exactly_served(requests, RATE, RATE)
    return [
        f"{hosts:,}",
        spread.__name__,
        f"{load:.0%}",
        f"{demand.overshoot(fleet.served, RATE, RATE) * 1000:.0f} ms",
        f"{max(0, 1 - used):.1%}",
        f"{fleet.calls / SECONDS:,.0f}",
        f"{fleet.waits / len(requests):.1%}",
    ]


def flood_row(client, hosts, round_trip):
    """One key asks for 1,000 a second of "1000/minute", under ``exact=False``, for ten periods."""
    burst, rate = 1000, 1000 / 60
    requests = demand.arrivals(1000, 600, demand.even(hosts))
    fleet = Fleet(client, hosts, f"{burst}/minute", None, round_trip, exact=False).run(requests)
    return [
        f"{hosts:,}",
        f"{round_trip * 1000:g} ms",
        f"{demand.overshoot(fleet.served, rate, burst) * rate / burst:.1%}",
        f"{len(fleet.served):,}",
        f"{demand.exactly_served(requests, rate, burst):,}",
    ]


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each host has a file open
    lines = [["Hosts", "Demand", "Load", "Overshoot", "Unused", "Calls a second", "Waited"]]
    with RedisServer() as server:
        for hosts in (10, 100, 1000):
            for spread in (demand.even, demand.skewed, demand.shifting):
                lines += [row(server.client, hosts, spread, load) for load in (0.8, 2)]
        floods = [["Hosts", "Round trip", "Overshoot", "Served", "By one bucket"]]
        for hosts in (3, 100):
            floods += [flood_row(server.client, hosts, each) for each in (0.001, 0.02)]
    print("\n".join([*markdown(lines), "", *markdown(floods)]))


if __name__ == "__main__":
    main()
