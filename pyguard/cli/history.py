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
        elif isinstance(value, int):
            yield (*path, name), value


class History:
    def __init__(self) -> None:
        self._last: dict[Path, float] = {}
        self._at = 0.0
        self._rates: dict[Path, deque[float]] = {}

    def add(self, stats: dict[str, Any], now: float) -> None:
        figures, rates = dict(_figures(stats)), {}
        for path in figures.keys() & self._last.keys():
            rates[path] = self._rates.get(path, deque(maxlen=LENGTH))
            # A counter falls only when the state file is new.
            rates[path].append(max(figures[path] - self._last[path], 0) / (now - self._at))
        self._last, self._at, self._rates = figures, now, rates

    def rate(self, *path: str) -> float:
        return self._rates[path][-1] if path in self._rates else 0

    def sparkline(self, *path: str) -> str:
        """Recent rates as bars, scaled to their peak. The lowest bar means zero."""
        rates = self._rates.get(path, ())
        peak = max(rates, default=0)
        bars = [_BARS[max(1, round(rate / peak * 7)) if rate else 0] for rate in rates]
        return "".join(bars).rjust(LENGTH)
