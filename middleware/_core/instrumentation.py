"""Finds OpenTelemetry's instrumentation inside an app. It imports nothing of OpenTelemetry.

The instrumentation may have been given a provider that is not the global one, and has no public
way to tell. If its internals change, nothing is found, and the global provider serves.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

# Keys of the environ, under which it keeps the request's span and a view's exception.
FLASK_SPAN = "opentelemetry-flask.span_key"
DJANGO_ERROR = "opentelemetry-instrumentor-django.exception_key"

_PACKAGE = "opentelemetry.instrumentation."
_MAX_LAYERS = 500  # a proxy object can make up attributes without end
_LEADS_INWARDS = (
    *("app", "application", "__self__", "__wrapped__"),
    *("get_response", "_middleware_chain"),  # Django
    *("middleware_stack", "build_middleware_stack"),  # Starlette, once it is built and before
)


def find_tracer(app: object) -> Any:
    """The tracer of the outermost instrumentation in ``app``, or None."""
    for layer in itertools.islice(_layers(app), _MAX_LAYERS):
        variables = _variables_of(layer)
        if (tracer := variables.get("tracer") or variables.get("_tracer")) is not None:
            return tracer
    return None


def app_inside(layer: object) -> Any:
    """The app that a layer of WSGI or Flask instrumentation wraps. None for any other layer."""
    variables = _variables_of(layer)
    return variables.get("wsgi") or variables.get("wsgi_app")


def flask_hooks(app: Any) -> list[Any]:
    """The ``before_request`` hooks with which Flask's instrumentation starts a request's span."""
    hooks = getattr(app, "before_request_funcs", None)
    return list(filter(_is_theirs, hooks.get(None, ()))) if isinstance(hooks, dict) else []


def _layers(app: object) -> Iterator[object]:
    found, seen = [app], {id(app), id(None)}
    for layer in found:
        yield layer
        inner = [getattr(layer, name, None) for name in _LEADS_INWARDS]
        for each in (*inner, app_inside(layer), *flask_hooks(layer)):
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)


def _is_theirs(layer: Any) -> bool:
    # A function's globals, since ``functools.wraps`` changes its ``__module__``.
    module = layer.__globals__.get("__name__") if _is_function(layer) else type(layer).__module__
    return str(module).startswith(_PACKAGE)


def _is_function(layer: object) -> bool:
    return inspect.isfunction(getattr(layer, "__func__", layer))


def _variables_of(layer: Any) -> dict[str, Any]:
    """The attributes or closure of a layer that is instrumentation. Any other layer has none."""
    if not _is_theirs(layer):
        return {}
    if _is_function(layer):
        return dict(inspect.getclosurevars(layer).nonlocals)
    return {**vars(type(layer)), **getattr(layer, "__dict__", {})}
