"""The guard: a service's rules, limiters, breakers and semaphores, and the host memory below."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import tzinfo
from typing import Any, Literal, Self, Unpack

from pyguard import _pickling
from pyguard._native.base.refusals import Refused
from pyguard._native.http.request import Request
from pyguard._native.overload.scaling import read_load
from pyguard._native.shm.records import retire_names
from pyguard._parts import Parts
from pyguard._startup import SERVER_PARSERS, open_parts
from pyguard._state.blocks import reset_blocks
from pyguard._state.live_config import update_live_config
from pyguard.breaker import Breaker
from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.clients import Exemption, Network
from pyguard.config.clock import FakeClock
from pyguard.config.durations import Duration
from pyguard.config.environment import FROM_ENVIRONMENT, from_environment
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.frozen import rejects_unknown_settings
from pyguard.config.guard import SETTINGS, GuardSettings, parse_settings
from pyguard.config.overload import Overload
from pyguard.config.rule import OnOutage, Rule, Window
from pyguard.config.semaphore import parse_semaphore
from pyguard.config.text import read_file
from pyguard.limiter import Limiter
from pyguard.semaphore import Semaphore


@rejects_unknown_settings
class Guard:
    """Protects one service. Guards with the same name and ``state_dir`` share their state.

        guard = Guard("scan-api", rules=[Rule("address", rate="500/second")], exempt=["/healthz"])
        app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)

    Unless they are given, ``redis``, ``zookeeper`` and ``enabled`` come from PYGUARD_REDIS,
    PYGUARD_ZOOKEEPER and PYGUARD_ENABLED. Raises ``ConfigError`` for a bad setting or an unusable
    state directory.
    """

    def __init__(
        self,
        name: str,
        rules: Iterable[Rule | Mapping[str, Any]] = (),
        *,
        breakers: Mapping[str, BreakerOptions] | None = None,
        semaphores: Mapping[str, Mapping[str, int | None]] | None = None,
        exempt: Exemption | Iterable[Exemption] | None = (),
        blocks: Network | Iterable[Network] | None = (),
        trusted_proxies: int | Network | Iterable[Network] | None = None,
        client_header: str | None = None,
        ipv6_prefix: int = 64,
        overload: Overload | Mapping[str, Any] | None = None,
        redis: object = FROM_ENVIRONMENT,
        redis_timeout: Duration = 0.1,
        zookeeper: str | Mapping[str, Any] | None = FROM_ENVIRONMENT,
        state_dir: str | os.PathLike[str] | None = None,
        max_keys: int = 500_000,
        headers: Literal["ietf", "legacy", "none"] = "ietf",
        on_refusal: Callable[[Request, Refused], object] | None = None,
        enabled: bool = FROM_ENVIRONMENT,
        clock: FakeClock | None = None,
    ) -> None:
        arguments = locals()
        settings = parse_guard(**{setting: arguments[setting] for setting in SETTINGS})
        self._own(open_parts(settings))
        retire_names(self._parts.attachment)
        self._parts.write_manifest()
        for each, given in settings.semaphores.items():
            self._parts.semaphore(each, given)

    def _own(self, parts: Parts) -> None:
        self._parts, parts.guard = parts, self

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a guard from a TOML file. The environment overrides it; keywords override both.

        guard = Guard.from_file("pyguard.toml", on_refusal=render_refusal)
        """
        return cls(**file_arguments(path, overrides))

    @property
    def name(self) -> str:
        """The service's name, by which workers and hosts find the state that they share."""
        return self._parts.settings.name

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in force, published ones included."""
        self._parts.attachment.refresh()
        return self._parts.registry.rules

    @property
    def enabled(self) -> bool:
        """False if the guard admits everything, as with ``enabled=False``."""
        return self._parts.attachment.enabled

    @property
    def scale(self) -> float:
        """The factor by which the refill of ``adaptive`` rules is scaled: 1 means 100%."""
        self._parts.attachment.refresh()
        return read_load(self._parts.attachment.host)[1]

    def limiter(
        self,
        name: str,
        rate: str | tuple[int, float],
        burst: int | None = None,
        *,
        window: Window = "rolling",
        timezone: str | tzinfo | None = None,
        on_outage: OnOutage | None = None,
        exact: bool = True,
    ) -> Limiter:
        """Return a rate limit for use outside a request. Limiters of one name share buckets.

            sms = guard.limiter("sms", "5/hour")
            sms.allow(phone_number)

        ``burst`` is the most tokens that a bucket holds: by default, the rate's count. The other
        settings mean what they do on a ``Rule``.
        """
        name = read(f"limiter {show(name)}", "name", name, values.name)
        given = {"rate": rate, "burst": burst, "on_outage": on_outage, "exact": exact}
        return self._parts.limiter(name, given | {"window": window, "timezone": timezone})

    def buckets(self, name: str) -> Limiter:
        """Return a limiter over the buckets of the rule or view limit of this name.

            guard.buckets("plan").peek(api_key, rate="1000/month").remaining

        A key is what the rule counts by, such as an address or a header's value; give a tuple if it
        has several parts. If the rule's rate is a callable, ``rate=`` stands in for its result.
        """
        return self._parts.buckets(read(f"rule {show(name)}", "name", name, values.name))

    def breaker(self, name: str, **settings: Unpack[BreakerOptions]) -> Breaker:
        """Return the breaker of this name. Give its settings once; elsewhere the name is enough.

            @guard.breaker("engine", concurrency=2)
            def call_engine(sample): ...

        By default it opens when over half of at least 20 calls in 10 s have failed, stays open
        for 5 s, and closes once 2 probes have succeeded.
        """
        owner = f"breaker {show(name)}"
        name = read(owner, "name", name, values.name)
        return self._parts.breaker(name, parse_breaker(owner, settings))

    def semaphore(
        self, name: str, limit: int | None = None, per_key: int | None = None
    ) -> Semaphore:
        """Return the semaphore of this name. Give its settings once; elsewhere the name is enough.

            with guard.semaphore("engine", 6, per_key=2).slot(device, wait="30s"):
                scan(sample)

        At most ``limit`` slots are held at once, and ``per_key`` under any one key. It needs at
        least one of the two. They count across the host, or with Redis across all hosts.
        """
        name = read(f"semaphore {show(name)}", "name", name, values.name)
        given = parse_semaphore(name, {"limit": limit, "per_key": per_key})
        return self._parts.semaphore(name, given)

    def publish(self, text: str | None) -> bool:
        """Apply this TOML's rules, breakers and semaphores to every worker on every host.

            guard.publish('[[rules]]\\nname = "address"\\nrate = "50/second"')

        Omitted settings keep their values from the code, and ``None`` restores the code's rules.
        The change applies on this host at once. Returns False if ZooKeeper or Redis does not have
        it after 5 s. Invalid text raises ``ConfigError`` and changes nothing.
        """
        return self._parts.publish(text)

    def block(self, range: Network | Iterable[Network], duration: Duration | None = None) -> bool:
        """Refuse an address, a range or a list of them with 403, on every worker of every host.

            guard.block("203.0.113.0/24", duration="1h")

        Without a duration it lasts until ``unblock``. It applies on this host at once. Returns
        False if ZooKeeper or Redis does not have it yet. Raises ``ConfigError``, changing nothing,
        for a bad range or for more than 10,000 at once.
        """
        return self._parts.blocks.block(range, duration)

    def unblock(self, range: Network | Iterable[Network]) -> bool:
        """Lift blocks, each given as it was to ``block``. Returns False as ``block`` does.

        Raises ``ConfigError``, changing nothing, if a range is only a part of a blocked one.
        """
        return self._parts.blocks.unblock(range)

    def stats(self) -> dict[str, Any]:
        """Return the host's counters and breaker states, as dicts, strings and numbers.

        guard.stats()["rules"]["address"]["refused"]
        """
        self._parts.registry.poll_breakers()
        found = self._parts.snapshot_with_keys()
        for name, auto in self._parts.registry.auto_limits().items():
            if name in found["rules"]:
                found["rules"][name]["auto"] = auto
        return found

    def reset(self) -> None:
        """Reset this host: refill buckets, close breakers, and clear counters and live config.

        Redis and ZooKeeper are not changed, so the fleet's buckets and live config still apply.
        Requests in flight keep their slots.
        """
        if self._parts.attachment.closed:
            return
        has_fleet = self._parts.publisher.store is not None
        update_live_config(
            self._parts.publisher.control,
            lambda old: {each: its for each, its in old.items() if has_fleet and not its.is_local},
        )
        reset_blocks(self._parts.attachment.host, has_store=has_fleet)
        self._parts.attachment.host.reset(keep_forced=has_fleet)

    def close(self) -> None:
        """Detach from host memory, which other workers keep. A closed guard refuses nothing."""
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_pickling.recipe_of(self._parts, has_rules=True),)

    def __repr__(self) -> str:
        return f"<Guard {self.name!r}>"


DEFAULT_ARGUMENTS: dict[str, Any] = {"rules": (), **(Guard.__init__.__kwdefaults__ or {})}


def parse_guard(name: object, **given: object) -> GuardSettings:
    """Validate a guard's arguments. Those that are omitted take their defaults."""
    return parse_settings(DEFAULT_ARGUMENTS | given | {"name": name}, SERVER_PARSERS)


def file_arguments(path: str | os.PathLike[str], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge a guard's arguments from a TOML file, the environment and overrides, which win."""
    settings = read_file(path) | dict.fromkeys(from_environment(), FROM_ENVIRONMENT) | overrides
    reject_unknown(f"file {show(os.fspath(path))}", settings, SETTINGS)
    if "name" not in settings:
        raise ConfigError(f'file {show(os.fspath(path))}: start it with name = "my-service"')
    return settings


def parts_of(guard: Guard) -> Parts:
    """Return a guard's internal interface, for adapters and clients. Not public."""
    return guard._parts


def _unpickle(recipe: _pickling.Recipe) -> object:
    parts = _pickling.load_parts(recipe)
    if parts.guard is None:
        Guard.__new__(Guard)._own(parts)
    return parts.guard
