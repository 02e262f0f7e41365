"""The kinds of entry in the live config, and their JSON, which is the same in both stores."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pyguard._native.gate.blocks import PAGES
from pyguard._native.shm.records import MAX_NAMES
from pyguard._state.live_config import OVERRIDE, RULES
from pyguard.config.text import MAX_BYTES, check_shape

FORMAT = 1
BLOCKS = "blocks/"  # followed by the number of a page: see block_pages.py
RESTORED = "restored"  # in ZooKeeper, the key of a version that is not the node's time of change


def encode(content: dict[str, Any]) -> bytes:
    text = json.dumps({"format": FORMAT, **content}, ensure_ascii=False)
    return text.encode(errors="surrogatepass")


def decode(data: bytes, largest: int) -> dict[str, Any]:
    if len(data) > largest:
        raise ValueError(f"it is over {largest:,} bytes")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(content, dict) or type(version := content.pop("format", None)) is not int:
        raise ValueError("it has no format number")
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
    return content


def is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e12


def _check_override(content: dict[str, Any]) -> dict[str, Any]:
    state, until = content.get("state"), content.get("until")
    if state not in ("open", "closed"):
        raise ValueError('its "state" is neither "open" nor "closed"')
    if until is not None and not is_time(until):
        raise ValueError('its "until" is not a time')
    return {"state": state, "until": until}


def _check_rules(content: dict[str, Any]) -> dict[str, Any]:
    content.pop(RESTORED, None)
    if not content.keys() <= {"rules", "breakers"}:
        raise ValueError('it holds more than "rules" and "breakers"')
    check_shape(content, "its content")
    return content


def _check_page(content: dict[str, Any]) -> dict[str, Any]:
    ranges, latest = content.get("ranges"), content.get("latest", [])
    if not isinstance(ranges, dict) or not all(map(_is_block, ranges.values())):
        raise ValueError('its "ranges" do not each have a version and a time')
    if not isinstance(latest, list) or not all(isinstance(each, str) for each in latest):
        raise ValueError('its "latest" is not a list of ranges')
    return {"ranges": ranges, "latest": latest}


def _is_block(value: Any) -> bool:
    match value:
        case [int(version), until]:
            return 0 <= version <= 1e15 and (until is None or is_time(until))
    return False


class Kind(NamedTuple):
    most: int  # entries that a host takes
    withdrawals: int  # that it remembers; for blocks, in each page
    largest: int  # bytes of JSON in each
    check: Callable[[dict[str, Any]], dict[str, Any]]

    def parse(self, data: bytes) -> dict[str, Any]:
        """Return an entry's content. Raises ``ValueError``."""
        return self.check(decode(data, self.largest))


# By how a subject begins. Where that ends in a slash, a name follows.
KINDS = {
    RULES: Kind(1, 1, MAX_BYTES, _check_rules),
    OVERRIDE: Kind(MAX_NAMES, MAX_NAMES, 4096, _check_override),
    BLOCKS: Kind(PAGES, 200, MAX_BYTES, _check_page),
}


def split(subject: str) -> tuple[str, str]:
    """Return a subject's key in ``KINDS``, which a later release's may lack, and its name."""
    kind, slash, name = subject.partition("/")
    return kind + slash, name
