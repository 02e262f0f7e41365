"""Reads the fleet's stats, over one connection for as long as that works."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from click import ClickException

from pyguard._control.reports import State
from pyguard.cli.fleet import Fleet, find_fleet
from pyguard.cli.fleet_view.differences import differences
from pyguard.cli.fleet_view.survey import Host, Survey
from pyguard.cli.fleet_view.totals import Stats, add_counters, add_up, rates_by_host
from pyguard.cli.history import History
from pyguard.cli.target import Target

if TYPE_CHECKING:
    from rich.console import RenderableType


def _describe(host: Host) -> Stats:
    found: Stats = {"id": host.id, "name": host.name, "state": host.state, "age": host.age}
    found |= {"votes": host.votes, "problem": host.report.get("problem")}
    if host.is_counted:
        found |= {"requests": host.report["counters"]["requests"], "is_cut": host.report["is_cut"]}
        found["published"] = bool(host.report["published"])
    if host.is_counted and host.state == State.RUNNING:
        gauges, sections = host.report["gauges"], host.report["sections"]
        if "overload" in sections:
            found["load"] = {name: gauges["overload"][name] for name in ("cpu", "memory", "scale")}
        if "redis" in sections:
            found["redis"] = gauges["redis"]
    return found


class FleetWatcher:
    """It needs the local guard only at first, to find the store, so it outlasts this host."""

    def __init__(self, target: Target, redis_url: str | None, *, has_rates: bool) -> None:
        self._fleet: Fleet = find_fleet(target, redis_url)
        self._has_rates = has_rates
        self._connection = ExitStack()
        self._survey: Survey | None = None
        self._before: list[Host] = []

    def close(self) -> None:
        self._connection.close()

    def _hosts(self) -> list[Host]:
        with self._connection as connection:  # a failure closes it, as a ClickException
            survey, self._survey = self._survey, None
            survey = survey or Survey(connection.enter_context(self._fleet.connect()))
            hosts = survey.hosts()
            self._survey, self._connection = survey, connection.pop_all()
        return hosts

    def stats(self) -> Stats:
        """Raises ``ClickException``. The next call then connects again."""
        try:
            hosts = self._hosts()
        except ClickException:
            self._before = []
            raise
        rates, self._before = rates_by_host(hosts, self._before), hosts
        differing, described = differences(hosts, self._fleet.this_host), list[Any]()
        for host in hosts:
            about = _describe(host) | {"is_this_host": host.id == self._fleet.this_host}
            described.append(about | {"differences": differing[host.id]})
            if self._has_rates:
                described[-1]["rates"] = rates[host.id]["requests"] if host.id in rates else None
        found = {"name": self._fleet.name, "hosts": described} | add_up(hosts)
        return found | {"rates": add_counters(rates.values())} if self._has_rates else found

    def frame(self, stats: Stats, history: History) -> "RenderableType":
        from pyguard.cli.fleet_view.dashboard import FleetDashboard

        history.add_rates(stats["rates"])
        return FleetDashboard(stats, history)
