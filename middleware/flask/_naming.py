"""The name of a guard whose dict of settings has none.

It is the app's name. But many services are called ``app`` or ``wsgi``, and guards with one name
share their buckets. So the first such service on a host keeps the name, and leaves a link in the
state directory that says where its code is. Another one gets a name made from its own directory.
"""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from flask import Flask

from pyguard import _startup
from pyguard._runtime.logs import fields, logger
from pyguard._state.directory import file_name, given_directory, state_directory
from pyguard.config.environment import FROM_ENVIRONMENT, from_environment, parse_flag
from pyguard.config.errors import ConfigError, show

_COMMON_NAMES = re.compile(
    "__init__|__main__|api|app|application|apps|backend|core|factory|flask_app|flaskapp|flaskr|"
    "index|main|manage|myapp|project|run|server|service|src|web|webapp|website|wsgi"
)
# The parts of a path that change between deploys. It errs towards matching, since a service that is
# mistaken for a new one loses its buckets and its published rules.
_RELEASE = re.compile(
    r"""
    (?:(?<=/releases/)|(?<=/deploys/)|(?<=/deployments/)|(?<=/versions/)|(?<=/builds/))[^/]+
    | (?<=/nix/store/)[a-z0-9]+
    | (?<=/python)[0-9.]+
    | (?<![a-z0-9])
      (?: [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}  # a UUID
        | g?[0-9a-f]{7,}  # a commit
        | (?:v|r|rev|build|release)?[0-9]+(?:(?:T|a|b|rc)[0-9]+)?Z?  # a part of a version or a date
        | blue | green
      )(?![a-z0-9])
    """,
    re.VERBOSE,
)
_WILDCARD_RUN = re.compile(r"\*(?:[_.:+-]\*)+")  # a version and a commit, say


def with_name(setting: Any, app: Flask) -> object:
    """Add a name to a dict of settings. Raises ``ConfigError`` if the user must choose it."""
    if not isinstance(setting, Mapping) or "name" in setting:
        return setting
    if not all(map(_COMMON_NAMES.fullmatch, app.name.lower().split("."))) or _is_off(setting):
        return {**setting, "name": app.name}
    for store in ("redis", "zookeeper"):
        given = setting.get(store, FROM_ENVIRONMENT)
        if store in from_environment() if given is FROM_ENVIRONMENT else given is not None:
            raise ConfigError(
                f'app.config["PYGUARD"] needs a "name": every service called {show(app.name)} '
                f"would share its limits through {store}. Give each service its own; the one "
                f'that has "name": {show(app.name)} keeps what is stored under that.'
            )
    return {**setting, "name": _name_on_this_host(app, setting.get("state_dir"))}


def _is_off(setting: Mapping[str, Any]) -> bool:
    """Whether the guard is disabled. It then stores nothing, and must always start."""
    if (given := setting.get("enabled", FROM_ENVIRONMENT)) is not FROM_ENVIRONMENT:
        return given is False
    with suppress(ValueError):  # the guard will say what is wrong
        return not parse_flag(from_environment().get("enabled", "true"))
    return False


def _name_on_this_host(app: Flask, state_dir: Any) -> str:
    # One process may come to the code through a link such as "current", and another not.
    paths = (os.path.realpath(app.root_path), os.path.abspath(app.root_path))
    ours = [_WILDCARD_RUN.sub("*", _RELEASE.sub("*", path)) for path in paths]
    try:
        state_dir = state_dir and os.fspath(state_dir)
        if _startup.sandbox_name(app.name, state_dir, ()) is not None:
            return app.name  # a test must not take the name from the service on its machine
        directory = state_directory(given_directory(state_dir))
        owner = _owner(os.path.join(directory, f"{file_name(app.name)}.owner"), "\n".join(ours))
    except (OSError, TypeError, ConfigError):  # the guard will say what is wrong, or do without
        return app.name
    if set(owner.split("\n")) & set(ours):
        return app.name
    name = f"{app.name}-{zlib.crc32(os.fsencode(ours[0])):08x}"
    logger().warning(
        'guard %s: the name %s belongs to the service in %s; give app.config["PYGUARD"] a "name"',
        *map(show, (name, app.name, owner.split("\n")[0])),
        extra=fields("guard.renamed", guard=name),
    )
    return name


def _owner(path: str, text: str) -> str:
    """Record ``text`` in a symlink, which is atomic, unless one exists. Returns the owner's."""
    try:
        os.symlink(text, path)
    except FileExistsError:
        return os.readlink(path)
    return text
