"""Terminal output. Names and paths are untrusted, so never treated as markup or escape codes."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from pyguard._state.manifest import CODE

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

    Cell = str | int | Text

# rich is imported on use: it takes longer to load than `status --json` takes to run.


def safe(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    click.echo(safe(text))


def warn(text: str) -> None:
    click.echo(f"pyguard: {safe(text)}", err=True)


def setting_text(value: object) -> str:
    """A setting's value, much as TOML has it."""
    text = "(none)" if value is None else json.dumps(value, ensure_ascii=False)
    return text.replace(json.dumps(CODE), "(code)")


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def styled(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(safe(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence["Cell"]]) -> "RenderableType":
    """Build a table. A heading that starts with ">" marks a right-aligned column of figures."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        if heading.startswith(">"):
            made.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            made.add_column(heading, overflow="fold")
    for row in rows:
        texts = [f"{cell:,}" if isinstance(cell, int) else cell for cell in row]
        made.add_row(*[styled(cell) if isinstance(cell, str) else cell for cell in texts])
    return made


def page(parts: Iterable["RenderableType"]) -> "RenderableType":
    """Stack the parts, with a blank line between them."""
    from rich.console import Group

    return Group(*[each for part in parts for each in (styled(""), part)][1:])


def display(content: "RenderableType") -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:  # each row on one line, for grep
        console.width = 1000
    console.print(content)


def span(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"
