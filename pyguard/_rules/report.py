"""What a host tells the fleet of its rules, so that the command can name a host that differs."""

import json
import zlib
from collections import Counter
from typing import Any

from pyguard._native.shm.control import ControlBlock
from pyguard._state.live_config import RULES, live_entries
from pyguard._state.manifest import Manifest, rules_of, running_programs
from pyguard.config.published import Table


def _without_keys(table: Table) -> Table:
    """Give ``per_key`` as the number of keys at each rate. Its hashes may be this host's own."""
    if not isinstance(keys := table.get("per_key"), dict):
        return table
    return {**table, "per_key": dict(sorted(Counter(map(str, keys.values())).items()))}


def settings_in_code(manifest: Manifest, control: ControlBlock) -> dict[str, Any]:
    """By kind and name. They come from the manifest, so any elected worker gives the same."""
    described = manifest.read()
    tables = rules_of(running_programs(described, control.host))
    rules = {name: _without_keys(table) for name, table in tables.items()}
    views = {name: _without_keys(table) for name, table in described.get("views", {}).items()}
    others = {kind: described.get(kind, {}) for kind in ("limiters", "breakers", "semaphores")}
    return {"rules": rules, "views": views, **others}


def published_checksum(control: ControlBlock) -> int:
    """The same on all hosts that have the same published rules; 0 if there are none."""
    entry = live_entries(control).get(RULES)
    if entry is None or entry.content is None:
        return 0
    return zlib.crc32(json.dumps(entry.content, sort_keys=True).encode()) + 1
