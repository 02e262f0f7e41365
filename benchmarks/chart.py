"""Draws the ratios to peers as bars on a logarithmic scale, in a small SVG."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from html import escape

from benchmarks.report import Figures, Row, times

PEERS = re.compile(
    r"(?<!empty dependency), against (token-bucket|floodgate-rs|limits|circuitbreaker|pybreaker"
    r"|Flask-Limiter|django-ratelimit|slowapi)"
)
DECADES = range(-2, 4)
LABELS, DECADE, LINE, TOP = 420, 90, 20, 52
WINS, LOSES = "#0072b2", "#d55e00"


def _across(ratio: float) -> float:
    return LABELS + DECADE * (max(math.log10(ratio), DECADES[0]) - DECADES[0])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _ratios(rows: Iterable[Row], figures: Figures) -> Iterator[tuple[float, str]]:
    for row in rows:
        with suppress(KeyError):  # it was not run
            if PEERS.search(row.what) and not math.isnan(ratio := row.ratio(figures)):
                yield ratio, row.what


def draw(rows: Iterable[Row], figures: Figures) -> str:
    bars = sorted(_ratios(rows, figures), reverse=True)
    width, height = LABELS + DECADE * (len(DECADES) - 1) + 50, TOP + LINE * len(bars) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(LABELS - 30, TOP - 12, "The peer's time or memory, over pyguard's", "end"),
        _text(_across(1) - 8, 18, "The peer wins", "end"),
        _text(_across(1) + 8, 18, "pyguard wins", "start"),
    ]
    for tick in (10**decade for decade in DECADES):
        parts.append(f'<path d="M{_across(tick):.0f} {TOP - 6}V{height - 6}" stroke="#ddd"/>')
        parts.append(_text(_across(tick), TOP - 12, f"{tick:,}x", "middle"))
    for line, (ratio, what) in enumerate(bars):
        y, end = TOP + LINE * line, _across(ratio)
        colour = WINS if ratio >= 1 else LOSES
        parts += [
            _text(LABELS - 10, y + 11, what, "end"),
            f'<path d="M{_across(1):.0f} {y}H{end:.1f}v14H{_across(1):.0f}z" fill="{colour}"/>',
            _text(max(end, _across(1)) + 5, y + 11, times(ratio), "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])
