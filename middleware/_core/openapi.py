"""Adds a guard's refusals to an OpenAPI 3.0 or 3.1 document, whichever framework has made it."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pyguard.config.guard import GuardSettings
from pyguard.config.rule import Rule
from pyguard.guard import Guard, parts_of
from pyguard.middleware._core.path_templates import is_within, matched_parts, shape_of

Json = dict[str, Any]

_DESCRIPTIONS = {
    429: "Too Many Requests: this client is over a limit.",
    503: "Service Unavailable: the service is busy, or is recovering from errors.",
}
_SECONDS: Json = {"type": "integer", "minimum": 1}
_COUNT: Json = {"type": "integer", "minimum": 0}
_TEXT: Json = {"type": "string"}
_WAIT = "The seconds to wait before trying again. Absent if waiting will not help."
# By name, each header's description and schema. None is required: `on_refusal` may change any.
_HEADERS = {
    "Retry-After": (_WAIT, _SECONDS),
    "Cache-Control": ("`no-store`: a refusal is for this request alone.", _TEXT),
}
_LIMIT_HEADERS = {
    "ietf": {
        "RateLimit-Policy": ("For each limit, its quota `q` in a window of `w` seconds.", _TEXT),
        "RateLimit": (
            "For each limit, what is available, `a` or `r`, for the next `w` or `t` seconds.",
            _TEXT,
        ),
    },
    "legacy": {
        "X-RateLimit-Limit": ("The quota of the tightest limit.", _COUNT),
        "X-RateLimit-Remaining": ("What is left of that quota.", _COUNT),
        "X-RateLimit-Reset": ("When that limit resets, in seconds since 1970.", _COUNT),
    },
    "none": {},
}
_PROBLEM: Json = {  # the body that answers.py builds
    "description": "Problem details (RFC 9457) of a request that was refused.",
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "type": _TEXT,
        "title": _TEXT,
        "status": {"type": "integer"},
        "detail": _TEXT,
        "retry_after": _SECONDS | {"description": _WAIT},
    },
}


class Endpoint(NamedTuple):
    """One method of one route."""

    listed_as: str  # its key in the document's "paths"
    path: str  # as the gate sees it, with placeholders such as "{id}" and "{rest:path}"
    method: str
    view_rules: Sequence[Rule]
    is_exempt: bool = False  # from the guard's rules and shedding, but not from its view's limits


def add_refusals(
    document: Json, guard: Guard, endpoints: Iterable[Endpoint], own_bodies: Collection[int] = ()
) -> None:
    """Add each status with which an endpoint can be refused, unless it is described already.

    ``own_bodies`` are the statuses for which the app renders a body, of which nothing is known.
    The rules are those in the code, so that the document is the same wherever it is made.
    """
    settings = parts_of(guard).settings
    by_shape: dict[tuple[str, str], Endpoint] = {}
    by_key: dict[tuple[str, str], Endpoint] = {}
    for each in endpoints:  # of equal routes, the first gets the requests
        by_shape.setdefault((shape_of(each.path).rstrip("/"), each.method), each)
        by_key.setdefault((each.listed_as, each.method), each)

    def applies(rule: Rule, endpoint: Endpoint) -> bool:
        """A rule for "/users/me" is not on "/users/{id}" if that path has a route of its own."""
        parsed, method = rule._parsed, endpoint.method
        if rule.shadow or (parsed.methods and method not in parsed.methods):
            return False
        parts = (part for each in parsed.patterns for part in matched_parts(endpoint.path, each))
        return not parsed.patterns or any(
            part == endpoint.path or by_shape.get((shape_of(part), method), endpoint) is endpoint
            for part in parts
        )

    for (path, method), endpoint in by_key.items():
        operation = document.get("paths", {}).get(path, {}).get(method.lower())
        if operation is None or any(is_within(endpoint.path, it) for it in settings.exempt.paths):
            continue
        rules = [*(() if endpoint.is_exempt else settings.rules), *endpoint.view_rules]
        rules = [rule for rule in rules if applies(rule, endpoint)]
        for status, headers in _refusals(settings, rules, endpoint.is_exempt).items():
            responses = operation.setdefault("responses", {})
            if status in responses or str(status) in responses:
                continue
            responses[str(status)] = response = _response(status, headers)
            if not (settings.on_refusal or status in own_bodies or method == "HEAD"):
                response["content"] = {"application/problem+json": {"schema": _problem(document)}}


def _refusals(settings: GuardSettings, rules: list[Rule], is_exempt: bool) -> dict[int, Json]:
    """The statuses with which these rules and shedding can refuse, each with its headers."""
    is_listed = any(rule.rate is not None and rule.headers for rule in rules)
    with_limits = _HEADERS | (_LIMIT_HEADERS[settings.headers] if is_listed else {})
    sheds_all = settings.overload and settings.overload._parsed and not is_exempt
    found = {}
    if any(rule.rate is not None or rule.concurrency_per_key for rule in rules):
        found[429] = with_limits
    if any(map(_can_be_unavailable, rules)):
        found[503] = with_limits
    elif sheds_all or any(rule._parsed.max_wait or rule._parsed.deadline for rule in rules):
        found[503] = _HEADERS  # a request is shed before any bucket is read
    return found


def _can_be_unavailable(rule: Rule) -> bool:
    has_breaker, denies = rule._parsed.breaker is not None, rule._parsed.on_outage == "deny"
    return bool(rule.concurrency or has_breaker or rule.adaptive or denies)


def _response(status: int, headers: Json) -> Json:
    """Each is a copy of its own: YAML would show a shared part as an alias."""
    described = {
        name: {"description": description, "schema": dict(schema)}
        for name, (description, schema) in headers.items()
    }
    return {"description": _DESCRIPTIONS[status], "headers": described}


def _problem(document: Json) -> Json:
    """A reference to the body's schema, which is added under a name that the app does not use."""
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    names = (f"Refusal{number if number > 1 else ''}" for number in itertools.count(1))
    name = next(name for name in names if schemas.get(name, _PROBLEM) == _PROBLEM)
    if name not in schemas:
        schemas[name] = json.loads(json.dumps(_PROBLEM))  # a deep copy would keep shared parts
    return {"$ref": f"#/components/schemas/{name}"}
