"""A Prometheus collector. Its figures are the whole host's, whichever worker is scraped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from pyguard.guard import Guard, parts_of

__all__ = ["GuardCollector"]

_Sample = tuple[Any, ...]  # the values of the labels, and then the figure

# The stats of a guard that has every part and no figures.
_BLANK: dict[str, Any] = {
    "published": False,
    "abandoned": 0,
    "requests": {"refused_by_view": 0},
    **{part: {} for part in ("rules", "refusals", "limiters", "breakers", "semaphores")},
    "slots": {"rules": {}, "breakers": {}},
    "overload": defaultdict(int, shed={}, queue_age={"bounds": [], "counts": [0], "sum": 0}),
    **{part: defaultdict(int) for part in ("blocks", "keys", "redis", "zookeeper")},
}


class GuardCollector(Collector):
    """A Prometheus collector of the whole host's counts. It needs no multiprocess mode.

    prometheus_client.REGISTRY.register(GuardCollector(guard))
    """

    def __init__(self, *guards: Guard) -> None:
        self._guards = guards

    def describe(self) -> Iterable[Metric]:
        """List every metric family, since a registry asks only for names that were described.

        It reads no guard: that would start threads before a fork.
        """
        families = list(_families(_BLANK))
        for family in families:
            family.samples = []
        return families

    def collect(self) -> Iterable[Metric]:
        """Read the guards' metrics. The registry calls this for each scrape."""
        families: dict[str, Metric] = {}
        for stats in self._snapshots():
            for family in _families(stats):
                for sample in family.samples:
                    sample.labels["guard"] = stats["name"]
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        return families.values()

    def _snapshots(self) -> Iterator[dict[str, Any]]:
        for parts in map(parts_of, self._guards):
            parts.registry.poll_breakers()
            yield parts.snapshot()


def _family(kind: Any, name: str, text: str, labels: str, samples: Iterable[_Sample]) -> Any:
    family = kind(f"pyguard_{name}", text, labels=labels.split())
    for *values, figure in samples:
        family.add_metric(values, float(figure))
    return family


_counter, _gauge = partial(_family, CounterMetricFamily), partial(_family, GaugeMetricFamily)


def _each(table: Mapping[str, Mapping[str, Any]], *fields: str) -> list[_Sample]:
    return [(name, field, entry[field]) for name, entry in table.items() for field in fields]


def _one(table: Mapping[str, Mapping[str, Any]], field: str) -> list[_Sample]:
    return [(name, entry[field]) for name, entry in table.items() if field in entry]


def _within(table: Mapping[str, Mapping[str, Any]], field: str) -> list[_Sample]:
    return [(name, *pair) for name, entry in table.items() for pair in entry[field].items()]


def _families(stats: dict[str, Any]) -> Iterator[Metric]:
    yield from _decisions(stats)
    yield from _breakers(stats["breakers"])
    yield from _semaphores(stats["semaphores"])
    yield from _capacity(stats["slots"] | {"semaphores": stats["semaphores"]}, stats["keys"])
    yield _gauge("rules_published", "1 if rules are published.", "", [(stats["published"],)])
    blocks = stats["blocks"]
    yield _gauge("blocks", "Address ranges that are blocked.", "", [(blocks["ranges"],)])
    yield _counter("blocked_requests", "Requests that a block refused.", "", [(blocks["refused"],)])
    for part, families in ("overload", _overload), ("redis", _redis), ("zookeeper", _zookeeper):
        if part in stats:
            yield from families(stats[part])


def _decisions(stats: dict[str, Any]) -> Iterator[Metric]:
    requests, refusals = stats["requests"] | {"abandoned": stats["abandoned"]}, stats["refusals"]
    by_view = requests.pop("refused_by_view")
    yield _counter("requests", "Requests, by outcome.", "outcome", requests.items())
    yield _counter("view_refusals", "Admitted requests that their view refused.", "", [(by_view,)])
    yield _counter(
        "rule_decisions",
        "Requests that a rule matched.",
        "rule outcome",
        _each(stats["rules"], "served", "refused", "shadow")
        + _each(refusals, "refused_elsewhere", "shed"),
    )
    yield _counter(
        "rule_refusals", "Requests that a rule refused.", "rule cause", _within(refusals, "causes")
    )
    yield _counter(
        "rule_view_refusals",
        "Requests that a rule served and their view then refused.",
        "rule",
        _one(refusals, "refused_by_view"),
    )
    yield _counter("rule_bans", "Bans that a rule began here.", "rule", _one(refusals, "bans"))
    yield _counter("rule_errors", "Errors of a rule's callables.", "rule", _one(refusals, "errors"))
    yield _counter(
        "limiter_decisions",
        "Calls of a limiter.",
        "limiter outcome",
        _each(stats["limiters"], "served", "refused"),
    )


def _breakers(breakers: dict[str, Any]) -> Iterator[Metric]:
    states = [
        (name, state, state == entry["state"])
        for name, entry in breakers.items()
        for state in entry["transitions"]
    ]
    forced = [(name, entry["why"] == "forced") for name, entry in breakers.items()]
    calls, moves = _each(breakers, "served", "refused"), _within(breakers, "transitions")
    yield _gauge("breaker_state", "1 for a breaker's current state.", "breaker state", states)
    yield _gauge("breaker_forced", "1 while a breaker is forced.", "breaker", forced)
    yield _gauge("breaker_votes", "Other hosts voting open.", "breaker", _one(breakers, "votes"))
    yield _counter("breaker_calls", "Calls through a breaker.", "breaker outcome", calls)
    yield _counter("breaker_failures", "Failed calls.", "breaker", _one(breakers, "failed"))
    yield _counter("breaker_transitions", "Changes of state.", "breaker to", moves)


def _semaphores(semaphores: dict[str, Any]) -> Iterator[Metric]:
    calls, waiters = _each(semaphores, "served", "refused"), _one(semaphores, "waiting")
    yield _counter("semaphore_decisions", "Slots asked for.", "semaphore outcome", calls)
    yield _gauge("semaphore_waiters", "Callers waiting for a slot.", "semaphore", waiters)


def _capacity(slots: dict[str, Any], keys: dict[str, int]) -> Iterator[Metric]:
    def of_slots(field: str) -> list[_Sample]:
        return [
            (kind, name, figure)
            for kind in ("rule", "breaker", "semaphore")
            for name, figure in _one(slots[kind + "s"], field)
            if isinstance(figure, int)
        ]

    yield _gauge("slots_in_use", "Requests or calls running.", "kind name", of_slots("in_use"))
    yield _gauge("slots_limit", "The concurrency limit.", "kind name", of_slots("limit"))
    yield _gauge("waiters", "Requests waiting.", "rule", _one(slots["rules"], "waiting"))
    yield _gauge("keys", "Buckets in the key table.", "", [(keys["in_use"],)])
    yield _gauge("keys_limit", "The table's max_keys.", "", [(keys["max_keys"],)])
    yield _counter("key_evictions", "Buckets dropped while in use.", "", [(keys["evictions"],)])


def _overload(load: dict[str, Any]) -> Iterator[Metric]:
    yield _gauge("scale_ratio", "The scale of adaptive rules.", "", [(load["scale"],)])
    yield _gauge("cpu_ratio", "The share of CPU in use.", "", [(load["cpu"],)])
    yield _gauge("memory_ratio", "The share of memory in use.", "", [(load["memory"],)])
    yield _counter("shed", "Requests shed by queue age.", "priority", load["shed"].items())
    text = "0 if the server gives no signal of how long requests queue."
    yield _gauge("queue_signal", text, "", [(load["has_signal"],)])
    age = load["queue_age"]
    bounds = [*map(repr, age["bounds"]), "+Inf"]
    buckets = list(zip(bounds, accumulate(age["counts"]), strict=True))
    text = "The estimated delay of requests in queues."
    yield HistogramMetricFamily("pyguard_queue_age_seconds", text, buckets, age["sum"])


def _redis(redis: dict[str, Any]) -> Iterator[Metric]:
    known = [(redis["connected"],)] if redis["connected"] or redis["in_outage"] else []
    yield _gauge("redis_up", "1 while Redis answers, and 0 during an outage.", "", known)
    yield _gauge("redis_hosts", "Hosts last counted through Redis.", "", [(redis["hosts"],)])
    yield _counter("redis_calls", "Script calls sent to Redis.", "", [(redis["calls"],)])
    yield _counter("redis_timeouts", "Calls that timed out.", "", [(redis["timeouts"],)])
    yield _counter("redis_outages", "Outages of Redis.", "", [(redis["outages"],)])


def _zookeeper(state: dict[str, Any]) -> Iterator[Metric]:
    yield _gauge("zookeeper_up", "1 while ZooKeeper is connected.", "", [(state["connected"],)])
    yield _gauge("zookeeper_hosts", "Hosts last seen in ZooKeeper.", "", [(state["hosts"],)])
