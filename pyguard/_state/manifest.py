"""The manifest: a guard's settings in its state file, so that the command need not import the app.

It is JSON, and holds no login. The newest guard to start describes its program at the top level,
and moves other programs that still run to "earlier". Limiters, breakers and view rules are shared
by all programs, and any worker may add one at any time. They are removed once the host has retired
their names.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import tzinfo
from typing import Any

from pyguard._native.gate.snapshot import find_records
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Host
from pyguard._native.shm.records import MAX_RECORDS
from pyguard._runtime.logs import fields, logger
from pyguard._state.later_settings import put_back, set_apart
from pyguard._state.logins import CODE as CODE
from pyguard._state.logins import share_login, without_secrets
from pyguard.config.breaker import CODE_ONLY
from pyguard.config.errors import show
from pyguard.config.guard import GuardSettings
from pyguard.config.limiter import DEFAULTS
from pyguard.config.patterns import Pattern
from pyguard.config.per_key import HashedKey
from pyguard.config.ranges import range_text
from pyguard.config.rule import Rule

_PROGRAM = ("name", "arguments", "zookeeper", "prefix", "redis")
_MAX_EARLIER = 7
_MAX_BYTES_WITH_EARLIER = 1_000_000
_ATTEMPTS = 200  # a failed attempt almost always means that another worker's succeeded
_UNBATCHED_VIEWS = 32
_KINDS = {"limiters": "limiter", "breakers": "breaker", "views": "rule", "semaphores": "semaphore"}
_ZOOKEEPER_FILES = ("ca", "certfile", "keyfile")
_ZOOKEEPER_FLAGS = ("use_ssl", "verify_certs", "check_hostname")


def to_json(value: Any) -> Any:
    """Convert a value to what JSON would give back, with ``CODE`` for what it cannot hold."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, tzinfo):
        return str(value)
    if isinstance(value, bytes):
        return {"$": "bytes", "hex": value.hex()}
    if isinstance(value, Mapping):
        return {to_json(name): to_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple | Set):
        return [to_json(each) for each in value]
    return value.total_seconds() if hasattr(value, "total_seconds") else CODE


def with_placeholders(value: Any, setting: str = "") -> Any:
    """Undo ``to_json``, with a dummy for each callable: ``when`` is true, and ``cost`` is 1."""
    if value == CODE:
        return lambda _: {"when": True, "cost": 1}.get(setting)
    if setting == "per_key" and isinstance(value, dict):
        return {HashedKey(int(digest, 16)): rate for digest, rate in value.items()}
    if isinstance(value, dict):
        table = {name: with_placeholders(each, name) for name, each in value.items()}
        for place in table.pop("params") if {"key", "params"} <= table.keys() else ():
            table["key"][place].is_param = True
        return table
    if isinstance(value, list):
        return [with_placeholders(each, setting) for each in value]
    return value


def _escaped(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode())


def _pattern_text(pattern: Pattern) -> str:
    names = {position: name for name, position in pattern.params.items()}
    parts = [
        f"<{names[position]}>" if segment is None else re.sub(r"[%<>{}*?#\s]", _escaped, segment)
        for position, segment in enumerate(pattern.segments)
    ]
    if pattern.rest:
        parts.append(f"<path:{names[len(parts)]}>" if len(parts) in names else "*")
    return "/" + "/".join(parts)


def _without_code(settings: Mapping[str, Any]) -> Any:
    return to_json({name: value for name, value in settings.items() if name not in CODE_ONLY})


def describe_rule(rule: Rule) -> dict[str, Any]:
    """A rule's settings as JSON. Lists come from the parsed form, as an iterator may be given.

    ``per_key`` is only counted, since its keys may be secrets.
    """
    table, parsed = rule._given(), rule._parsed
    parts = [key.function or f"{key.source}:{key.name}".rstrip(":") for key in parsed.key]
    lists = {
        "path": [_pattern_text(pattern) for pattern in parsed.patterns],
        "methods": sorted(parsed.methods),
        "key": parts or ["global"],
        "per_key": len(parsed.per_key),
    }
    table |= {name: value for name, value in lists.items() if name in table}
    if isinstance(rule.breaker, Mapping):
        table["breaker"] = _without_code(rule.breaker)
    return dict(to_json(table))


def describe_limiter(given: Mapping[str, Any]) -> dict[str, Any]:
    later = {name: given[name] for name, its in DEFAULTS.items() if given.get(name, its) != its}
    return {"rate": given["rate"], "burst": given["burst"], **later}


def _deployment(redis: Any) -> Any:
    """How to reach Redis. A socket's path is made absolute: the command runs in any directory."""
    options, *sentinels = (
        each | {"path": os.path.abspath(each["path"])} if "path" in each else each
        for each in (redis.options, *redis.sentinels)
    )
    return to_json(redis._asdict() | {"options": options, "sentinels": sentinels})


def _ensemble(options: Mapping[str, Any], chroot: str) -> dict[str, Any]:
    """How to reach ZooKeeper. The login is left out: it could change every host's rules."""
    found = {name: options[name] for name in _ZOOKEEPER_FLAGS if name in options}
    found |= {name: options[name] for name in _ZOOKEEPER_FILES if options.get(name)}
    return {
        "options": to_json(found | {"hosts": options["hosts"] + chroot}),
        "has_login": bool(options["auth_data"] or options.get("sasl_options")),
    }


def _describe(settings: GuardSettings, rules: list[Any], prefix: bytes | None) -> dict[str, Any]:
    exempt, trust, redis = settings.exempt, settings.trusted_proxies, settings.redis
    overload = settings.overload and settings.overload._given() | {"sampler": None}
    if overload:
        overload.pop("key", None)  # the command sheds nothing, and that of release 0.1 has no `key`
    later = {"client_header": settings.client_header, "blocks": [*map(range_text, settings.blocks)]}
    return {
        "name": settings.name,
        "arguments": {
            "rules": rules,
            "exempt": [
                *map(_pattern_text, exempt.paths),
                *(f"{address}/{length}" for address, length in exempt.ranges),
                *[CODE] * len(exempt.tests),
            ],
            "trusted_proxies": trust.hops
            or [f"{address}/{length}" for address, length in trust.ranges] + ["unix"] * trust.unix,
            "ipv6_prefix": settings.ipv6_prefix,
            "overload": to_json(overload),
            **{name: value for name, value in later.items() if value},
        },
        "zookeeper": settings.zookeeper and _ensemble(*settings.zookeeper),
        "prefix": prefix and prefix.decode(),
        "redis": redis and _deployment(redis),
    }


def _program(manifest: dict[str, Any]) -> dict[str, Any]:
    """The newest program's description, without the login that release 0.1 wrote there."""
    program = {name: manifest.get(name) for name in _PROGRAM}
    return program | {"redis": program["redis"] and without_secrets(program["redis"])}


def _mark_of(program: dict[str, Any]) -> int:
    """A hash of the description, with which a program's workers mark the host while they run."""
    return int.from_bytes(hashlib.sha256(json.dumps(program, sort_keys=True).encode()).digest()[:7])


def running_programs(manifest: dict[str, Any], host: Host) -> list[dict[str, Any]]:
    """The descriptions of the programs that are running, newest first."""
    newest = _program(manifest)
    mark = _mark_of(newest)
    # Release 0.1 sets no mark, so its workers are assumed to be running.
    is_running = "name" in manifest and (manifest.get("mark") != mark or host.is_marked(mark))
    earlier = [each for each in manifest.get("earlier", ()) if host.is_marked(_mark_of(each))]
    return [newest] * is_running + earlier


def rules_of(programs: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Their rules' tables, by name. Of two with one name, it is the first program's."""
    found: dict[str, dict[str, Any]] = {}
    for program in programs:
        for table in program["arguments"]["rules"]:
            found.setdefault(table["name"], table)
    return found


class Manifest:
    """One guard's reader and writer of its host's manifest."""

    def __init__(
        self, control: ControlBlock, hash_per_key: Callable[[Rule], Any] = lambda _: {}
    ) -> None:
        self._control = control
        self._hash_per_key = hash_per_key
        self._last: tuple[int, dict[str, Any]] = (0, {})  # with its version
        self._own: dict[str, Any] = {}
        self._noted: set[tuple[str, str, int]] = set()
        self._unsaved: dict[tuple[str, str], Any] = {}  # the next write includes these
        self._new_views = 0  # since the last flush
        self._has_warned = False

    def read(self) -> dict[str, Any]:
        """The manifest; empty if there is none, or it is damaged."""
        return self._read()[1]

    def write(
        self,
        settings: GuardSettings,
        prefix: bytes | None,
        breakers: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """Describe this program, as the newest."""
        self._unsaved |= {("breakers", name): _without_code(its) for name, its in breakers.items()}
        host = self._control.host
        described = _describe(settings, [*map(self._describe_rule, settings.rules)], prefix)
        own = _program(described)
        host.mark(mark := _mark_of(own))
        self._own = own | {"mark": mark}

        def start(old: dict[str, Any]) -> dict[str, Any]:
            programs = _program(old), *old.get("earlier", ())
            others = [each for each in programs if each != own and host.is_marked(_mark_of(each))]
            new = old | self._own
            new["earlier"] = others[:_MAX_EARLIER]
            new["logins"] = share_login(host, described["redis"], old.get("logins", []))
            return self._drop_retired(new)

        self._change(start)

    def note(self, kind: str, name: str, settings: Mapping[str, Any]) -> None:
        """Add a limiter or a breaker. A repeat is free: every request may make one."""
        if self._add(kind, name, settings):
            self._save()

    def note_view(self, rule: Rule) -> None:
        """Add a view rule. Many in a row are written in batches, so ``flush`` must follow.

        Each write covers the whole manifest, so the batches double in size.
        """
        if self._add("views", rule.name, self._describe_rule(rule)):
            self._new_views += 1
            if self._new_views <= _UNBATCHED_VIEWS or self._new_views.bit_count() == 1:
                self._save()

    def flush(self) -> None:
        count, self._new_views = self._new_views, 0
        if count > _UNBATCHED_VIEWS:
            self._save()

    def _describe_rule(self, rule: Rule) -> dict[str, Any]:
        table = describe_rule(rule)
        keys = enumerate(rule._parsed.key)
        if params := [place for place, key in keys if getattr(key.function, "is_param", False)]:
            table["params"] = params  # the callables that stand for a view's "param:N"
        return (
            table | {"per_key": to_json(self._hash_per_key(rule))} if "per_key" in table else table
        )

    def _add(self, kind: str, name: str, settings: Mapping[str, Any]) -> bool:
        if not settings or (kind, name, len(settings)) in self._noted:
            return False
        if len(self._noted) > 2 * MAX_RECORDS:  # upstreams' breakers come and go
            self._noted.clear()
            self._unsaved.clear()
        self._noted.add((kind, name, len(settings)))
        self._unsaved[kind, name] = _without_code(settings)
        return True

    def _save(self) -> None:
        self._change(lambda old: old or self._own)

    def _read(self) -> tuple[int, dict[str, Any]]:
        version, data = self._control.read_manifest()
        if version == (last := self._last)[0]:
            return last
        try:
            self._last = last = version, put_back(json.loads(zlib.decompress(data)))
        except zlib.error:
            return version, {}
        return last

    def _drop_retired(self, manifest: dict[str, Any]) -> dict[str, Any]:
        for kind in _KINDS.keys() & manifest.keys():
            names = find_records(self._control.host, _KINDS[kind], ())
            manifest[kind] = {name: its for name, its in manifest[kind].items() if name in names}
        return manifest

    def _change(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Update the manifest. A failure is only logged, since workers can run without it."""
        try:
            for _ in range(_ATTEMPTS):
                version, old = self._read()
                new, unsaved = dict(change(old)), self._unsaved.copy()
                for kind in {kind for kind, _ in unsaved}:
                    added = {name: table for (its, name), table in unsaved.items() if its == kind}
                    new[kind] = new.get(kind, {}) | added
                if self._replace(version, old, new):
                    for key, table in unsaved.items():
                        if self._unsaved.get(key) is table:
                            self._unsaved.pop(key, None)
                    break
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                message = "guard %s: the pyguard command will not know all of its settings: %s"
                guard = self._own.get("name")
                extra = fields("state.settings_unsaved", guard=guard, error=str(error))
                logger().warning(message, show(guard), error, extra=extra)
        with suppress(OSError):
            self._control.erase_old_manifests()

    def _replace(self, version: int, old: dict[str, Any], new: dict[str, Any]) -> bool:
        new["redis"] = _program(new)["redis"]
        if any(len(new.get(kind, ())) > MAX_RECORDS for kind in _KINDS):
            self._drop_retired(new)
        if new == old:
            return True
        new = set_apart(new)
        data = zlib.compress(json.dumps(new).encode(), 1)
        if len(data) > _MAX_BYTES_WITH_EARLIER:
            data = zlib.compress(json.dumps(new | {"earlier": []}).encode(), 1)
        try:
            return self._control.replace_manifest(version, data)
        except OSError:
            if old.get("redis") != _program(old)["redis"]:  # erase it, rather than leave a login
                self._control.replace_manifest(version, b"")
            raise
