"""The names and the contents of our nodes. A stored format: see docs/internals/formats.md."""

import json
import re
from contextlib import suppress
from typing import Any, cast
from urllib.parse import quote, unquote

from pyguard._control.entries import FORMAT, RESTORED, decode, encode, is_time, split
from pyguard._control.store import Write
from pyguard.config.text import MAX_BYTES

HOSTS, VOTES, WITHDRAWN, REPORTS = "hosts", "votes", "withdrawn", "reports"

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


def is_host(child: str) -> bool:
    return bool(re.fullmatch(_HOST, child))


def identity_in(host: str) -> str:
    return host.partition(".")[2]


def parse_host(child: str) -> str:
    if not is_host(child):
        raise ValueError(f"it is not a host of format {FORMAT}")
    return child


def parse_vote(child: str) -> tuple[str, str]:
    """Split a vote's node name into the host and the breaker."""
    if not (found := re.fullmatch(rf"({_HOST})\.(.+)", child)):
        raise ValueError(f"it is not a vote of format {FORMAT}")
    return found[1], name_in(found[2])


def hostname_in(data: bytes | None) -> str:
    try:
        return str(json.loads(data or b"")["hostname"])[:255]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def claim_of(root: int, revision: int) -> str:
    """The node that keeps hosts of release 0.1 from restoring less than this of a lost root."""
    return f"claims/v{FORMAT}.{root:016x}.{revision:016x}"


def path_of(subject: str) -> str:
    kind, name = split(subject)
    return kind + segment(name)


def paths_of(subject: str) -> tuple[str, str, str]:
    """An entry's own node, the node of its last withdrawal, and the mark that it was restored.

    Without its own node, an entry is withdrawn as of the later of the other two. So one that was
    restored stays deleted if someone deletes it.
    """
    return path_of(subject), f"{WITHDRAWN}/{segment(subject)}", f"{RESTORED}/{segment(subject)}"


def contents_for(write: Write, about: dict[str, Any]) -> dict[str, bytes | None]:
    """The data of each node that a write changes, or ``None`` where there is to be no node."""
    path, withdrawal, mark = paths_of(write.subject)
    version = {RESTORED: write.version / 1000} if write.is_exact else {}
    if write.content is None:
        return {path: None, withdrawal: encode(about | version)} | ({mark: None} if version else {})
    if version:  # release 0.1 deletes such an entry if it has a withdrawal, however old
        return {path: encode(write.content | version), withdrawal: None, mark: b""}
    return {path: encode(write.content)}


def restored_from(data: bytes | None) -> float | None:
    """A node's version in seconds, if that is not its time of change."""
    with suppress(ValueError):
        is_named = data and RESTORED.encode() in data  # to spare parsing a megabyte of rules
        if is_named and is_time(given := decode(data or b"", MAX_BYTES).get(RESTORED)):
            return cast(float, given)
    return None
