"""The commands that report: ``status``, ``top`` and ``metrics``."""

import itertools
import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

import click

from pyguard.cli import options
from pyguard.cli.history import History
from pyguard.cli.target import Target
from pyguard.cli.text import display, print_json, safe, say, styled, warn
from pyguard.config.errors import ConfigError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from pyguard.cli.fleet_view.watcher import FleetWatcher

_fleet = click.option("--fleet", is_flag=True, help="Add up all hosts, through Redis or ZooKeeper.")


class Watcher:
    """Reads a guard's stats. It attaches for each reading, so it survives restarts and deploys."""

    def __init__(self, target: Target, *, has_keys: bool = True) -> None:
        self._target, self._has_keys = target, has_keys
        self._lock = threading.Lock()
        self._before: dict[str, Any] | None = None

    def stats(self) -> dict[str, Any]:
        with self._lock, self._target.attach() as guard:
            self._target = self._target._replace(name=guard.name)
            return guard.snapshot_with_keys() if self._has_keys else guard.snapshot()

    def frame(self, stats: dict[str, Any], history: History) -> "RenderableType":
        from pyguard.cli.dashboard import Dashboard

        history.add(stats, time.monotonic())
        before, self._before = self._before or stats, stats
        return Dashboard(_recent(stats, before), history)


def _fleet_watcher(
    target: Target, redis: str | None, *, has_rates: bool
) -> closing["FleetWatcher"]:
    from pyguard.cli.fleet_view.watcher import FleetWatcher

    return closing(FleetWatcher(target, redis, has_rates=has_rates))


def _fleet_status(target: Target, redis: str | None, as_json: bool) -> None:
    with _fleet_watcher(target, redis, has_rates=False) as watcher:
        stats = watcher.stats()
    if as_json:
        return print_json(stats)
    from pyguard.cli.fleet_view.dashboard import FleetDashboard

    return display(FleetDashboard(stats))


@click.command()
@_fleet
@click.option("--hosts", is_flag=True, help="Also list the fleet's hosts and their votes.")
@options.redis_url
@options.as_json
@options.with_target
def status(target: Target, fleet: bool, hosts: bool, redis: str | None, as_json: bool) -> None:
    """Show the host's counts, breakers, slots, load, and the health of its servers."""
    if fleet:
        return _fleet_status(target, redis, as_json)
    with target.attach() as guard:
        stats = guard.snapshot_with_keys()
        if hosts:
            from pyguard.cli.fleet import list_hosts

            stats["fleet"] = list_hosts(guard, redis)
    if as_json:
        return print_json(stats)
    from pyguard.cli.dashboard import Dashboard

    return display(Dashboard(stats))


def _recent(stats: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """The stats, with only the queue ages measured since the previous reading."""
    if "overload" not in stats or "overload" not in before:
        return stats
    age, old = stats["overload"]["queue_age"], before["overload"]["queue_age"]
    counts = [max(new - was, 0) for new, was in zip(age["counts"], old["counts"], strict=True)]
    recent = age | {"counts": counts, "sum": age["sum"] - old["sum"]}
    return stats | {"overload": stats["overload"] | {"queue_age": recent}}


def _beats(interval: float) -> Iterator[None]:
    """Yield at once, and then every ``interval``, counting the time that the caller takes."""
    while True:
        due = time.monotonic() + interval
        yield
        time.sleep(max(due - time.monotonic(), 0))


def frames(watcher: "Watcher | FleetWatcher", interval: float) -> Iterator["RenderableType"]:
    history = History()
    for number, _ in enumerate(_beats(interval)):
        try:
            stats = watcher.stats()
        except click.ClickException as error:
            if not number:
                raise
            yield styled(error.message, "red")
        else:
            yield watcher.frame(stats, history)


@click.command()
@click.option("--interval", "-i", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after so many readings.")
@_fleet
@options.redis_url
@options.as_json
@options.with_target
def top(
    target: Target,
    interval: float,
    count: int | None,
    fleet: bool,
    redis: str | None,
    as_json: bool,
) -> None:
    """Show the same as status, live, with rates. Ctrl-C ends it."""
    if math.isnan(interval):  # FloatRange accepts NaN
        raise click.UsageError("--interval must be a number of seconds.")
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        watcher: Watcher | FleetWatcher = Watcher(target)
        if fleet:
            watcher = cleanup.enter_context(_fleet_watcher(target, redis, has_rates=True))
        if as_json:
            for _ in itertools.islice(_beats(interval), count):
                stats = watcher.stats()
                click.echo(json.dumps({"time": time.time()} | stats))
            return
        coming = frames(watcher, interval)
        first = next(coming)  # it has no rates yet
        if not sys.stdout.isatty():
            for frame in itertools.islice(coming, count):
                display(frame)
                click.echo()
            return
        from rich.live import Live

        with Live(first, screen=count is None, auto_refresh=False) as live:
            live.refresh()
            for frame in itertools.islice(coming, count):
                live.update(frame, refresh=True)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="Serve them on this port until ended.")
@click.option(
    "--bind", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="For --port."
)
@options.as_json
@options.with_target
def metrics(target: Target, port: int | None, bind: str, as_json: bool) -> None:
    """Print the host's metrics as Prometheus text, or serve them."""
    from prometheus_client import CollectorRegistry, generate_latest, start_http_server

    from pyguard.cli.exporter import Exporter, SnapshotCollector

    registry, watcher = CollectorRegistry(), Watcher(target, has_keys=False)
    registry.register((SnapshotCollector if port is None else Exporter)(watcher.stats))
    if port is not None:
        try:
            server, thread = start_http_server(port, bind, registry)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", "it is not an address")
            raise click.ClickException(f"cannot listen on {bind}:{port}: {why}") from None
        try:
            watcher.stats()
        except (click.ClickException, ConfigError, OSError) as error:  # it may have yet to start
            warn(f"for now, pyguard_up is 0: {error}")
        say(f"Serving metrics on {bind}, port {server.server_port}.")
        with suppress(KeyboardInterrupt):
            thread.join()
    elif as_json:
        samples = [each for family in registry.collect() for each in family.samples]
        print_json([{"name": s.name, "labels": s.labels, "value": s.value} for s in samples])
    else:
        lines = generate_latest(registry).decode().split("\n")
        click.echo(
            "\n".join(map(safe, lines) if sys.stdout.isatty() else lines), nl=False, color=True
        )
