"""The commands ``block``, ``unblock`` and ``blocks``."""

import codecs
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import click

from pyguard._control.publisher import parse_length
from pyguard.cli import options
from pyguard.cli.fleet import catch_up, make_change, sync_with_redis
from pyguard.cli.target import ReadOnlyGuard, Target
from pyguard.cli.text import print_json, say, span
from pyguard.config.errors import read
from pyguard.config.ranges import MAX_BLOCKS, parse_range, range_text

_MAX_BYTES = 10_000_000
_MOST_NAMED = 5

_ranges = click.argument("ranges", nargs=-1, metavar="[RANGE]...")
_files = click.option(
    "--file",
    "-f",
    "files",
    type=click.File("rb"),
    multiple=True,
    help='Read ranges from this file; "-" is the standard input.',
)


def _words(file: BinaryIO) -> Iterator[tuple[str, str]]:
    """Yield each range in a file, after where it is."""
    owner, data = options.read_whole(file, _MAX_BYTES)
    # PowerShell saves UTF-16. A comment may be in any encoding.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        for word in re.findall("[^\\s,\"'\ufeff]+", re.split("[#;]|//", line)[0]):
            yield f"{owner}: line {number}", word


def _parse(guard: ReadOnlyGuard, given: Sequence[tuple[str, str]]) -> list[bytes]:
    parse, found = partial(parse_range, ipv6_prefix=guard.settings.ipv6_prefix), {}
    for owner, word in given:
        found[read(owner, "range", word, parse)] = True
        if len(found) > MAX_BLOCKS:
            raise click.ClickException(f"give at most {MAX_BLOCKS:,} ranges; nothing has changed")
    return list(found)


def _gather(ranges: tuple[str, ...], files: tuple[BinaryIO, ...]) -> list[tuple[str, str]]:
    if not ranges and not files:
        raise click.UsageError("Give a range such as 203.0.113.0/24, or --file.")
    if "-" in ranges:
        files = (*files, sys.stdin.buffer)
    given = [("argument", word) for word in ranges if word != "-"]
    given += [pair for file in files for pair in _words(file)]
    if not given:  # as when the download that was piped in has failed
        raise click.ClickException("there is no range in the input")
    return given


def _subject(ranges: Sequence[bytes]) -> str:
    return f"{range_text(ranges[0])} is" if len(ranges) == 1 else f"{len(ranges):,} ranges are"


def describe(block: dict[str, Any]) -> str:
    if block["from"] == "settings":
        return "in the guard's settings"
    until = block["until"]
    return "until unblocked" if until is None else f"for {span(until - time.time())} more"


def _name_some(ranges: Sequence[bytes], remark: Callable[[bytes], str | None]) -> None:
    remarks = [f"{range_text(each)} {text}." for each in ranges if (text := remark(each))]
    for line in remarks[:_MOST_NAMED]:
        say(line)
    if len(remarks) > _MOST_NAMED:
        say(f"There are {len(remarks) - _MOST_NAMED:,} more like those.")


@click.command()
@_ranges
@click.option("--for", "length", metavar="DURATION", help="Such as 1h. Default: until unblocked.")
@_files
@options.redis_url
@options.with_target
def block(
    target: Target,
    ranges: tuple[str, ...],
    length: str | None,
    files: tuple[BinaryIO, ...],
    redis: str | None,
) -> None:
    """Refuse every request from these addresses or ranges, with 403."""
    given = _gather(ranges, files)
    duration = None if length is None else read("option", "--for", length, parse_length)
    with target.attach() as guard:
        parsed = _parse(guard, given)
        done = f"{_subject(parsed)} blocked" + (f" for {span(duration / 1e9)}" if duration else "")
        make_change(guard, lambda: guard.blocks.add(parsed, duration), done, redis)


@click.command()
@_ranges
@_files
@options.redis_url
@options.with_target
def unblock(
    target: Target, ranges: tuple[str, ...], files: tuple[BinaryIO, ...], redis: str | None
) -> None:
    """Lift the blocks of these addresses or ranges, each given as it was blocked."""
    given = _gather(ranges, files)
    with target.attach() as guard:
        parsed = _parse(guard, given)
        sync_with_redis(guard, redis)
        before = {each["range"] for each in guard.blocks.in_force()}
        done = f"{_subject(parsed)} unblocked"
        make_change(guard, lambda: guard.blocks.remove(parsed), done, redis)

        def remark(packed: bytes) -> str | None:
            if wider := guard.blocks.in_force(packed):
                return f"is still refused: {wider[0]['range']} is blocked {describe(wider[0])}"
            return None if range_text(packed) in before else "had no block of its own"

        _name_some(parsed, remark)


@click.command()
@click.argument("address", required=False)
@options.as_json
@options.redis_url
@options.with_target
def blocks(target: Target, address: str | None, as_json: bool, redis: str | None) -> None:
    """List the blocks in force, or those that hold an address. unblock can read the list."""
    covering = None if address is None else read("argument", "address", address, parse_range)
    with target.attach() as guard:
        catch_up(guard, redis, "blocks")
        found = guard.blocks.in_force(covering)
    if as_json:
        return print_json(found)
    width = max((len(each["range"]) for each in found), default=0)
    lines = [f"{each['range']:{width}}  # {describe(each)}" for each in found]
    return click.echo("\n".join(lines or ["# There are no blocks."]))
