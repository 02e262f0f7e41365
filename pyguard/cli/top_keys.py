"""Lays out the most refused and the heaviest keys, for ``status`` and ``top``."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from pyguard.cli.text import table

if TYPE_CHECKING:
    from rich.console import RenderableType

ROWS = 5  # of each rule; --json has all
_BLANK = {"key": "", "count": ""}


def _rows(title: str, lists: dict[str, Any]) -> Iterator[list[Any]]:
    pairs = zip_longest(lists["refused"][:ROWS], lists["heaviest"][:ROWS], fillvalue=_BLANK)
    for number, (refused, heavy) in enumerate(pairs):
        yield [
            "" if number else title,
            refused["key"],
            refused["count"],
            heavy["key"],
            heavy["count"],
        ]


def _title(name: str, counts: dict[str, int]) -> str:
    return f"{name} (shadow)" if counts.get("shadow") and not counts.get("refused") else name


def top_key_tables(stats: dict[str, Any]) -> list["RenderableType"]:
    """One table, or none if no key is listed."""
    top = stats["top"]
    titled = [
        (_title(name, stats["rules"].get(name, {})), its) for name, its in top["rules"].items()
    ]
    rows = [row for each in (*titled, ("(shedding)", top["overload"])) for row in _rows(*each)]
    headings = ["Last 30-60 min", "Most refused", ">Refused", "Heaviest", ">Requests"]
    return [table(headings, rows)] if rows else []
