"""What limits and exemptions need to know of Django Ninja, which is never imported."""

import inspect
from typing import Any

from django.http import HttpRequest

from pyguard.middleware._core.view_limits import wrapped_views


def operations_of(view: object) -> list[Any]:
    """The operations behind the view of a path, or the one whose ``run`` this is."""
    for layer in wrapped_views(view):
        if not str(getattr(layer, "__module__", "")).startswith("ninja."):
            continue
        if inspect.ismethod(layer):
            owner: Any = layer.__self__
        elif inspect.isfunction(layer):
            owner = inspect.getclosurevars(layer).nonlocals.get("self")
        else:
            continue
        if found := [owner] if hasattr(owner, "view_func") else getattr(owner, "operations", []):
            return list(found)
    return []


def operation_made_of(function: object) -> Any:
    """``@api.get`` keeps the function that it is given, and returns it."""
    return getattr(function, "_ninja_operation", None)


def auth_of(request: Any) -> object:
    """What an operation's ``auth`` has returned."""
    auth = vars(request).get("auth") if isinstance(request, HttpRequest) else None
    if auth is None or hasattr(getattr(request.resolver_match, "func", None), "cls"):
        return None  # REST framework's ``auth`` is a token, of which a user may have many
    return auth
