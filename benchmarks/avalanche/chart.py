"""Draws plots of good answers a second side by side, as a small SVG."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .stage import BARE, PEER, PYGUARD

COLOURS = {BARE: "#d55e00", PEER: "#8c8c8c", PYGUARD: "#0072b2"}
WIDTH, HEIGHT, LEFT, TOP, GAP = 260, 170, 44, 62, 40


class Plot(NamedTuple):
    title: str
    axis: str
    lines: dict[str, list[tuple[float, float]]]
    shaded: Sequence[float] = ()  # from and to


def _ticks(most: float) -> range:
    scale = 10 ** max(0, math.floor(math.log10(max(most, 1) / 2)))
    step = next(scale * each for each in (1, 2, 5, 10) if most / (scale * each) <= 7)
    return range(0, math.floor(most) + 1, step)


def _text(x: float, y: float, text: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{text}</text>'


def _panel(plot: Plot, left: int, highest: float) -> Iterator[str]:
    widest = math.ceil(max(x for line in plot.lines.values() for x, _ in line))

    def across(x: float) -> float:
        return left + WIDTH * x / widest

    def up(y: float) -> float:
        return TOP + HEIGHT * (1 - y / highest)

    if plot.shaded:
        since, until = map(across, plot.shaded)
        yield f'<path d="M{since:.0f} {TOP}H{until:.0f}v{HEIGHT}H{since:.0f}z" fill="#f3efe4"/>'
    for y in _ticks(highest):
        yield f'<path d="M{left} {up(y):.0f}h{WIDTH}" stroke="#ddd"/>'
        yield _text(left - 6, up(y) + 4, y, "end")
    for x in _ticks(widest):
        yield _text(across(x), TOP + HEIGHT + 16, x)
    yield _text(left + WIDTH / 2, TOP - 10, plot.title, more=' font-weight="bold"')
    yield _text(left + WIDTH / 2, TOP + HEIGHT + 34, plot.axis)
    for name, line in plot.lines.items():
        points = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in line)
        yield f'<polyline points="{points}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>'


def draw(plots: Sequence[Plot]) -> str:
    width, height = LEFT + len(plots) * (WIDTH + GAP) - GAP // 2, TOP + HEIGHT + 46
    highest = 1.05 * max(y for plot in plots for line in plot.lines.values() for _, y in line)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(LEFT - 20, 22, "Good answers a second", "start", ' font-size="15"'),
    ]
    for number, name in enumerate(plots[0].lines):
        x = width - 120 * (len(plots[0].lines) - number)
        parts.append(f'<rect x="{x}" y="16" width="18" height="3" fill="{COLOURS[name]}"/>')
        parts.append(_text(x + 24, 22, name, "start"))
    for number, plot in enumerate(plots):
        parts += _panel(plot, LEFT + number * (WIDTH + GAP), highest)
    return "\n".join([*parts, "</svg>\n"])
