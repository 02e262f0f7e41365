"""The reference pages leave out no command, option or setting."""

import inspect
import re

import click

from pyguard import Guard
from pyguard.cli import pyguard
from pyguard.config.environment import VARIABLES
from tests.project.test_docs import ROOT, prose


def words_in_code(page):
    spans = re.findall(r"`([^`]+)`", prose(ROOT / "docs/reference" / page))
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def names_of(command):
    yield command.name
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            yield from parameter.opts
    for subcommand in getattr(command, "commands", {}).values():
        yield from names_of(subcommand)


def test_every_command_and_option_is_listed():
    assert set(names_of(pyguard)) - words_in_code("command-line.md") == set()


def test_every_setting_of_a_guard_and_variable_is_listed():
    settings = {*inspect.signature(Guard).parameters, *VARIABLES.values()}
    assert settings - words_in_code("configuration.md") == set()
