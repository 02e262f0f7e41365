"""The collectors of ``pyguard metrics``."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from click import ClickException
from prometheus_client.core import GaugeMetricFamily, Metric

from pyguard.config.errors import ConfigError
from pyguard.metrics import GuardCollector


def _up(value: float | None = None) -> Metric:
    return GaugeMetricFamily("pyguard_up", "1 while the guard runs.", value=value)


class SnapshotCollector(GuardCollector):
    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read

    def _snapshots(self) -> Iterator[dict[str, Any]]:
        yield self._read()


class Exporter(SnapshotCollector):
    """For ``--port``, which outlives the service."""

    def describe(self) -> Iterable[Metric]:
        return [_up(), *super().describe()]

    def collect(self) -> Iterable[Metric]:
        try:
            families = list(super().collect())
        except (ClickException, ConfigError, OSError):
            families = []
        return [_up(bool(families)), *families]
