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
    showing = registry.showing_keys()

    def lists(name: str | None) -> dict[str, Any]:
        return {
            title: [{"key": _shown(key, name in showing), "count": key.requests} for key in keys]
            for title, keys in zip(("heaviest", "refused"), found.get(name, ([], [])), strict=True)
        }

    return {"rules": {name: lists(name) for name in names}, "overload": lists(None)}


def parse_fingerprint(text: str) -> int | None:
    """Read a fingerprint, which may follow the start of a key that was cut."""
    found = re.fullmatch(r"(?s)(?:.+\.\.\. )?fp:([0-9a-f]{16})", text.strip().lower())
    return int(found[1], 16) if found else None


def listed_keys(attachment: Attachment) -> dict[str | None, list[TopKey]]:
    """All the keys that this host lists, by the name of their rule, or ``None`` for shedding."""
    found = read_top_keys(attachment, _ALL_ROWS)
    return {name: heaviest + refused for name, (heaviest, refused) in found.items()}
