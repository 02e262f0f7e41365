"""``pyguard check``: validates a config file."""

from contextlib import closing
from typing import Any

import click

from pyguard._control.stored_rules import check_without_code
from pyguard._native.shm.host import Attachment
from pyguard._parts import Parts
from pyguard._startup import open_store
from pyguard._state.file import private_host
from pyguard.cli import options
from pyguard.cli.text import print_json, say
from pyguard.config.errors import ConfigError
from pyguard.config.text import read_file
from pyguard.guard import file_arguments, parse_guard


def _dry_run(file: str, **overrides: Any) -> Parts:
    """Build a guard's parts in private memory, to validate them. The caller closes the result."""
    settings = parse_guard(**file_arguments(file, overrides))
    attachment = Attachment(private_host(1), None, False)
    return Parts(settings, open_store(settings, attachment))


@click.command()
@click.argument("file")
@click.option("--connect", is_flag=True, help="Also reach the Redis and ZooKeeper that it names.")
@options.as_json
def check(file: str, connect: bool, as_json: bool) -> None:
    """Validate a TOML file of settings. No guard need be running."""
    given = read_file(file)
    try:
        guard, changes = _dry_run(file, name=given.get("name", "unnamed")), None
    except ConfigError as error:
        if "name" in given:
            raise
        guard = _dry_run(file, name="unnamed", rules=(), breakers=None, semaphores=None)
        changes, why = check_without_code(given), error
    with closing(guard):
        found: dict[str, Any] = {
            "name": given.get("name"),
            "rules": [rule.name for rule in guard.registry.rules],
            "breakers": guard.registry.names("breaker"),
            "semaphores": list(given.get("semaphores", ())),
            "reached": _reach(guard) if connect else [],
        }
    if changes is not None:
        found |= {"rules": list(changes.existing), "breakers": list(changes.breakers)}
    if as_json:
        return print_json(found)
    counts = f"Rules: {len(found['rules'])}. Breakers: {len(found['breakers'])}."
    if found["semaphores"]:
        counts += f" Semaphores: {len(found['semaphores'])}."
    say(f"{file} is valid. {counts}")
    if changes is not None:
        say(f"It can only be pushed, to change what the code has. By itself: {why}")
    elif "name" not in given:
        say("It has no name, so it can be pushed, but Guard.from_file needs name=.")
    if connect:
        say(f"Reached {' and '.join(found['reached'])}." if found["reached"] else "No servers.")
    return None


def _reach(guard: Parts) -> list[str]:
    from pyguard._redis.store import key_prefix
    from pyguard.cli.fleet import probe_zookeeper
    from pyguard.cli.servers import reach_redis

    settings, reached = guard.settings, []
    if settings.redis is not None:
        with reach_redis(settings.redis) as redis:
            redis.probe(key_prefix(settings.name), settings.redis_timeout / 1e9)
        reached.append("Redis")
    if settings.zookeeper is not None:
        probe_zookeeper(settings.zookeeper, settings.name)
        reached.append("ZooKeeper")
    return reached
