"""Guards, limiters and breakers are pickled as their settings, never with their state or logins.

The process that loads one uses a guard that it has, if one has those settings. Otherwise it opens
one and keeps it, so that the next task finds its connections made.
"""

import _thread
import copyreg
import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pyguard._native.shm.control import ControlBlock
from pyguard._runtime.logs import logger
from pyguard._state.directory import file_name
from pyguard._state.file import open_host
from pyguard._state.logins import with_login, without_secrets
from pyguard._state.manifest import Manifest, plain
from pyguard.breaker import Breaker
from pyguard.config.environment import FROM_ENVIRONMENT
from pyguard.config.errors import ConfigError, show
from pyguard.config.frozen import Frozen
from pyguard.config.guard import GuardSettings, _read
from pyguard.config.overload import parse_overload
from pyguard.guard import Guard
from pyguard.limiter import Limiter

_STORES = ("redis", "zookeeper")
_SECRET = r"user|pass|credential|connect_func|auth_data|sasl"  # in the name of an option

_kept: deque[Guard] = deque(maxlen=32)
_locks: dict[int, _thread.RLock] = {}  # by process, since a fork may come while one is held


class _Recipe(NamedTuple):
    token: bytes  # tells the guard apart from any other with the same settings
    settings: GuardSettings
    directory: str | None  # of its state file
    logins: frozenset[str]  # the stores whose secrets are left out
    has_clock: bool
    has_rules: bool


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


def _recipe(guard: Guard, *, has_rules: bool) -> _Recipe:
    settings = guard._settings if has_rules else _without_rules(guard._settings)
    stores = {name: _without_secrets(getattr(settings, name)) for name in _STORES}
    logins = {name for name in _STORES if stores[name] != getattr(settings, name)}
    return _Recipe(
        guard._token,
        settings._replace(clock=None, **stores),
        guard._directory,
        frozenset(logins) | guard._lacks_login,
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


def _open_guards() -> list[Guard]:
    guards = [reference() for reference in Guard._all.copy()]
    return [guard for guard in guards if guard is not None and not guard._attachment.closed]


def _state_dir(recipe: _Recipe) -> str | None:
    """The sender's, if its state file is here. On another machine the setting is read anew."""
    if recipe.directory is not None:
        with suppress(OSError):
            path = os.path.join(recipe.directory, file_name(recipe.settings.name))
            if os.stat(path).st_uid == os.geteuid():
                return recipe.directory
    return recipe.settings.state_dir


def _find(recipe: _Recipe, guards: list[Guard]) -> Guard | None:
    for guard in guards:
        if guard._token == recipe.token:
            return guard
    directory = Guard._directory_of(recipe.settings._replace(state_dir=_state_dir(recipe)))
    wanted = _outline(recipe.settings._replace(state_dir=None))
    # Those of this process's own code come first: they have its logins and its callables.
    for guard in sorted(guards, key=lambda each: each in _kept):
        own = _recipe(guard, has_rules=recipe.has_rules)
        is_alike = _outline(own.settings._replace(state_dir=None)) == wanted
        if is_alike and own.directory == directory and not (own.has_clock or recipe.has_clock):
            return guard
    return None


def _own_login(store: str, wanted: object) -> Any:
    """That store's settings with their secrets, if this process has them."""
    known = [getattr(its._settings, store) for its in _open_guards() if not its._lacks_login]
    with suppress(ConfigError):
        known.append(_read("", store, FROM_ENVIRONMENT))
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


def _open(recipe: _Recipe) -> Guard:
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
    guard = Guard.__new__(Guard)
    guard._lacks_login, guard._is_stand_in = lacking, not recipe.has_rules
    guard._open(settings._replace(**stores))
    if recipe.has_rules:
        guard._token = recipe.token
    if "name" not in guard._manifest.read():  # the service's own says more
        guard._describe()
    _kept.append(guard)
    return guard


def _load_guard(recipe: _Recipe) -> Guard:
    with _locks.setdefault(os.getpid(), _thread.RLock()):
        guards = [guard for guard in _open_guards() if guard.name == recipe.settings.name]
        return _find(recipe, guards) or _open(recipe)


def _load_limiter(recipe: _Recipe, name: str, given: dict[str, Any]) -> Limiter:
    return _load_guard(recipe).limiter(name, **given)


def _load_breaker(recipe: _Recipe, name: str, given: dict[str, Any]) -> Breaker:
    """The settings are parsed ones. Those that it has here already stand."""
    guard = _load_guard(recipe)
    known = guard._registry.breaker(name, {})._given
    return guard._breaker(name, given | known)


def _owner(is_owner: Callable[[Guard], bool]) -> _Recipe:
    guards = filter(None, (reference() for reference in Guard._all.copy()))
    return _recipe(next(filter(is_owner, guards)), has_rules=False)


def reduce_guard(guard: Guard) -> tuple[Any, ...]:
    return _load_guard, (_recipe(guard, has_rules=True),)


def _reduce_limiter(limiter: Limiter) -> tuple[Any, ...]:
    recipe = _owner(lambda guard: guard._store is limiter._store)
    return _load_limiter, (recipe, limiter.name, limiter._given)


def _reduce_breaker(breaker: Breaker) -> tuple[Any, ...]:
    recipe = _owner(lambda guard: guard._publisher.force == breaker._force)
    return _load_breaker, (recipe, breaker.name, breaker._given)


copyreg.pickle(Limiter, _reduce_limiter)
copyreg.pickle(Breaker, _reduce_breaker)
