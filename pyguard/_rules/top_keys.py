"""The heaviest and the most refused keys, as ``stats()`` shows them, and their fingerprints."""

import re
from collections.abc import Iterable
from typing import Any

from pyguard._native.shm.host import Attachment
from pyguard._native.shm.top_keys import TopKey, read_top_keys
from pyguard._rules.live_registry import LiveRegistry

MAX_ROWS = 100  # as many keys as can have 1% each
_ALL_ROWS = 1 << 20


def _shown(key: TopKey, shows_keys: bool) -> str:
    fingerprint = f"fp:{key.fingerprint:016x}"
    if not (key.is_address or (key.text and shows_keys)):
        return fingerprint
    return f"{key.text}... {fingerprint}" if key.is_cut else key.text


def top_keys(
    attachment: Attachment, registry: LiveRegistry, names: Iterable[str]
) -> dict[str, Any]:
    found = read_top_keys(attachment, MAX_ROWS)
    # A key's text is kept for an hour, and must not outlast a change to `show_keys`.
    hidden = {rule.name for rule in (*registry.rules, *registry.view_rules) if not rule.show_keys}

    def lists(name: str | None) -> dict[str, Any]:
        return {
            title: [{"key": _shown(key, name not in hidden), "count": key.requests} for key in keys]
            for title, keys in zip(("heaviest", "refused"), found.get(name, ([], [])), strict=True)
        }

    return {"rules": {name: lists(name) for name in names}, "overload": lists(None)}


def parse_fingerprint(text: str) -> int | None:
    found = re.fullmatch(r"fp:([0-9a-f]{16})", text.strip().lower())
    return int(found[1], 16) if found else None


def digest_of(attachment: Attachment, name: str, fingerprint: int) -> int | None:
    """The hash that names a key's buckets under a rule, or ``None`` if this host cannot tell."""
    if attachment.prefix or not attachment.fleet_secret:
        return fingerprint
    heaviest, refused = read_top_keys(attachment, _ALL_ROWS).get(name, ([], []))
    return next((key.digest for key in heaviest + refused if key.fingerprint == fingerprint), None)
