"""The collector of ``pyguard metrics --port``, which outlives the service."""

from collections.abc import Iterable

from click import ClickException
from prometheus_client.core import GaugeMetricFamily, Metric

from pyguard.config.errors import ConfigError
from pyguard.metrics import GuardCollector


class Exporter(GuardCollector):
    def collect(self) -> Iterable[Metric]:
        try:
            families = list(super().collect())
        except (ClickException, ConfigError, OSError):
            families = []
        up = GaugeMetricFamily("pyguard_up", "1 while the guard runs.", value=bool(families))
        return [up, *families]
