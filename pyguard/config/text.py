"""Reads settings from TOML: a guard's config file, and published rules."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from typing import Any

from pyguard._runtime.logs import fields, logger
from pyguard.config.errors import ConfigError, brief, reject_unknown, show
from pyguard.config.guard import SETTINGS

MAX_BYTES = 1_000_000
_MAX_DEPTH = 16
_TABLES = ("breaker", "overload", "zookeeper")
_NAMED_TABLES = ("breakers", "semaphores")  # each has a table for each name
PUBLISHED_PARTS = frozenset({"rules", *_NAMED_TABLES})
# tomllib's time and memory grow with the square of a dotted name's parts, so it must not see one
# with thousands. No host's name, nor any other text that belongs in a file, has this many.
_LONG_DOTTED_NAME = r"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){64}"""


def _normalize_names(table: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Return the table with its settings' names in lower case, and "_" for "-"."""
    found = {}
    for name, value in table.items():
        spelling = name.strip().lower().replace("-", "_")
        if spelling in found:
            raise ConfigError(f"{owner}: {show(spelling)} is set twice")
        found[spelling] = (
            _normalize_names(value, owner) if spelling in _TABLES and _is_table(value) else value
        )
    return found


def _is_table(value: object) -> bool:
    return isinstance(value, dict)


def _check_size(value: object, owner: str, depth: int) -> None:
    """Reject values too large or too deep to be shown, compared or written as JSON."""
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError(f"{owner}: has a number of over 64 bits")
    if isinstance(value, dict | list):
        if depth > _MAX_DEPTH:
            raise ConfigError(f"{owner}: is nested too deeply")
        for each in value.values() if isinstance(value, dict) else value:
            _check_size(each, owner, depth + 1)


def check_shape(settings: Mapping[str, Any], owner: str) -> None:
    _check_size(settings, owner, 1)
    rules = settings.get("rules", [])
    if not isinstance(rules, list) or not all(map(_is_table, rules)):
        raise ConfigError(f"{owner}: start each rule with [[rules]], in double brackets")
    for part in _NAMED_TABLES:
        tables = settings.get(part, {})
        if not isinstance(tables, dict) or not all(map(_is_table, tables.values())):
            raise ConfigError(f"{owner}: start each {part[:-1]} with [{part}.NAME]")


def _non_ascii_hint(text: str, error: ValueError) -> str:
    """Name the character at a syntax error, if it is not ASCII: a pasted curly quote, say."""
    if not (at := re.search(r"\(at line (\d+), column (\d+)\)$", str(error))):
        return ""
    letter = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
    return "" if letter.isascii() else f"; there is a {unicodedata.name(letter, ascii(letter))}"


def parse_toml(text: str, owner: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")
    try:
        if len(text.encode()) > MAX_BYTES:
            raise ConfigError(f"{owner}: must be at most {MAX_BYTES:,} bytes")
        if found := re.search(_LONG_DOTTED_NAME, text):
            line = text.count("\n", 0, found.start()) + 1
            raise ConfigError(f"{owner}: line {line} has over 64 parts joined by dots")
        settings = _normalize_names(tomllib.loads(text), owner)
    except RecursionError:
        raise ConfigError(f"{owner}: is nested too deeply") from None
    except UnicodeError:
        raise ConfigError(f"{owner}: is not UTF-8") from None
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(
            f"{owner}: is not TOML: {brief(error)}{_non_ascii_hint(text, error)}"
        ) from None
    check_shape(settings, owner)
    if "rules" in settings:
        settings["rules"] = [_normalize_names(rule, owner) for rule in settings["rules"]]
    tables = list(settings.get("rules", ()))
    for part in _NAMED_TABLES:
        for name, table in settings.get(part, {}).items():
            settings[part][name] = _normalize_names(table, owner)
            tables.append(settings[part][name])
    # In TOML, a line that is added at the end of a file belongs to the last table.
    for table in tables:
        for name, value in table.items():
            is_a_rules = name == "name" or (name == "headers" and isinstance(value, bool))
            if name in SETTINGS and not is_a_rules:
                raise ConfigError(
                    f"{owner}: {show(name)} is a setting of the guard; move it above all [tables]"
                )
    return settings


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    owner = f"file {show(os.fspath(path))}"
    if "\0" in os.fsdecode(path):
        raise ConfigError(f"{owner}: a path cannot hold a null character")
    try:
        with open(path, encoding="utf-8-sig") as file:
            settings = parse_toml(file.read(MAX_BYTES + 1), owner)
    except OSError as error:
        raise ConfigError(f"{owner}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{owner}: is not UTF-8; save it in that encoding") from None
    if isinstance(directory := settings.get("state_dir"), str) and directory:
        beside = os.path.dirname(os.path.abspath(path))
        settings["state_dir"] = os.path.join(beside, os.path.expanduser(directory))
    return settings


def published_tables(text: object, guard: str) -> dict[str, Any]:
    """Return a config file's rules, breakers and semaphores, and nothing such as a password."""
    owner = "published text"
    if not isinstance(text, str):
        raise ConfigError(f"{owner}: must be TOML text or None, not {type(text).__name__}")
    settings = parse_toml(text, owner)
    reject_unknown(owner, settings, SETTINGS)
    if settings.get("name", guard) != guard:
        raise ConfigError(f"{owner}: is for {show(settings['name'])}, and this is {show(guard)}")
    tables = {part: value for part, value in settings.items() if part in PUBLISHED_PARTS}
    if left := settings.keys() - {"name", *tables}:
        names = ", ".join(sorted(left))
        extra = fields("rules.fixed_settings", guard=guard, settings=names)
        logger().warning("%s: %s cannot change while running", owner, names, extra=extra)
    # With room for the format number, in a node that ZooKeeper will take.
    if len(json.dumps(tables, default=str, ensure_ascii=False).encode()) > 999_000:
        raise ConfigError(f"{owner}: its rules come to more than 999,000 bytes as JSON")
    return tables
