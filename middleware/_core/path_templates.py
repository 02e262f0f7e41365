"""Compares a route's path, such as ``/users/{id}``, with the patterns of rules and exemptions.

The gate matches one request's path. This asks the same of all the paths that a route serves.
"""

import re
from collections.abc import Iterator

from pyguard.config.patterns import Pattern

_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
# As in `paths.pyx`, a rule for "/users" also matches "/users.json". REST framework's routers write
# that as "/users.{format}" or "/users{format}".
_FORMAT = re.compile(r"(?:\.(?!(?:css|ico|js|map|mjs)$)[a-z][a-z0-9]*|\.\{\w+\}|\{format\})$")


def shape_of(template: str) -> str:
    """The template without the names of its placeholders."""
    return _PLACEHOLDER.sub("{}", template)


def matched_parts(template: str, pattern: Pattern) -> Iterator[str]:
    """Yield the templates of those of the route's paths that a rule's pattern matches.

    For ``/users/{id}``, the pattern ``/users/*`` yields it whole, and ``/users/me`` yields itself.
    """
    for form in dict.fromkeys([template, _FORMAT.sub("", template)]):
        segments, has_rest = _split(form)
        if has_rest:
            segments += ["{}"] * (len(pattern.segments) - len(segments))
        extra = len(segments) - len(pattern.segments)
        if extra < 0 or (extra and not pattern.rest):
            continue
        pairs = list(zip(segments, pattern.segments, strict=False))
        if all(literal is None or _can_be(segment, literal) for segment, literal in pairs):
            narrowed = [literal or segment for segment, literal in pairs] + segments[len(pairs) :]
            is_whole = narrowed == segments or form != template
            yield template if is_whole else "/" + "/".join(narrowed)


def is_within(template: str, exemption: Pattern) -> bool:
    """Whether an exemption's pattern matches every path of the route. A final slash counts."""
    segments, has_rest = _split(template)
    if has_rest:
        segments.pop()  # it may be any number of segments, or none
    elif template.endswith("/"):
        segments.append("")
    extra = len(segments) - len(exemption.segments)
    if extra < 0 or ((extra or has_rest) and not exemption.rest):
        return False
    pairs = zip(segments, exemption.segments, strict=False)
    return all(segment if literal is None else segment == literal for segment, literal in pairs)


def _split(template: str) -> tuple[list[str], bool]:
    """The segments up to any ``{name:path}``, and whether there is one."""
    segments = [segment for segment in template.split("/") if segment]
    for position, segment in enumerate(segments):
        if ":path}" in segment:
            return [*segments[:position], "{}"], True
    return segments, False


def _can_be(segment: str, literal: str) -> bool:
    if re.fullmatch(r"\{\w+:int\}", segment):
        return literal.isdigit()
    return bool(re.fullmatch(".+".join(map(re.escape, _PLACEHOLDER.split(segment))), literal))
