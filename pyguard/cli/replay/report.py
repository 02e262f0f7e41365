"""Shows a replay in the terminal: its progress, and then its results."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pyguard.cli.replay.logs import Log
from pyguard.cli.text import display, page, styled, table

if TYPE_CHECKING:
    from rich.console import RenderableType


@contextmanager
def progress_bar(logs: Sequence[Log]) -> Iterator[Callable[[], None]]:
    """Give a function that draws the bar, on the standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    sizes = [log.file.size for log in logs]
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Reading", total=None if None in sizes else sum(filter(None, sizes)))

        def draw() -> None:
            lines, done = sum(log.lines for log in logs), sum(log.file.position for log in logs)
            bar.update(task, description=f"{lines:,} lines", completed=done, refresh=True)

        yield draw


def describe_unreadable(line: dict[str, Any]) -> str:
    return f"{line['log']}, line {line['line']}: {line['reason']}: {line['text']}"


def _share(part: int, whole: int) -> str:
    share = 100 * part / whole if whole else 0
    return "<0.01%" if 0 < share < 0.01 else f"{share:.2f}%"


def _rule_row(name: str, rule: dict[str, Any]) -> list[Any]:
    about, lowest = "~" if rule["sampled_one_in"] > 1 else "", rule["lowest_rate"]
    if lowest is None:
        advice = ""
    elif lowest["rate"] is None:
        advice = f"none with burst {lowest['burst']:,}"
    else:
        advice = about + lowest["rate"] + (f", burst {lowest['burst']}" if lowest["burst"] else "")
    return [
        name + (" (shadow)" if rule["shadow"] else ""),
        rule["rate"],
        rule["requests"],
        f"{rule['refused']:,} ({_share(rule['refused'], rule['requests'])})",
        f"{about}{rule['clients_refused']:,} of {about}{rule['clients']:,}",
        advice,
    ]


def _parts(found: dict[str, Any]) -> Iterator["RenderableType"]:
    from rich.console import Group

    requests, lines, rules = found["requests"], found["lines"], found["rules"]
    start, end = (found[each][:19].replace("T", " ") for each in ("from", "to"))
    counts = ", ".join(f"{count:,} {name}" for name, count in requests.items() if name != "total")
    yield Group(
        styled(f"From {start} to {end} UTC"), styled(f"Requests: {requests['total']:,} ({counts})")
    )
    if rules:
        spares = f"Spares {found['spare']:g}%"
        headings = ["Rule", "Rate", ">Requests", ">Refused", ">Clients hit", spares]
        yield table(headings, [_rule_row(*each) for each in rules.items()])
    if rows := [
        [name, its["key"], its["count"], its["requests"] or "", f"{its['log']}:{its['line']}"]
        for name, rule in rules.items()
        for its in rule["top"]
    ]:
        yield table(["Rule", "Client", ">Refused", ">Requests", "First refused at"], rows)
    notes = [f"Rule {name} is not replayed: {why}." for name, why in found["not_replayed"].items()]
    if first := lines["first_unreadable"]:
        notes.append(
            f"Unreadable lines: {lines['unreadable']:,} of {lines['total']:,}. "
            f"The first is {describe_unreadable(first)}"
        )
    bans = [f"Rule {name}: bans: {its['bans']:,}." for name, its in rules.items() if its["bans"]]
    if notes or bans or found["notes"]:
        warnings = [styled(note, "yellow") for note in notes]
        yield Group(*warnings, *map(styled, [*bans, *found["notes"]]))


def show_results(found: dict[str, Any]) -> None:
    display(page(_parts(found)))
