"""Guards, limiters and breakers are pickled as their settings, never with their state or logins.

The process that loads one uses a guard that it has, if one has those settings. Otherwise it opens
one and keeps it, so that the next task finds its connections made.
"""

import _thread
import copyreg
import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pyguard._native.shm.control import ControlBlock
from pyguard._parts import Parts
from pyguard._runtime.logs import logger
from pyguard._startup import SERVER_PARSERS, directory_of, open_parts
from pyguard._state.directory import file_name
from pyguard._state.file import open_host
from pyguard._state.logins import with_login, without_secrets
from pyguard._state.manifest import Manifest, plain
from pyguard.breaker import Breaker
from pyguard.config.environment import FROM_ENVIRONMENT
from pyguard.config.errors import ConfigError, show
from pyguard.config.frozen import Frozen
from pyguard.config.guard import GuardSettings, read_setting
from pyguard.config.overload import parse_overload
from pyguard.limiter import Limiter

_STORES = ("redis", "zookeeper")
_SECRET = r"user|pass|credential|connect_func|auth_data|sasl"  # in the name of an option


class _Origin(NamedTuple):
    token: bytes  # tells the guard apart from any other with the same settings
    directory: str | None  # of its state file
    without_login: frozenset[str]  # the servers whose secrets the pickle that made it left out


_origins: weakref.WeakKeyDictionary[Parts, _Origin] = weakref.WeakKeyDictionary()
_kept: deque[Parts] = deque(maxlen=32)
_locks: dict[int, _thread.RLock] = {}  # by process, since a fork may come while one is held


class Recipe(NamedTuple):
    token: bytes
    settings: GuardSettings
    directory: str | None  # of its state file
    logins: frozenset[str]  # the stores whose secrets are left out
    has_clock: bool
    has_rules: bool


def track(
    guard: Parts, token: bytes | None = None, without_login: frozenset[str] = frozenset()
) -> Parts:
    """Make a new guard's parts known, so that they can be pickled and found again."""
    _origins[guard] = _Origin(token or os.urandom(16), directory_of(guard.settings), without_login)
    return guard


def _is_secret(option: str, value: Any) -> bool:
    if option == "default_acl" and value is not ...:  # a digest is the password's unsalted hash
        return any(each.id.scheme == "digest" for each in value or ())
    return bool(value and re.search(_SECRET, option))


def _without_secrets(value: Any) -> Any:
    """Of a store's settings, which are tuples and dicts of options. ``...`` stands for each."""
    if isinstance(value, dict):
        return {name: ... if _is_secret(name, its) else its for name, its in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_without_secrets, value))
    return value


def _without_rules(settings: GuardSettings) -> GuardSettings:
    """A limiter or a breaker needs none of the guard's callables, which pickle may not take."""
    overload = settings.overload and parse_overload(settings.overload._given() | {"sampler": None})
    exempt = settings.exempt._replace(tests=[])
    return settings._replace(
        rules=(), breakers={}, exempt=exempt, on_refusal=None, overload=overload
    )


def recipe_of(guard: Parts, *, has_rules: bool) -> Recipe:
    settings = guard.settings if has_rules else _without_rules(guard.settings)
    stores = {name: _without_secrets(getattr(settings, name)) for name in _STORES}
    logins = {name for name in _STORES if stores[name] != getattr(settings, name)}
    return Recipe(
        _origins[guard].token,
        settings._replace(clock=None, **stores),
        _origins[guard].directory,
        frozenset(logins) | _origins[guard].without_login,
        settings.clock is not None,
        has_rules,
    )


def _outline(value: Any) -> Any:
    """What can be compared: a callable that is loaded twice may not equal itself."""
    if isinstance(value, Frozen):
        value = value._given()
    if isinstance(value, Mapping):
        return {name: _outline(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    return ... if callable(value) else value


def _guards() -> list[Parts]:
    return [guard for reference in _origins.keyrefs() if (guard := reference())]


def _open_guards() -> list[Parts]:
    return [guard for guard in _guards() if not guard.attachment.closed]


def _state_dir(recipe: Recipe) -> str | None:
    """The sender's, if its state file is here. On another machine the setting is read anew."""
    if recipe.directory is not None:
        with suppress(OSError):
            path = os.path.join(recipe.directory, file_name(recipe.settings.name))
            if os.stat(path).st_uid == os.geteuid():
                return recipe.directory
    return recipe.settings.state_dir


def _find(recipe: Recipe, guards: list[Parts]) -> Parts | None:
    for guard in guards:
        if _origins[guard].token == recipe.token:
            return guard
    directory = directory_of(recipe.settings._replace(state_dir=_state_dir(recipe)))
    wanted = _outline(recipe.settings._replace(state_dir=None))
    # Those of this process's own code come first: they have its logins and its callables.
    for guard in sorted(guards, key=lambda each: each in _kept):
        own = recipe_of(guard, has_rules=recipe.has_rules)
        is_alike = _outline(own.settings._replace(state_dir=None)) == wanted
        if is_alike and own.directory == directory and not (own.has_clock or recipe.has_clock):
            return guard
    return None


def _own_login(store: str, wanted: object) -> Any:
    """That store's settings with their secrets, if this process has them."""
    known = [
        getattr(its.settings, store) for its in _open_guards() if not _origins[its].without_login
    ]
    with suppress(ConfigError):
        known.append(read_setting("", store, FROM_ENVIRONMENT, SERVER_PARSERS[store]))
    alike = (each for each in known if _outline(_without_secrets(each)) == _outline(wanted))
    return next(alike, None)


def _workers_login(settings: GuardSettings) -> Any:
    """The same for Redis, if this host's workers have them, as the command gets them."""
    if (wanted := settings.redis) is None or settings.state_dir is None:
        return None
    host = open_host(settings.name, settings.state_dir, settings.max_keys, None)
    logins = Manifest(ControlBlock(host)).read().get("logins", [])
    found = with_login(without_secrets(plain(wanted._asdict())), logins)
    options, *sentinels = servers = [
        {name: theirs[name] if its is ... else its for name, its in own.items()}
        for own, theirs in zip(
            (wanted.options, *wanted.sentinels),
            (found["options"], *found["sentinels"]),
            strict=True,
        )
    ]
    if any(isinstance(its, dict) for each in servers for its in each.values()):  # it was no text
        return None
    return wanted._replace(options=options, sentinels=tuple(sentinels))


def _open(recipe: Recipe) -> Parts:
    name = show(recipe.settings.name)
    if recipe.has_clock:
        raise ConfigError(f"guard {name} has a FakeClock, which only forked processes can share")
    settings = recipe.settings._replace(state_dir=_state_dir(recipe))
    found = {store: _own_login(store, getattr(settings, store)) for store in recipe.logins}
    if "redis" in found and settings.enabled:
        found["redis"] = found["redis"] or _workers_login(settings)
    lacking = frozenset(store for store, each in found.items() if each is None)
    for store in sorted(lacking):
        logger().error(
            "guard %s: its login to %s is not pickled, so this process does not connect; "
            "set PYGUARD_%s here to the same servers, with the login",
            name,
            store,
            store.upper(),
        )
    stores = {store: each for store, each in found.items() if each is not None}
    guard = open_parts(
        settings._replace(**stores), without_login=lacking, is_stand_in=not recipe.has_rules
    )
    track(guard, recipe.token if recipe.has_rules else None, lacking)
    if "name" not in guard.manifest.read():  # the service's own says more
        guard.write_manifest()
    _kept.append(guard)
    return guard


def load_parts(recipe: Recipe) -> Parts:
    with _locks.setdefault(os.getpid(), _thread.RLock()):
        guards = [guard for guard in _open_guards() if guard.settings.name == recipe.settings.name]
        return _find(recipe, guards) or _open(recipe)


def _load_limiter(recipe: Recipe, name: str, given: dict[str, Any]) -> Limiter:
    return load_parts(recipe).limiter(name, given)


def _load_breaker(recipe: Recipe, name: str, given: dict[str, Any]) -> Breaker:
    """The settings are parsed ones. Those that it has here already stand."""
    guard = load_parts(recipe)
    known = guard.registry.breaker(name, {})._given
    return guard.breaker(name, given | known)


def _owner(is_owner: Callable[[Parts], bool]) -> Recipe:
    return recipe_of(next(filter(is_owner, _guards())), has_rules=False)


def _reduce_limiter(limiter: Limiter) -> tuple[Any, ...]:
    recipe = _owner(lambda guard: guard.store is limiter._store)
    return _load_limiter, (recipe, limiter.name, limiter._given)


def _reduce_breaker(breaker: Breaker) -> tuple[Any, ...]:
    recipe = _owner(lambda guard: guard.publisher.force == breaker._force)
    return _load_breaker, (recipe, breaker.name, breaker._given)


copyreg.pickle(Limiter, _reduce_limiter)
copyreg.pickle(Breaker, _reduce_breaker)
