"""The options of ``pyguard replay``. The rest is imported on use, so other commands start fast."""

import re
from contextlib import ExitStack, closing

import click

from pyguard.cli import options
from pyguard.cli.text import print_json
from pyguard.config.errors import show
from pyguard.config.keys import TOKEN


def _places(given: tuple[str, ...]) -> dict[str, str]:
    from pyguard.cli.replay.formats import JSON_NAMES, header_field

    places = {}
    for each in given:
        field, _, place = (part.strip() for part in each.lower().partition("="))
        if header := re.fullmatch(rf"header: *({TOKEN})", field):
            field = header_field(header[1])
        if not (header or field in JSON_NAMES) or not 0 < len(place) <= 200:
            raise click.UsageError(
                f"--field {show(each)}: give one of {', '.join(JSON_NAMES)} or header:NAME, then "
                '"=", and then its name in JSON or its column, as in header:X-Api-Key=10.'
            )
        if place.isdecimal() and int(place) < 5:
            raise click.UsageError(f"--field {show(each)}: the first column to give is 5.")
        places[field] = place
    return places


@click.command()
@click.argument("rules")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("--base", metavar="FILE", help="A config file, over which RULES is published.")
@click.option(
    "--field", "fields", multiple=True, metavar="FIELD=PLACE", help="Where it is logged. Repeats."
)
@click.option(
    "--spare", default=99.9, metavar="PERCENT", help="Clients that the lowest rate spares: 99.9."
)
@click.option(
    "--top",
    default=10,
    type=click.IntRange(0, 1000),
    metavar="N",
    help="Clients for each rule: 10.",
)
@click.option("--show-keys", is_flag=True, help="Show keys that are not addresses.")
@options.as_json
def replay(
    rules: str,
    logs: tuple[str, ...],
    base: str | None,
    fields: tuple[str, ...],
    spare: float,
    top: int,
    show_keys: bool,
    as_json: bool,
) -> None:
    """Show what a TOML file's rules would have refused in access logs. It touches no live state.

    A LOG is in the common or combined format or JSON lines, and may be gzipped. - is the standard
    input.
    """
    from fractions import Fraction

    from pyguard.cli.replay.files import LogFile
    from pyguard.cli.replay.report import describe_unreadable, progress_bar, show_results
    from pyguard.cli.replay.results import first_unreadable, results
    from pyguard.cli.replay.rules import read_plan
    from pyguard.cli.replay.run import Replay

    if not 0 < spare <= 100:
        raise click.UsageError("--spare must be over 0, and at most 100.")
    if len(set(logs)) < len(logs):
        raise click.UsageError("A log is given twice, which would double its requests.")
    places, plan = _places(fields), read_plan(rules, base)
    with ExitStack() as cleanup:
        files = [LogFile(path, cleanup) for path in logs]
        run = cleanup.enter_context(closing(Replay(plan, files, places)))
        with progress_bar(run.logs) as draw:
            run.run(draw)
        if not run.first:
            line = first_unreadable(run, show_keys=show_keys)
            why = line and describe_unreadable(line)
            why = why or next((file.damage for file in files if file.damage), "there are no lines")
            raise click.ClickException(f"no request can be read; {why}")
        found = results(run, Fraction(str(spare)), top, show_keys=show_keys)
    return print_json(found) if as_json else show_results(found)
