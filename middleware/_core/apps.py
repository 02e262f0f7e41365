"""Builds a guard from an app's settings, and finds an app behind its middleware."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from pyguard.config.errors import ConfigError
from pyguard.guard import Guard
from pyguard.middleware._core.instrumentation import app_inside


def guard_from(setting: object, where: str) -> Guard:
    """The guard that a framework's ``PYGUARD`` setting describes."""
    if isinstance(setting, Guard):
        return setting
    if isinstance(setting, str | os.PathLike):
        return Guard.from_file(setting)
    if isinstance(setting, Mapping) and "name" in setting:
        return Guard(**setting)
    raise ConfigError(
        f'{where} must be a Guard, a dict of its arguments with a "name", or the path of a file'
    )


def layers(app: object) -> Iterator[Any]:
    """An app and those that it wraps, as far as their attributes show, from the outside in."""
    for _ in range(20):  # a proxy object can make up attributes without end
        if app is None:
            return
        app = getattr(app, "__self__", app)
        yield app
        app = getattr(app, "app", None) or getattr(app, "application", None) or app_inside(app)
