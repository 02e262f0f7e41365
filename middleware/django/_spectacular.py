"""Lists REST framework's endpoints, to add refusals to drf-spectacular's OpenAPI document."""

import posixpath
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from pyguard.middleware._core.openapi import Endpoint, Json, add_refusals
from pyguard.middleware.django import _exemptions, _routes
from pyguard.middleware.django._setting import get_guard

_TAKES_THE_REST = re.compile(r"<path:(\w+)>|\(\?P<(\w+)>\.[*+]\??\)")


def document_refusals(result: Json, generator: Any, request: Any = None, **_: object) -> Json:
    """A hook of drf-spectacular that adds the 429 and 503 to the routes that can be refused.

        SPECTACULAR_SETTINGS = {"POSTPROCESSING_HOOKS": [
            "drf_spectacular.hooks.postprocess_schema_enums",
            "pyguard.middleware.django.document_refusals",
        ]}

    A status that a route describes already is left as it is.
    """
    add_refusals(result, get_guard(), _endpoints(result, generator, request))
    return result


def _endpoints(document: Json, generator: Any, request: Any) -> Iterator[Endpoint]:
    """A hook is not told which view an operation came from, so this derives each path again."""
    settings = import_module("drf_spectacular.settings").spectacular_settings
    keys = {_loosely(path): path for path in document.get("paths", ())}
    prefix = _trimmed_prefix(generator, settings)
    for path, regex, method, callback in generator.endpoints:
        view = generator.create_view(callback, method)
        view.request = settings.GET_MOCK_REQUEST(method, path, view, request)
        if (path := _with_version(generator, path, method, view)) is None:
            continue
        listed = re.sub(prefix, "", generator.coerce_path(path, method, view), flags=re.IGNORECASE)
        listed = (settings.SCHEMA_PATH_PREFIX_INSERT or "") + listed
        if key := keys.get(_loosely(listed if listed.startswith("/") else f"/{listed}")):
            for name in map("".join, _TAKES_THE_REST.findall(regex)):
                path = path.replace(f"{{{name}}}", f"{{{name}:path}}")
            for name in re.findall(r"<int:(\w+)>", regex):
                path = path.replace(f"{{{name}}}", f"{{{name}:int}}")
            rules = [each.limit.checked_rule for each in _routes.placements_for(callback, method)]
            yield Endpoint(key, path, method, rules, _exemptions.is_exempt(callback, method))


def _loosely(path: str) -> str:
    """A path in a form that ``CAMELIZE_NAMES`` does not change."""
    return re.sub(r"\{\w+\}", lambda found: found[0].replace("_", "").lower(), path)


def _trimmed_prefix(generator: Any, settings: Any) -> str:
    """The expression for what ``SCHEMA_PATH_PREFIX_TRIM`` takes off each path."""
    if not settings.SCHEMA_PATH_PREFIX_TRIM:
        return "^"
    if settings.SCHEMA_PATH_PREFIX is not None:
        return f"^{settings.SCHEMA_PATH_PREFIX.removeprefix('^')}"
    views = [
        (path, method, generator.create_view(it, method))
        for path, _, method, it in generator.endpoints
    ]
    if len({type(view) for _, _, view in views}) < 2:
        return "^/"
    return f"^{re.escape(posixpath.commonpath([generator.coerce_path(*each) for each in views]))}"


def _with_version(generator: Any, path: str, method: str, view: Any) -> str | None:
    """The path in the version that is being documented, or None if it has no such version."""
    plumbing = import_module("drf_spectacular.plumbing")
    if not (view.versioning_class and plumbing.is_versioning_supported(view.versioning_class)):
        return path
    if not (version := generator.api_version or view.versioning_class.default_version):
        return None
    path = plumbing.modify_for_versioning(generator.inspector.patterns, method, path, view, version)
    return path if plumbing.operation_matches_version(view, version) else None
