"""Keys that people give, to ``per_key``, ``guard.buckets`` and ``pyguard reset``.

They may be clients' secrets, so no message quotes one.
"""

import ipaddress
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pyguard._native.base.keyhash import normalize_key
from pyguard._native.ratelimit.rate import Rate
from pyguard.config.errors import show
from pyguard.config.keys import Key

MAX_ENTRIES = 100_000

GivenKey = tuple[tuple[str, str | bytes], ...]  # the source of each part, and its value


class HashedKey(NamedTuple):
    """A key that is known only by its hash, as in the manifest."""

    digest: int


# In order: a later entry for the same bucket wins. No rates is unlimited, and None is the rule's.
PerKey = Sequence[tuple[GivenKey | HashedKey, tuple[Rate, ...] | None]]


def split_key(keys: Sequence[Key], given: object) -> GivenKey:
    """Pair a key's values with the rule's parts. Raises ``ValueError``, or ``TypeError``."""
    found = normalize_key(given)
    if isinstance(found, str) and len(keys) > 1:  # as TOML must write it
        found = tuple(shlex.split(found))
    values = found if isinstance(found, tuple) else (found,) if found or keys else ()
    sources = [key.source for key in keys]
    if "callable" in sources and len(values) > len(keys):  # it may return a tuple
        at = sources.index("callable")
        sources[at:at] = ["callable"] * (len(values) - len(keys))
    if len(values) != len(sources):
        parts = ", ".join(f"{key.source}:{key.name}".rstrip(":") for key in keys)
        raise ValueError(
            f"give one key for each of {parts}" if keys else "it is global; give no key"
        )
    return tuple(
        (source, _address(value) if source == "ip" and value else value)
        for source, value in zip(sources, values, strict=True)
    )


def _address(value: str | bytes) -> str:
    try:
        return str(ipaddress.ip_address(str(value).strip().partition("%")[0]))
    except ValueError:
        raise ValueError("a client's address is like 203.0.113.7 or 2001:db8::7") from None


def parse_per_key(
    value: object, keys: Sequence[Key], parse_plan: Callable[[object], tuple[Rate, ...]]
) -> PerKey:
    if value is None:
        return ()
    if not isinstance(value, Mapping):
        raise ValueError('must be a table of keys and their rates, as in {"acme": "500/hour"}')
    if len(value) > MAX_ENTRIES:
        raise ValueError(f"give at most {MAX_ENTRIES:,} keys")
    if not keys:
        raise ValueError('needs a key that tells clients apart, and "global" does not')
    entries, parse_once = [], cache(parse_plan)
    for number, (given, rate) in enumerate(value.items(), 1):
        try:
            key = given if isinstance(given, HashedKey) else _named_key(keys, given)
            entries.append((key, None if rate is False else _plan(rate, parse_once)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"entry {number}: {error}") from None
    return entries


def _named_key(keys: Sequence[Key], given: object) -> GivenKey:
    key = split_key(keys, given.strip() if isinstance(given, str) else given)
    if not all(value for _, value in key):
        raise ValueError("its key is empty")
    return key


def _plan(rate: object, parse: Callable[[object], tuple[Rate, ...]]) -> tuple[Rate, ...]:
    if isinstance(rate, Mapping):
        raise ValueError("in TOML, put a key that has dots in quotes")
    try:
        return parse(tuple(rate) if isinstance(rate, list) else rate)
    except ValueError as error:
        # Text with no "/" may be a key, on the wrong side.
        what = f"rate {show(rate)}" if isinstance(rate, str) and "/" in rate else "rate"
        raise ValueError(f"{what}: {error}") from None
