"""Hashes a key that a person gives, to the bucket that a request with that key would use."""

import os
import re
from contextlib import suppress

from pyguard._native.gate.gate import Gate
from pyguard._native.http.keys import hash_given
from pyguard._native.http.request import Proxies
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.shm.records import Record
from pyguard._rules.key_forms import normalizer
from pyguard.config.keys import Key
from pyguard.config.per_key import GivenKey, HashedKey
from pyguard.config.rule import Rule


def _as_a_request_has_it(source: str, value: str | bytes, client: str) -> tuple[str, object]:
    if source in ("header", "query", "cookie", "param") and isinstance(value, bytes):
        value = os.fsdecode(value)
    if source == "header":
        value = value.strip()
        with suppress(UnicodeError):  # no header has it
            value = os.fsencode(value).decode("latin-1")
    elif source == "param" and value and (normalize := normalizer(source)):
        value = normalize(value)
    if source == "ip":
        return "ip", value or ""
    return ("value", value) if value else ("missing", client)


def _as_a_view_has_it(part: Key, value: str | bytes) -> str | bytes:
    """A view's ``"param:N"`` is a callable, under which ``007`` is 7 with or without a converter.

    A UUID or a fraction stays as given: its form depends on the route's converter.
    """
    if getattr(part.function, "is_param", False) and (normalize := normalizer("param")):
        text = os.fsdecode(value)
        if "." not in text and re.fullmatch(r"-?\d+", number := normalize(text)):
            return str(number)
    return value


def hash_key(
    rule: Rule, record: Record, proxies: Proxies, key: GivenKey | HashedKey, client: str = ""
) -> int:
    """An empty value counts by address: the key's own, or else ``client``."""
    if isinstance(key, HashedKey):
        return key.digest
    parts = rule._parsed.key
    if len(parts) == len(key):  # otherwise a callable gives a tuple, of unknown place and length
        pairs = zip(parts, key, strict=True)
        key = tuple((source, _as_a_view_has_it(part, value)) for part, (source, value) in pairs)
    client = next((str(value) for source, value in key if source == "ip"), client)
    return hash_given(record, proxies, [_as_a_request_has_it(*part, client) for part in key])


def rates_by_hash(rule: Rule, record: Record, proxies: Proxies) -> dict[int, tuple[Rate, ...]]:
    """A rule's ``per_key``."""
    found = {hash_key(rule, record, proxies, key): rates for key, rates in rule._parsed.per_key}
    return {digest: rates for digest, rates in found.items() if rates is not None}


def per_key_by_hash(gate: Gate, rule: Rule) -> dict[str, object]:
    """A rule's ``per_key`` as the manifest has it, with no client's key."""
    record, proxies = Record(gate.attachment, "rule", rule.name), gate.proxies
    entries = zip(rule._parsed.per_key, (rule.per_key or {}).values(), strict=True)
    return {f"{hash_key(rule, record, proxies, key):x}": text for (key, _), text in entries}
