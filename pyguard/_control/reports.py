"""A host's report to the fleet's store. A stored format: see docs/internals/fleet-reports.md."""

import zlib
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from pyguard._control.entries import decode, encode

MAX_HOSTS = 1000  # with a report in the store
MAX_STORED = 64_000  # bytes of one report
MAX_JSON = 1_000_000  # once it is decompressed

KEEP_SECONDS = 1800  # after this, a host that has gone silent is forgotten
KEEP_IDLE_SECONDS = 86_400

_FEWER_ROWS = (20, 5, 0)


class State(StrEnum):
    """What a host says of itself."""

    RUNNING = "running"  # it answers when it is asked
    IDLE = "idle"  # it has stopped calling the store, and this report has its last counts
    STOPPED = "stopped"


def _with_rows(top: Any, rows: int) -> Any:
    if isinstance(top, list):
        return top[:rows]
    return {name: _with_rows(its, rows) for name, its in top.items()}


def _ever_shorter(report: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield report
    report = report | {"is_cut": True}
    for rows in _FEWER_ROWS:
        stats = report["stats"] | {"top": _with_rows(report["stats"].get("top", {}), rows)}
        yield report | {"stats": stats}
    yield (report := report | {"stats": stats, "code": None})
    yield report | {"stats": {"requests": stats["requests"]}}


def pack(report: dict[str, Any]) -> bytes:
    """Compress a report. If it is too large, it loses top keys, then settings, then names."""
    for each in _ever_shorter(report):
        text = encode(each)
        if len(text) <= MAX_JSON and len(data := zlib.compress(text)) <= MAX_STORED:
            return data
    raise ValueError("the report is too large")


def unpack(data: bytes) -> dict[str, Any]:
    """Raises ``ValueError``. The fields are not checked."""
    if len(data) > MAX_STORED:
        raise ValueError(f"it is over {MAX_STORED:,} bytes")
    try:
        return decode(zlib.decompressobj().decompress(data, MAX_JSON + 1), MAX_JSON)
    except zlib.error:
        raise ValueError("it is not compressed with zlib") from None
