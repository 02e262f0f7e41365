"""Rates and sparklines, from successive readings of the counters."""

from collections import deque
from collections.abc import Iterator
from typing import Any

Path = tuple[str, ...]  # to a figure in the stats

LENGTH = 20
_BARS = "▁▂▃▄▅▆▇█"


def _figures(stats: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, float]]:
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _figures(value, (*path, name))
        elif isinstance(value, int | float):
            yield (*path, name), value


class History:
    def __init__(self) -> None:
        self._last: dict[Path, float] = {}
        self._at = 0.0
        self._rates: dict[Path, deque[float]] = {}

    def add(self, stats: dict[str, Any], now: float) -> None:
        figures, last = dict(_figures(stats)), self._last
        # A counter falls only when the state file is new.
        rises = {path: max(figures[path] - last[path], 0) for path in figures.keys() & last.keys()}
        self._append({path: rise / (now - self._at) for path, rise in rises.items()})
        self._last, self._at = figures, now

    def add_rates(self, rates: dict[str, Any]) -> None:
        """Add a reading that is of rates already, in the shape of the stats."""
        self._append(dict(_figures(rates)))

    def _append(self, rates: dict[Path, float]) -> None:
        self._rates = {path: self._rates.get(path, deque(maxlen=LENGTH)) for path in rates}
        for path, rate in rates.items():
            self._rates[path].append(rate)

    def rate(self, *path: str) -> float:
        return self._rates[path][-1] if path in self._rates else 0

    def sparkline(self, *path: str) -> str:
        """Recent rates as bars, scaled to their peak. The lowest bar means zero."""
        rates = self._rates.get(path, ())
        peak = max(rates, default=0)
        bars = [_BARS[max(1, round(rate / peak * 7)) if rate else 0] for rate in rates]
        return "".join(bars).rjust(LENGTH)
