"""The ``pyguard`` command."""

import io
import logging
import sys
from collections.abc import Sequence

import click

from pyguard._runtime.logs import logger
from pyguard.cli import blocks, changes, check, explain, reports, reset
from pyguard.cli.options import remember_target
from pyguard.cli.replay.command import replay
from pyguard.cli.text import warn
from pyguard.config.errors import ConfigError


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="pyguard-middleware", prog_name="pyguard")
@remember_target
@click.pass_context
def pyguard(context: click.Context) -> None:
    """See what a running guard refuses and why, and change it without a deploy.

    Run it on the service's host, as the service's user.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _command in (
    reports.status,
    reports.top,
    reports.metrics,
    check.check,
    explain.explain,
    replay,
    reset.reset,
    changes.breaker,
    changes.rules,
    blocks.block,
    blocks.unblock,
    blocks.blocks,
):
    pyguard.add_command(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A failure is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some characters
        sys.stdout.reconfigure(errors="replace")
    level = logger().level
    # The workers log each change, in the service's own log.
    logger().setLevel(logging.ERROR)
    try:
        return pyguard.main(arguments, "pyguard", standalone_mode=False) or 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "pyguard"
        is_help = error.format_message().startswith("Usage:")
        problem = "Missing command." if is_help else " ".join(error.format_message().split())
        return _fail(f"{problem} See {command} --help.", 2)
    except click.ClickException as error:
        return _fail(error.format_message(), 1)
    except (ConfigError, OSError) as error:
        return _fail(str(error), 1)
    except click.Abort:
        return 130
    finally:
        logger().setLevel(level)


def _fail(message: str, status: int) -> int:
    warn(message)
    return status
