"""The names and the contents of our nodes. This is a stored format: see docs/zookeeper.md."""

import json
import re
from contextlib import suppress
from typing import Any, cast
from urllib.parse import quote, unquote

from pyguard._state.live_config import OVERRIDE, RULES
from pyguard.config.text import MAX_BYTES, check_shape

FORMAT = 1
HOSTS, VOTES, OVERRIDES = "hosts", "votes", OVERRIDE.rstrip("/")
WITHDRAWN, CANDIDATES = "withdrawn", "claims"
RESTORED = "restored"  # a parent node; also the key of a restored entry's original time

_LARGEST_OVERRIDE = 4096
_HOST = rf"v{FORMAT}\.[0-9a-f]{{16}}"


def segment(name: str) -> str:
    """Encode a name as one path segment: it has no slash, and is never "." or ".."."""
    return quote(name, safe="").replace(".", "%2E")


def name_in(child: str) -> str:
    name = unquote(child)
    if segment(name) != child:
        raise ValueError("its name is not one that pyguard writes")
    return name


def root_of(chroot: str, guard: str) -> str:
    """The guard's root node. Services share no parent, so each may have its own login."""
    return f"{chroot}/pyguard-{segment(guard)}"


# A host's or vote's node name has all its data, so that workers only need to list the nodes.


def host_node(identity: int) -> str:
    return f"v{FORMAT}.{identity:016x}"


def vote_node(host: str, breaker: str) -> str:
    return f"{host}.{segment(breaker)}"


def parse_host(child: str) -> str:
    if not re.fullmatch(_HOST, child):
        raise ValueError(f"it is not a host of format {FORMAT}")
    return child


def parse_vote(child: str) -> tuple[str, str]:
    """Split a vote's node name into the host and the breaker."""
    if not (found := re.fullmatch(rf"({_HOST})\.(.+)", child)):
        raise ValueError(f"it is not a vote of format {FORMAT}")
    return found[1], name_in(found[2])


def candidate_node(tree: int, change: int) -> str:
    """The name of a candidate for restoring lost data. The most up-to-date one sorts last."""
    return f"v{FORMAT}.{tree:016x}.{change:016x}"


def is_candidate(child: str) -> bool:
    return re.fullmatch(rf"v{FORMAT}(\.[0-9a-f]{{16}}){{2}}", child) is not None


def path_of(subject: str) -> str:
    return RULES if subject == RULES else OVERRIDE + segment(subject.removeprefix(OVERRIDE))


def withdrawal_of(subject: str) -> str:
    """The node that records when an entry was last withdrawn, which its deleted node cannot."""
    return f"{WITHDRAWN}/{segment(subject)}"


def restoration_of(subject: str) -> str:
    """The node that marks an entry as restored, so that it stays deleted if someone deletes it."""
    return f"{RESTORED}/{segment(subject)}"


def encode(content: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, ensure_ascii=False).encode()


def _decode(data: bytes | None, largest: int) -> dict[str, Any]:
    if len(data or b"") > largest:
        raise ValueError(f"it is over {largest:,} bytes")
    try:
        content = json.loads(data or b"")
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(content, dict) or type(version := content.pop("format", None)) is not int:
        raise ValueError("it has no format number")
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
    return content


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e12


def restored_from(data: bytes | None) -> float | None:
    """The time at which a restored entry was first published; ``None`` for any other node."""
    with suppress(ValueError):
        if _is_time(given := _decode(data, MAX_BYTES).get(RESTORED)):
            return cast(float, given)
    return None


def parse_override(data: bytes | None) -> dict[str, Any]:
    content = _decode(data, _LARGEST_OVERRIDE)
    state, until = content.get("state"), content.get("until")
    if state not in ("open", "closed"):
        raise ValueError('its "state" is neither "open" nor "closed"')
    if until is not None and not _is_time(until):
        raise ValueError('its "until" is not a time')
    return {"state": state, "until": until}


def parse_rules(data: bytes | None) -> dict[str, Any]:
    content = _decode(data, MAX_BYTES)
    content.pop(RESTORED, None)
    if not content.keys() <= {"rules", "breakers"}:
        raise ValueError('it holds more than "rules" and "breakers"')
    check_shape(content, "its content")
    return content
