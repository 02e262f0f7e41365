"""The options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any, BinaryIO

import click

from pyguard.cli.target import Target
from pyguard.config.errors import show

Command = Callable[..., Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
redis_url = click.option(
    "--redis",
    metavar="URL",
    help="Reach Redis this way, and not as the guard does.",
)


def read_whole(file: BinaryIO, largest: int) -> tuple[str, bytes]:
    """Return what to call a file in errors, and its bytes."""
    owner, data = f"file {show(getattr(file, 'name', '-'))}", file.read(largest + 1)
    if len(data) > largest:
        raise click.ClickException(f"{owner}: must be at most {largest:,} bytes")
    return owner, data


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        context.meta[f"pyguard.{option.name}"] = value


def remember_target(command: Command) -> Command:
    """Add the options that choose a guard. They may come before or after the command's name."""
    option = functools.partial(click.option, expose_value=False, callback=_remember)
    for add in (
        option("--stopped", is_flag=True, help="Use its state though no worker is running."),
        option("--state-dir", metavar="DIR", help="The guard's state_dir, if it has one."),
        option("--guard", "-g", metavar="NAME", help="Which guard, if several are running."),
    ):
        command = add(command)
    return command


def with_target(command: Command) -> Command:
    """Pass the chosen ``Target`` as the command's first argument."""

    @functools.wraps(command)
    def call(**arguments: Any) -> Any:
        meta = click.get_current_context().meta
        given = [meta.get(f"pyguard.{name}") for name in ("guard", "state_dir")]
        return command(Target(given[0], given[1], "pyguard.stopped" in meta), **arguments)

    return remember_target(call)
