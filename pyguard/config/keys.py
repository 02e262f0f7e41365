"""Keys: ``"ip"``, ``"global"``, ``"header:N"``, ``"query:N"``, ``"cookie:N"``, ``"param:N"``."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pyguard._native.http.request import Request
from pyguard.config import values
from pyguard.config.errors import suggest

TOKEN = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"  # what HTTP allows in a method or a header's name

KeySetting = str | Callable[[Request], object]

_UNNAMED = ("ip", "global")
_NAMED = ("header", "query", "cookie", "param")


class Key(NamedTuple):
    source: str
    name: str = ""
    function: Callable[..., Any] | None = None


def parse_key(value: object) -> Key:
    if callable(value):
        return Key("callable", function=values.function("request")(value))
    if not isinstance(value, str):
        raise ValueError('must be text such as "ip" or "header:X-Api-Key", a callable, or a list')
    source, _, name = value.partition(":")
    source, name = source.strip().lower(), name.strip()
    if source not in _UNNAMED + _NAMED:
        raise ValueError(f"unknown kind of key; {suggest(source, _UNNAMED + _NAMED)}")
    if source in _UNNAMED and name:
        raise ValueError(f'"{source}" takes no name')
    if source in _NAMED and not name:
        raise ValueError(f'say which, as in "{source}:NAME"')
    if source == "header" and not re.fullmatch(TOKEN, name):
        raise ValueError("not a header's name; for several parts, give a list")
    return Key(source, name and values.name(name))


def parse_parts(value: object) -> tuple[Key, ...]:
    """Parse one key or a list. ``"global"`` tells no clients apart, so it makes no part."""
    return tuple(key for key in values.one_or_more(parse_key)(value) if key.source != "global")


def environ_key(header: str) -> str:
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"
