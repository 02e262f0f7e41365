"""The collector of ``pyguard metrics --port``, which outlives the service."""

from collections.abc import Iterable

from click import ClickException
from prometheus_client.core import GaugeMetricFamily, Metric

from pyguard.config.errors import ConfigError
from pyguard.metrics import GuardCollector


def _up(value: float | None = None) -> Metric:
    return GaugeMetricFamily("pyguard_up", "1 while the guard runs.", value=value)


class Exporter(GuardCollector):
    def describe(self) -> Iterable[Metric]:
        return [_up(), *super().describe()]

    def collect(self) -> Iterable[Metric]:
        try:
            families = list(super().collect())
        except (ClickException, ConfigError, OSError):
            families = []
        return [_up(bool(families)), *families]
