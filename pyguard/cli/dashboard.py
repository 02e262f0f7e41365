"""Lays out a guard's stats: totals for ``status``, and with a history, rates for ``top``."""

import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from pyguard.cli.history import LENGTH, History
from pyguard.cli.text import page, span, styled, table
from pyguard.cli.top_keys import top_key_tables

Stats = dict[str, Any]

_OTHER_COLUMNS = 72  # the width of a rule's row without its sparklines
_COLOURS = {"closed": "green", "half_open": "yellow", "open": "bold red"}
_WHY = {"failures": "its own failures", "following": "following the fleet", "forced": "forced"}


class Dashboard:
    def __init__(self, stats: Stats, history: History | None = None) -> None:
        self._stats = stats
        self._history = history
        self._bars = LENGTH

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        self._bars = max(4, (options.max_width - _OTHER_COLUMNS) // 2)
        parts: list[RenderableType] = [Group(*self._summary())]
        for kind, make in ("rules", self._rules), ("breakers", self._breakers):
            if self._stats[kind]:
                parts.append(make())
        parts += top_key_tables(self._stats)
        if limiters := self._stats["limiters"]:
            rows = [[name, *self._flow("limiters", name)] for name in limiters]
            parts.append(table(["Limiter", *self._flow_headings()], rows))
        if self._stats["semaphores"]:
            parts.append(self._semaphores())
        yield page([*parts, *self._footer()])

    def _footer(self) -> Iterator[RenderableType]:
        yield table(["Host", ""], self._host())
        if "fleet" in self._stats:
            yield table(["Fleet", "Votes to open"], map(_member, self._stats["fleet"]))

    def _figure(self, *path: str) -> str:
        if self._history:
            return per_second(self._history.rate(*path))
        value: Any = self._stats
        for name in path:
            value = value[name]
        return f"{value:,}"

    def _flow_headings(self) -> list[str]:
        return [">Served", "", ">Refused", ""] if self._history else [">Served", ">Refused"]

    def _flow(self, *path: str) -> Iterator[Text]:
        for outcome, colour in ("served", "green"), ("refused", "red"):
            yield styled(self._figure(*path, outcome))
            if self._history:
                yield styled(self._history.sparkline(*path, outcome)[-self._bars :], colour)

    def _subtitle(self) -> str:
        return "published rules" if self._stats["published"] else "the rules in the code"

    def _summary(self) -> Iterator[Text]:
        title = styled(self._stats["name"], "bold cyan")
        yield title + styled(f"  {self._subtitle()}", "not bold dim")
        figures = {name: self._figure("requests", name) for name in self._stats["requests"]}
        yield styled(
            "Requests: {served} served ({refused_by_view} then refused by the view), "
            "{refused} refused, {shed} shed, {exempt} exempt".format(**figures)
        )

    def _slots(self, kind: str, name: str) -> str:
        slots = self._stats["slots"][kind].get(name)
        return _in_use(slots, slots["limit"] or None) if slots else ""

    def _causes(self, name: str) -> str:
        causes = self._stats["refusals"][name]["causes"]
        if history := self._history:
            return ", ".join(
                cause for cause in causes if history.rate("refusals", name, "causes", cause)
            )
        return ", ".join(f"{cause} {count:,}" for cause, count in causes.items() if count)

    def _rules(self) -> RenderableType:
        rows = [
            [
                name,
                *self._flow("rules", name),
                self._causes(name),
                self._figure("rules", name, "shadow"),
                self._figure("refusals", name, "shed"),
                self._slots("rules", name),
            ]
            for name in self._stats["rules"]
        ]
        return table(["Rule", *self._flow_headings(), "Why", ">Shadow", ">Shed", "Slots"], rows)

    def _breakers(self) -> RenderableType:
        rows = [
            [
                name,
                *self._flow("breakers", name),
                self._figure("breakers", name, "failed"),
                self._slots("breakers", name),
                styled(breaker["state"], _COLOURS[breaker["state"]]),
                self._why(breaker),
            ]
            for name, breaker in self._stats["breakers"].items()
        ]
        return table(["Breaker", *self._flow_headings(), ">Failed", "Slots", "State", "Why"], rows)

    def _why(self, breaker: Stats) -> str:
        parts = [_WHY[breaker["why"]]] if breaker["why"] else []
        if breaker["until"] is not None:
            verb = "ends" if breaker["why"] == "forced" else "probes"
            parts.append(f"{verb} in {span(breaker['until'] - time.time())}")
        elif breaker["why"] == "forced":
            parts.append("until released")
        if breaker.get("votes"):
            parts.append(f"votes {breaker['votes']}")
        return ", ".join(parts)

    def _semaphores(self) -> RenderableType:
        rows = [
            [
                name,
                *self._flow("semaphores", name),
                _in_use(its, its["limit"]),
                str(its["per_key"] or ""),
                _in_use(its["fleet"], its["limit"]) if its.get("fleet") else "",
            ]
            for name, its in self._stats["semaphores"].items()
        ]
        fleet = "In the fleet" if "redis" in self._stats else ""
        return table(["Semaphore", *self._flow_headings(), "Slots", ">Per key", fleet], rows)

    def _blocks(self) -> Iterator[list[str | Text]]:
        if any((blocks := self._stats["blocks"]).values()):
            refused = self._figure("blocks", "refused")
            yield ["Blocks", f"{blocks['ranges']:,} in force, {refused} refused"]

    def _host(self) -> Iterator[list[str | Text]]:
        keys = self._stats["keys"]
        use = (
            f"{keys['in_use']:,} of {keys['max_keys']:,} ({keys['in_use'] / keys['max_keys']:.0%})"
        )
        yield ["Keys", f"{use}, {self._figure('keys', 'evictions')} evicted"]
        yield from self._blocks()
        if load := self._stats.get("overload"):
            blind = styled("NO SIGNAL from this server: set X-Request-Start in a proxy", "bold red")
            yield ["Queue age", queue_age(load["queue_age"]) if load["has_signal"] else blind]
            readings = f"CPU {load['cpu']:.0%}, memory {load['memory']:.0%}"
            yield ["Load", f"{readings}, scale {load['scale']:.2f}"]
        if redis := self._stats.get("redis"):
            counts = f"calls {self._figure('redis', 'calls')}, timeouts {redis['timeouts']:,}"
            counts += f", outages {redis['outages']:,}"
            yield ["Redis", _health(redis, f"hosts {redis['hosts']}, {counts}")]
        if zookeeper := self._stats.get("zookeeper"):
            yield ["ZooKeeper", _health(zookeeper, f"hosts {zookeeper['hosts']}")]


def per_second(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 10 or not rate else f"{rate:.1f}/s"


def _in_use(slots: Stats, limit: object) -> str:
    text = f"{slots['in_use']}/{'-' if limit is None else limit}"
    return text + (f", {slots['waiting']} waiting" if slots.get("waiting") else "")


def _member(host: Stats) -> list[str]:
    return [host["hostname"] + " (this host)" * host["is_this_host"], ", ".join(host["votes"])]


def _health(server: Stats, details: str) -> Text:
    if not (server["connected"] or server["in_outage"]):
        return Text("not contacted yet")
    word = styled("up", "green") if server["connected"] else styled("DOWN", "bold red")
    return Text.assemble(word, f", {details}")


def queue_age(age: Stats) -> str:
    if not (total := sum(age["counts"])):
        return "none measured"
    bucket = next(at for at, sofar in enumerate(accumulate(age["counts"])) if sofar >= 0.99 * total)
    bounds = age["bounds"]
    tail = f"under {span(bounds[bucket])}" if bucket < len(bounds) else f"over {span(bounds[-1])}"
    return f"mean {span(age['sum'] / total)}, p99 {tail}"
