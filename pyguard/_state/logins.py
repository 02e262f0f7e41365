"""Hands Redis's login from running workers to the command, without writing it to a file.

Workers keep it in a shared memory segment that is freed when the last ends. The manifest has only
the addresses of such segments: a number, a size, and a random mark. A segment begins with its mark,
since the number may be another program's by now, or in another container.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pyguard._native.shm.host import Host
from pyguard._native.shm.mapping import USES_LINUX
from pyguard._native.shm.segment import Segment, create_segment, find_segment

CODE = {"$": "code"}  # in a manifest, replaces a callable, a secret, or any other object
_MARK_BYTES = 7

Redis = dict[str, Any]  # a ``Deployment``, in its JSON form
Address = list[int]


def names_a_secret(option: str) -> bool:
    """Whether an option of redis-py or kazoo is part of a login."""
    return bool(re.search("user|pass|secret|token|credential|connect_func|auth_data|sasl", option))


def without_secrets(redis: Redis) -> Redis:
    options, *sentinels = (
        {name: CODE if names_a_secret(name) else value for name, value in each.items()}
        for each in (redis["options"], *redis["sentinels"])
    )
    return redis | {"options": options, "sentinels": sentinels}


def share_login(host: Host, redis: Redis | None, known: list[Address]) -> list[Address]:
    """Share the login while the host is attached. Returns the addresses in use, newest first."""
    found = list(_logins(known))
    visible = [address for address, _, _ in found]
    in_use = [each for each in known if each in visible or host.is_marked(each[2])]
    if not USES_LINUX or redis is None or redis == without_secrets(redis):
        return in_use
    own = next(((address, segment) for address, segment, login in found if login == redis), None)
    with suppress(OSError):  # the command will ask for a URL
        if own is None:
            mark = os.urandom(_MARK_BYTES)
            segment = create_segment(mark + json.dumps(redis).encode(), host.owner)
            own = [segment.number, segment.size, int.from_bytes(mark)], segment
        address, host.logins[address[2]] = own
        host.mark(address[2])
        return [address, *(each for each in in_use if each != address)]
    return in_use


def with_login(redis: Redis, known: list[Address]) -> Redis:
    """Put the login back into a manifest's settings, if a worker that we can see shares it."""
    return next((full for _, _, full in _logins(known) if without_secrets(full) == redis), redis)


def _logins(known: list[Address]) -> Iterator[tuple[Address, Segment, Redis]]:
    for address in known:
        number, size, mark = address
        segment = find_segment(number, size)
        if segment and (data := segment.read()).startswith(mark.to_bytes(_MARK_BYTES)):
            yield address, segment, json.loads(data[_MARK_BYTES:])
