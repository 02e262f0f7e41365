"""A semaphore's settings."""

from collections.abc import Mapping

from pyguard.config import values
from pyguard.config.errors import read, reject_unknown, show

Settings = dict[str, int | None]  # "limit" and "per_key", where they are given

_CHECKS = {"limit": values.integer(0, 1_000_000), "per_key": values.integer(1, 1_000_000)}


def parse_semaphore(name: str, table: Mapping[str, object]) -> Settings:
    """Validate a semaphore's settings. One that is ``None`` is not given."""
    owner = f"semaphore {show(name)}"
    reject_unknown(owner, table, _CHECKS)
    given = {setting: value for setting, value in table.items() if value is not None}
    return {setting: read(owner, setting, its, _CHECKS[setting]) for setting, its in given.items()}


parse_semaphores = values.named_tables("semaphore", parse_semaphore)


def published_semaphores(tables: Mapping[str, Mapping[str, object]]) -> dict[str, Settings]:
    """Validate published tables. A setting that is ``false`` becomes ``None``, which lifts it."""
    given = {
        name: {setting: None if value is False else value for setting, value in table.items()}
        for name, table in tables.items()
    }
    found = read("published text", "semaphores", given, parse_semaphores)
    return {name: dict.fromkeys(table) | found[name] for name, table in given.items()}
