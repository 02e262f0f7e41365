"""The table at the end of a run. A suite records figures by name, and lists its ``ROWS``."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Figures = Mapping[str, float]  # seconds, bytes, or shares of one

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "%": 0.01, "B": 1, "MB": 1e6, "/s": 1}


class Added(NamedTuple):
    """What a wrapper costs: its figure, less that of the bare thing that it wraps."""

    wrapped: str
    bare: str


class Target(NamedTuple):
    word: str  # "at least", "at most" or "under"
    bound: float

    def is_met(self, value: float) -> bool:
        if self.word == "at least":
            return value >= self.bound
        return value < self.bound or (self.word == "at most" and value == self.bound)


def at_least(bound: float) -> Target:
    return Target("at least", bound)


def at_most(bound: float) -> Target:
    return Target("at most", bound)


def under(bound: float) -> Target:
    return Target("under", bound)


class Row(NamedTuple):
    """With ``other``, the target is for ``other / ours``; without, for ``ours`` in its unit."""

    what: str
    ours: str | Added
    other: str | Added | None = None
    target: Target | None = None
    unit: str = "ns"

    def ratio(self, figures: Figures) -> float:
        ours, other = self._read(self.ours, figures), self._read(self.other or self.ours, figures)
        # Noise can make a difference negative, and then a ratio says nothing.
        return other / ours if ours > 0 and other > 0 else math.nan

    def cells(self, figures: Figures) -> list[str]:
        ours = judged = self._read(self.ours, figures)
        cells, suffix = [self.what, self._show(ours), "", ""], f" {self.unit}"
        if self.other is not None:
            judged, suffix = self.ratio(figures), "x"
            cells[2:] = self._show(self._read(self.other, figures)), times(judged)
        if self.target is None:
            return [*cells, "", ""]
        verdict = "met" if self.target.is_met(judged) else "MISSED"
        return [*cells, f"{self.target.word} {self.target.bound:g}{suffix}", verdict]

    def _read(self, figure: str | Added, figures: Figures) -> float:
        if isinstance(figure, Added):
            return self._read(figure.wrapped, figures) - self._read(figure.bare, figures)
        return figures[figure] / _UNITS[self.unit]

    def _show(self, value: float) -> str:
        return f"{value:,.{0 if abs(value) >= 100 else 1}f} {self.unit}"


def times(ratio: float) -> str:
    return "noise" if math.isnan(ratio) else f"{ratio:,.{1 if ratio >= 2 else 2}f}x"


def table(rows: Iterable[Row], figures: Figures) -> list[str]:
    """The lines of a Markdown table."""
    lines = [["What", "pyguard", "Other", "Ratio", "Target", "Result"]]
    for row in rows:
        try:
            lines.append(row.cells(figures))
        except KeyError:
            lines.append([row.what, "", "", "", "", "not run"])
    return markdown(lines)


def markdown(lines: list[list[str]]) -> list[str]:
    """The first line is the heading."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
