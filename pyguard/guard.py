"""The guard: a service's rules, limiters and breakers, and the host memory under them."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, Unpack

from pyguard._control.publisher import Publisher
from pyguard._native.base.refusals import Refused
from pyguard._native.http.request import Request
from pyguard._native.overload.scaling import read_load
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import retire_names
from pyguard._overload.stats import overload_stats
from pyguard._rules.compiler import build_gate
from pyguard._rules.live_registry import LiveRegistry
from pyguard._rules.stats import snapshot
from pyguard._runtime.background import Background, Task, is_uwsgi_without_threads
from pyguard._runtime.logs import logger
from pyguard._state import sandbox
from pyguard._state.directory import default_directory, given_directory
from pyguard._state.file import open_host, private_host
from pyguard._state.live_config import RULES, update_live_config
from pyguard._state.manifest import Manifest
from pyguard.breaker import Breaker
from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.durations import Duration
from pyguard.config.environment import FROM_ENVIRONMENT, from_environment
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.guard import SETTINGS, GuardSettings, parse_guard
from pyguard.config.limiter import parse_limiter
from pyguard.config.overload import Overload
from pyguard.config.rule import Rule
from pyguard.limiter import Limiter
from pyguard.testing import FakeClock


class Guard:
    """Protects one service. Guards with the same name and ``state_dir`` share their state.

        guard = Guard("scan-api", rules=[Rule("address", rate="500/second")], exempt=["/healthz"])
        app.wsgi_app = WSGIMiddleware(app.wsgi_app, guard)

    Unless they are given, ``redis``, ``zookeeper`` and ``enabled`` come from PYGUARD_REDIS,
    PYGUARD_ZOOKEEPER and PYGUARD_ENABLED. Raises ``ConfigError`` for a bad setting or an unusable
    state directory.
    """

    _all: ClassVar[set["weakref.ref[Guard]"]] = set()  # of this process, for pyguard._pickling
    _lacks_login: frozenset[str] = frozenset()  # the stores whose secrets a pickle left out
    _is_stand_in = False  # opened for a pickled limiter or breaker, so without rules or sampler

    def __init__(
        self,
        name: str,
        rules: Iterable[Rule | Mapping[str, Any]] = (),
        *,
        breakers: Mapping[str, BreakerOptions] | None = None,
        exempt: object = (),
        trusted_proxies: object = None,
        ipv6_prefix: int = 64,
        overload: Overload | Mapping[str, Any] | None = None,
        redis: object = FROM_ENVIRONMENT,
        redis_timeout: Duration = 0.1,
        zookeeper: str | Mapping[str, Any] | None = FROM_ENVIRONMENT,
        state_dir: str | os.PathLike[str] | None = None,
        max_keys: int = 500_000,
        headers: str = "ietf",
        on_refusal: Callable[[Request, Refused], object] | None = None,
        enabled: bool = FROM_ENVIRONMENT,
        clock: FakeClock | None = None,
        **unknown: object,
    ) -> None:
        settings = parse_guard(
            name,
            rules=rules,
            breakers=breakers,
            exempt=exempt,
            trusted_proxies=trusted_proxies,
            ipv6_prefix=ipv6_prefix,
            overload=overload,
            redis=redis,
            redis_timeout=redis_timeout,
            zookeeper=zookeeper,
            state_dir=state_dir,
            max_keys=max_keys,
            headers=headers,
            on_refusal=on_refusal,
            enabled=enabled,
            clock=clock,
            **unknown,
        )
        self._open(settings)
        retire_names(self._attachment)
        self._describe()

    def _open(self, settings: GuardSettings) -> None:
        self._sandboxed_as = sandbox.name_inside(settings.name, settings.state_dir)
        if self._sandboxed_as is not None:
            # A fleet would remember the last run of the tests, and may have a real service in it.
            for store in ("redis", "zookeeper"):
                if settings.enabled and getattr(settings, store) is not None:
                    sandbox.note_ignored(settings.name, store)
            settings = settings._replace(redis=None, zookeeper=None)
        self._settings = settings
        self._token, self._directory = os.urandom(16), self._directory_of(settings)
        self._assemble()
        self._all.add(weakref.ref(self, self._all.discard))
        needs_threads = settings.redis or settings.zookeeper or settings.overload
        if needs_threads and settings.enabled and is_uwsgi_without_threads():
            logger().error(
                "guard %s: uWSGI runs no thread in an idle worker, so Redis, ZooKeeper and "
                "adaptive rules will be unreliable; start it with --enable-threads",
                show(self.name),
            )

    @staticmethod
    def _directory_of(settings: GuardSettings) -> str | None:
        """Where its state file is; ``None`` in a sandbox, which each process finds for itself."""
        if sandbox.name_inside(settings.name, settings.state_dir) is not None:
            return None
        given = os.path.expanduser(given_directory(settings.state_dir))
        return os.path.realpath(given or default_directory())

    def _describe(self) -> None:
        given = {name: breaker._given for name, breaker in self._registry.breakers.items()}
        self._manifest.write(self._settings, self._attachment.prefix, given)
        self._registry.on_view = self._manifest.note_view

    def _assemble(self) -> None:
        self._attachment = self._attach()
        self._store = self._open_store()
        self._gate = build_gate(self._settings, self._store)
        has_fleet = self._settings.zookeeper is not None
        self._publisher = Publisher(self.name, self._attachment, has_fleet=has_fleet)
        self._manifest = Manifest(self._publisher.control)
        self._registry = LiveRegistry(self._settings, self._gate, self._publisher)
        self._background = self._plan_background()
        # Limiters, breakers and gates all hold the attachment, and through this the guard.
        self._attachment.on_start = self._start_background
        weakref.finalize(self, self._background.close).atexit = False
        self._attachment.on_config_change = self._registry.catch_up
        if self.enabled:
            self._registry.catch_up()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """A guard with the settings in a TOML file. The environment wins, and keywords over both.

        guard = Guard.from_file("pyguard.toml", on_refusal=render_refusal)
        """
        from pyguard.config.text import read_file

        settings = read_file(path) | dict.fromkeys(from_environment(), FROM_ENVIRONMENT) | overrides
        reject_unknown(f"file {show(os.fspath(path))}", settings, SETTINGS)
        if "name" not in settings:
            raise ConfigError(f'file {show(os.fspath(path))}: start it with name = "my-service"')
        return cls(**settings)

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in force, published ones included."""
        self._attachment.refresh()
        return self._registry.rules

    @property
    def enabled(self) -> bool:
        return self._attachment.enabled

    @property
    def scale(self) -> float:
        """The factor by which the refill of ``adaptive`` rules is scaled now: 1 when whole."""
        self._attachment.refresh()
        return read_load(self._attachment.host)[1]

    def limiter(
        self, name: str, rate: str, burst: int | None = None, *, on_outage: str | None = None
    ) -> Limiter:
        """A rate limit for use outside a request. Limiters of one name share their buckets.

        sms = guard.limiter("sms", "5/hour")
        sms.allow(phone_number)
        """
        name = read(f"limiter {show(name)}", "name", name, values.name)
        given = {"rate": rate, "burst": burst, "on_outage": on_outage}
        settings = parse_limiter(name, given)
        record = self._registry.record("limiter", name)
        self._manifest.note("limiters", name, {"rate": rate, "burst": burst})
        return Limiter(record, self._store, *settings, given, self._registry.limiter_change(name))

    def breaker(self, name: str, **settings: Unpack[BreakerOptions]) -> Breaker:
        """The breaker of this name. Give its settings once; elsewhere the name is enough.

            @guard.breaker("engine", concurrency=2)
            def ask_engine(sample): ...

        By default it opens when over half of at least 20 calls in 10 s have failed, stays open
        for 5 s, and closes once 2 probes have succeeded.
        """
        owner = f"breaker {show(name)}"
        name = read(owner, "name", name, values.name)
        return self._breaker(name, parse_breaker(owner, settings))

    def _breaker(self, name: str, parsed: dict[str, Any]) -> Breaker:
        breaker = self._registry.breaker(name, parsed)
        self._manifest.note("breakers", name, breaker._given)
        return breaker

    def publish(self, text: str | None) -> bool:
        """Make the rules and breaker settings in this TOML those of every worker on every host.

            guard.publish('[[rules]]\\nname = "address"\\nrate = "50/second"')

        Settings that the text omits keep the values in the code, and ``None`` returns to the rules
        there. They hold on this host at once; False means that ZooKeeper does not have them yet.
        Raises ``ConfigError``, changing nothing.
        """
        if text is None:
            return self._publisher.publish(RULES, None)
        from pyguard.config.text import published_tables

        tables = published_tables(text, self.name, SETTINGS)
        return self._publisher.publish(RULES, self._registry.prepare(tables))

    def stats(self) -> dict[str, Any]:
        """The host's counters and its breakers' states, as plain data.

        guard.stats()["rules"]["address"]["refused"]
        """
        self._registry.look_at_breakers()
        found = self._snapshot()
        for name, auto in self._registry.auto_limits().items():
            if name in found["rules"]:
                found["rules"][name]["auto"] = auto
        return found

    def _snapshot(self) -> dict[str, Any]:
        control = self._publisher.control
        found = {"name": self.name} | snapshot(
            self._attachment,
            self._registry,
            self._manifest,
            has_zookeeper=self._settings.zookeeper is not None,
        )
        found |= self._store.stats()
        if self._settings.zookeeper is not None:
            found["zookeeper"] = {
                "connected": control.connected,
                "in_outage": control.unavailable,
                "hosts": control.hosts,
            }
        if self._settings.overload is not None or self._gate.minds_queue_age:
            found["overload"] = overload_stats(self._gate)
        return found

    def reset(self) -> None:
        """Start this host afresh: full buckets, closed breakers, no counts and no orders.

        It changes nothing in Redis or ZooKeeper, so the fleet's buckets and orders still apply.
        Requests in flight keep their slots.
        """
        if self._attachment.closed:
            return
        if self._settings.zookeeper is None:
            update_live_config(self._publisher.control, lambda _: {})
        self._attachment.host.reset()

    def close(self) -> None:
        """Let go of host memory, which stays for others. A closed guard refuses nothing."""
        self._attachment.first_sync = None
        self._background.close()
        self._store.close()
        self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from pyguard._pickling import reduce_guard

        return reduce_guard(self)

    def __repr__(self) -> str:
        return f"<Guard {self.name!r}>"

    def _attach(self) -> Attachment:
        settings = self._settings
        injected = settings.clock._memory if settings.clock else None
        is_private = not settings.enabled or (injected is not None and settings.state_dir is None)
        if is_private:
            host = private_host(settings.max_keys if settings.enabled else 1)
        else:
            now = injected[0] if injected else None
            state_dir = None if self._sandboxed_as else settings.state_dir
            host = open_host(self._sandboxed_as or settings.name, state_dir, settings.max_keys, now)
        sandbox.note_host(host, settings.name, is_private=is_private)
        buffer = settings.clock._buffer if settings.clock else None
        attachment = Attachment(host, buffer, settings.enabled)
        # Another thread may have closed the host's last guard just before this one counted.
        return attachment if host.attached else self._attach()

    def _open_store(self) -> Store:
        settings = self._settings
        if settings.redis is None or not settings.enabled:
            return Store(self._attachment)
        from pyguard._redis.store import NoLoginStore, RedisStore

        if "redis" in self._lacks_login:
            return NoLoginStore(self._attachment, self.name)
        return RedisStore(self._attachment, self.name, settings.redis, settings.redis_timeout)

    def _start_background(self) -> None:
        if not self._background.start():
            self._attachment.start_again()

    def _plan_background(self) -> Background:
        """The duties run in threads, so they hold only weak references to the guard's parts."""
        tasks: list[Callable[[], Task]] = []
        name, control = self.name, self._publisher.control
        if "zookeeper" in self._lacks_login:  # if it were elected, the whole host would be cut off
            return Background(control, tasks)
        attachment, registry = weakref.proxy(self._attachment), weakref.proxy(self._registry)
        if (ensemble := self._settings.zookeeper) is not None:
            from pyguard._control.zookeeper.first_sync import FirstSync
            from pyguard._control.zookeeper.reconciler import Reconciler
            from pyguard._control.zookeeper.sync_loop import SyncLoop

            def sync_loop() -> Task:
                reconciler = Reconciler(name, attachment, control, lambda new: registry.check(new))
                return SyncLoop(
                    name, ensemble, control, reconciler, lambda: registry.look_at_breakers()
                )

            tasks.append(sync_loop)
            if self.enabled:
                first_sync = FirstSync(self._settings, self._attachment, self._publisher)
                self._attachment.first_sync = first_sync
        if self._settings.overload is not None:
            from pyguard._overload.sampler import HostSampler
            from pyguard._overload.scaler import Scaler

            overload = weakref.proxy(self._settings.overload)  # its sampler may hold the guard

            def scaler() -> Task:
                sampler = (lambda: overload.sampler()) if overload.sampler else HostSampler()
                return Scaler(attachment, overload, sampler, lambda: registry.has_adaptive_rules())

            tasks.append(scaler)
        return Background(control, tasks, is_stand_in=self._is_stand_in)
