"""Pickles guards and what they make as their settings, never with their state or logins.

The loading process reuses a guard of its own that has the same settings. Otherwise it opens one and
caches it, so that the next task finds its connections already made.
"""

import copyreg
import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pyguard._native.shm.control import ControlBlock
from pyguard._parts import Parts
from pyguard._rules.buckets import RuleBuckets
from pyguard._runtime.logs import fields, logger
from pyguard._startup import SERVER_PARSERS, directory_of, open_parts, opened_parts
from pyguard._state.directory import file_name
from pyguard._state.file import open_host
from pyguard._state.logins import names_a_secret, with_login, without_secrets
from pyguard._state.manifest import Manifest, to_json
from pyguard._state.mapped import opening
from pyguard.breaker import Breaker
from pyguard.config.environment import FROM_ENVIRONMENT
from pyguard.config.errors import ConfigError, show
from pyguard.config.guard import GuardSettings, read_setting
from pyguard.config.published import outline
from pyguard.limiter import Limiter
from pyguard.semaphore import Semaphore

_cache: deque[Parts] = deque(maxlen=32)  # keeps the guards that unpickling opened alive


class Recipe(NamedTuple):
    """What a pickle holds of a guard."""

    token: bytes  # tells the guard apart from any other with the same settings
    settings: GuardSettings
    directory: str | None  # of its state file
    logins: frozenset[str]  # the servers whose secrets are left out
    has_clock: bool
    has_rules: bool


def _is_secret(option: str, value: Any) -> bool:
    if option == "default_acl" and value is not ...:  # a digest is the password's unsalted hash
        return any(each.id.scheme == "digest" for each in value or ())
    return bool(value) and names_a_secret(option)


def _without_secrets(value: Any) -> Any:
    """Replace each secret in a server's settings, which are tuples and dicts, by ``...``."""
    if isinstance(value, dict):
        return {name: ... if _is_secret(name, its) else its for name, its in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_without_secrets, value))
    return value


def _without_rules(settings: GuardSettings) -> GuardSettings:
    """Drop the rules and callables: a limiter or a breaker needs none, and pickle may fail."""
    overload = settings.overload and replace(settings.overload, key="ip", sampler=None)
    exempt = settings.exempt._replace(tests=[])
    return settings._replace(
        rules=(), breakers={}, semaphores={}, exempt=exempt, on_refusal=None, overload=overload
    )


def recipe_of(parts: Parts, *, has_rules: bool) -> Recipe:
    settings = parts.settings if has_rules else _without_rules(parts.settings)
    servers = {name: _without_secrets(getattr(settings, name)) for name in SERVER_PARSERS}
    logins = parts.without_login | {n for n in servers if servers[n] != getattr(settings, n)}
    has_clock = settings.clock is not None
    settings = settings._replace(clock=None, **servers)
    return Recipe(parts.token, settings, parts.directory, logins, has_clock, has_rules)


def _open_guards() -> list[Parts]:
    return [parts for parts in opened_parts() if not parts.attachment.closed]


def _state_dir(recipe: Recipe) -> str | None:
    """Return the sender's state directory if its file is on this machine, or else the setting."""
    if recipe.directory is not None:
        with suppress(OSError):
            path = os.path.join(recipe.directory, file_name(recipe.settings.name))
            if os.stat(path).st_uid == os.geteuid():
                return recipe.directory
    return recipe.settings.state_dir


def _find(recipe: Recipe) -> Parts | None:
    """Find the pickled guard itself in this process, or else one with the same settings."""
    candidates = [parts for parts in _open_guards() if parts.settings.name == recipe.settings.name]
    for parts in candidates:
        if parts.token == recipe.token:
            return parts
    directory = directory_of(recipe.settings._replace(state_dir=_state_dir(recipe)))
    wanted = outline(recipe.settings._replace(state_dir=None))
    # Prefer guards that this process's own code made: they have its logins and its callables.
    for parts in sorted(candidates, key=lambda each: each in _cache):
        own = recipe_of(parts, has_rules=recipe.has_rules)
        is_alike = outline(own.settings._replace(state_dir=None)) == wanted
        if is_alike and own.directory == directory and not (own.has_clock or recipe.has_clock):
            return parts
    return None


def _own_login(server: str, wanted: object) -> Any:
    """Find a server's settings with their secrets, in an open guard or in the environment."""
    known = [getattr(its.settings, server) for its in _open_guards() if not its.without_login]
    with suppress(ConfigError):
        known.append(read_setting("", server, FROM_ENVIRONMENT, SERVER_PARSERS[server]))
    return next((its for its in known if outline(_without_secrets(its)) == outline(wanted)), None)


def _workers_login(settings: GuardSettings) -> Any:
    """Get Redis's settings with their secrets from this host's workers, as the command does."""
    if (wanted := settings.redis) is None or settings.state_dir is None:
        return None
    host = open_host(settings.name, settings.state_dir, settings.max_keys, None)
    logins = Manifest(ControlBlock(host)).read().get("logins", [])
    found = with_login(without_secrets(to_json(wanted._asdict())), logins)
    options, *sentinels = servers = [
        {name: theirs[name] if its is ... else its for name, its in own.items()}
        for own, theirs in zip(
            (wanted.options, *wanted.sentinels),
            (found["options"], *found["sentinels"]),
            strict=True,
        )
    ]
    # A secret that is not a string, such as a credential provider, cannot be passed on.
    if any(isinstance(its, dict) for each in servers for its in each.values()):
        return None
    return wanted._replace(options=options, sentinels=tuple(sentinels))


def _open(recipe: Recipe) -> Parts:
    name = show(recipe.settings.name)
    if recipe.has_clock:
        raise ConfigError(f"guard {name} has a FakeClock, which only forked processes can share")
    settings = recipe.settings._replace(state_dir=_state_dir(recipe))
    found = {server: _own_login(server, getattr(settings, server)) for server in recipe.logins}
    if "redis" in found and settings.enabled:
        found["redis"] = found["redis"] or _workers_login(settings)
    missing = frozenset(server for server, each in found.items() if each is None)
    for server in sorted(missing):
        logger().error(
            "guard %s: its login to %s is not pickled, so this process does not connect; "
            "set PYGUARD_%s here to the same servers, with the login",
            name,
            server,
            server.upper(),
            extra=fields(
                "guard.no_login",
                guard=settings.name,
                store="Redis" if server == "redis" else "ZooKeeper",
            ),
        )
    settings = settings._replace(**{server: found[server] for server in found.keys() - missing})
    parts = open_parts(settings, without_login=missing, is_stand_in=not recipe.has_rules)
    if recipe.has_rules:
        parts.token = recipe.token
    if "name" not in parts.manifest.read():  # never overwrite the service's, which is fuller
        parts.write_manifest()
    _cache.append(parts)
    return parts


def load_parts(recipe: Recipe) -> Parts:
    with opening():
        return _find(recipe) or _open(recipe)


def _load_limiter(recipe: Recipe, name: str, given: dict[str, Any]) -> Limiter:
    return load_parts(recipe).limiter(name, given)


def _load_buckets(recipe: Recipe, name: str) -> Limiter:
    return load_parts(recipe).buckets(name)


def _load_breaker(recipe: Recipe, name: str, given: dict[str, Any]) -> Breaker:
    """``given`` holds parsed settings. Any that the breaker already has in this process win."""
    parts = load_parts(recipe)
    parts.registry.breaker(name, {})._fill_in(given)
    return parts.breaker(name, {})


def _load_semaphore(recipe: Recipe, name: str, given: dict[str, Any]) -> Semaphore:
    """Any settings that the semaphore already has in this process win."""
    parts = load_parts(recipe)
    parts.semaphore(name, {})._fill_in(given)
    return parts.semaphore(name, {})


def _reduce_limiter(limiter: Limiter) -> tuple[Any, ...]:
    parts = next(its for its in opened_parts() if its.store is limiter._store)
    if isinstance(limiter, RuleBuckets):
        return _load_buckets, (recipe_of(parts, has_rules=True), limiter.name)
    return _load_limiter, (recipe_of(parts, has_rules=False), limiter.name, limiter._given)


def _reduce_breaker(breaker: Breaker) -> tuple[Any, ...]:
    parts = next(its for its in opened_parts() if its.publisher.force == breaker._force)
    return _load_breaker, (recipe_of(parts, has_rules=False), breaker.name, breaker._given)


def _reduce_semaphore(semaphore: Semaphore) -> tuple[Any, ...]:
    parts = next(its for its in opened_parts() if its.attachment is semaphore._attachment)
    return _load_semaphore, (recipe_of(parts, has_rules=False), semaphore.name, semaphore._given)


copyreg.pickle(Limiter, _reduce_limiter)
copyreg.pickle(RuleBuckets, _reduce_limiter)
copyreg.pickle(Breaker, _reduce_breaker)
copyreg.pickle(Semaphore, _reduce_semaphore)
