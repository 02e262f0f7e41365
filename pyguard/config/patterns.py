"""Path patterns: ``/a/<id>`` and ``/a/{id}`` match one segment, a final ``/*`` the rest."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from pyguard._native.http.paths import MAX_SEGMENTS

_MAX_TEXT = 2000


class Pattern(NamedTuple):
    segments: tuple[str | None, ...]  # None matches any one segment
    rest: bool  # whether any number of further segments may follow
    params: dict[str, int]  # each placeholder's index; that of the rest is len(segments)


def _placeholder(segment: str) -> tuple[str, str] | None:
    """Return a placeholder's name and converter, in Flask, Django or Starlette syntax."""
    if found := re.fullmatch(r"<(?:(\w+)(?:\(.*\))?:)?(\w+)>", segment):
        return found[2], found[1] or ""
    if found := re.fullmatch(r"\{(\w+)(?::(\w+))?\}", segment):
        return found[1], found[2] or ""
    return None


def _literal(segment: str) -> str:
    if re.search(r"[<>{}*]", segment):
        raise ValueError("a placeholder must be a whole segment, and * the whole last one")
    if re.search(r"[?#]", segment):
        raise ValueError('a pattern has no query string; use key="query:NAME" or when=')
    segment = unquote(segment)
    if segment in (".", "..") or "/" in segment:
        raise ValueError('a segment cannot be "." or "..", or hold an escaped slash')
    return segment


def parse_pattern(value: object, *, strict: bool = False) -> Pattern:
    """Parse a path pattern.

    Exemptions are ``strict``: a final slash counts, and a converter such as ``int`` is an error,
    because the placeholder would match any segment.
    """
    text = value.strip() if isinstance(value, str) else ""
    if not text.startswith("/") and text != "*":
        raise ValueError('a path starts with "/", as in "/users/<id>" or "/scan/*"')
    parts = [part for part in text.split("/") if part]
    if len(text) > _MAX_TEXT or len(parts) > MAX_SEGMENTS:
        raise ValueError(f"a path has at most {MAX_SEGMENTS} segments and {_MAX_TEXT} characters")
    segments: list[str | None] = []
    params: dict[str, int] = {}
    for position, part in enumerate(parts):
        name, converter = _placeholder(part) or ("", "")
        if name in params:
            raise ValueError(f'"{name}" is named twice')
        if name:
            params[name] = position
        if part == "*" or converter == "path":
            if position < len(parts) - 1:
                raise ValueError(f"{part} matches the rest of the path, so it must come last")
            return Pattern(tuple(segments), True, params)
        if strict and converter not in ("", "str", "string"):
            raise ValueError(f"{part} would exempt any segment; write <{name}>, or use a predicate")
        segments.append(None if name else _literal(part))
    if strict and text.endswith("/"):
        segments.append("")
    return Pattern(tuple(segments), False, params)
