"""Normalizes the unusual spellings of a key's value to the one that the app will see.

The gate calls these only for values that have escapes, quotes or an odd form.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote_plus

# The format suffixes of REST framework and its usual add-ons. Any other may be part of a name,
# as in ``ann.lee``, which must not share a bucket with ``ann.roe``.
_FORMATS = {"admin", "api", "csv", "html", "json", "jsonp", "msgpack", "xlsx", "xml", "yaml"}
_ID = r"[\d\s+_-]+|[0-9a-fA-F-]{32,36}"  # a number or a UUID, which never includes a suffix


def _without_format(value: str) -> str:
    parts = (value.removesuffix("\n") or value).split(".")
    while len(parts) > 1 and parts[0] and parts[-1] in _FORMATS:
        parts.pop()
    is_exponent = re.fullmatch(r"e\d+", parts[-1])  # 1.e5
    if len(parts) == 2 and re.fullmatch("[a-z][a-z0-9]*", parts[1]) and not is_exponent:
        return parts[0] if re.fullmatch(_ID, parts[0]) else ".".join(parts)
    return ".".join(parts)


def _param(value: str, ends_path: bool = False) -> str:
    """Normalize a number or UUID: routers read ``007``, ``+7`` and Arabic-Indic seven as 7."""
    value = _without_format(value) if ends_path else value
    text = value.strip()
    digits = text.lower().removeprefix("urn:").removeprefix("uuid:").strip("{}").replace("-", "")
    if re.fullmatch("[0-9a-f]{32}", digits) and not text.isdigit():
        return digits
    integer, _, zeros = text.partition(".")
    try:
        return (
            repr(float(text)) if zeros.strip("0") else str(int(integer.lstrip("0_") or integer[:1]))
        )
    except ValueError:
        return value


def _unquoted(value: str) -> str:
    """Unquote a cookie as ``http.cookies`` does, without its quadratic time before 3.11.10."""
    if len(value) < 2 or not value[0] == value[-1] == '"':
        return value
    return re.sub(
        r"\\(?:([0-3][0-7]{2})|(.))", lambda found: found[2] or chr(int(found[1], 8)), value[1:-1]
    )


def _cookie() -> Callable[[str, str, list[str]], list[str]]:
    from werkzeug.sansio.http import parse_cookie  # only cookie keys need Werkzeug

    def read(header: str, name: str, values: list[str]) -> list[str]:
        """Flask takes the first, minding quotes; Django and Starlette split at every semicolon."""
        # Werkzeug 3.1.3, for one, takes quadratic time on a run of spaces.
        header = re.sub(r"(\s{16})\s+", r"\1", header, flags=re.ASCII)
        first, last = parse_cookie(header).get(name, ""), _unquoted(values[-1]) if values else ""
        return [first.strip(), last.strip()]

    return read


def normalizer(source: str) -> Callable[..., Any] | None:
    if source == "query":
        return partial(unquote_plus, encoding="latin-1")
    if source == "cookie":
        return _cookie()
    return _param if source == "param" else None
