"""What limits and exemptions need to know of Django Ninja, which is never imported.

Ninja has no public API for its operations. If the private one changes, an error is logged.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.http import HttpRequest

from pyguard._runtime.logs import fields, logger
from pyguard.middleware._core.view_limits import View, label_of, wrapped_views

_LIMITED = "_pyguard_is_limited"  # on a function, the function itself; ``wraps`` copies it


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
    """The operation that ``@api.get`` has made of a function, or None."""
    return getattr(function, "_ninja_operation", None)


def limit_operation_made_of(function: Any, limited: Callable[[View], View]) -> None:
    """Apply a limit written above ``@api.get``, which has already stored the function."""
    if router_class := getattr(sys.modules.get("ninja"), "Router", None):
        _check_version(router_class)
    if hasattr(operation := operation_made_of(function), "view_func"):
        operation.view_func = limited(operation.view_func)
        setattr(function, _LIMITED, function)


def check_is_limited(operation: Any) -> None:
    """Log an error if a limit missed this operation: a function records only its last one."""
    function = operation.view_func
    if getattr(function, _LIMITED, None) is function:
        logger().error(
            "%s has several operations, and a limit above them applies only to the topmost:"
            " put the limit below them",
            label_of(function),
            extra=fields("view.limit_skipped", view=label_of(function)),
        )


@functools.cache
def _check_version(router_class: Any) -> None:
    """Make an operation that no API serves, and look for all that limits rely on."""

    def view(request: HttpRequest) -> None: ...

    with suppress(Exception):
        router_class().get("")(view)
        operation = operation_made_of(view)
        is_called = "view_func" in operation.run.__code__.co_names
        if is_called and operation.view_func is view and operations_of(operation.run):
            return
    logger().error(
        "with this version of Django Ninja, a limit may be skipped or count by address unless it"
        " is below the operation's own decorator, such as @api.get: put it there",
        extra=fields("view.limit_skipped"),
    )


def auth_of(request: Any) -> object:
    """What an operation's ``auth`` has returned."""
    auth = vars(request).get("auth") if isinstance(request, HttpRequest) else None
    if auth is None or hasattr(getattr(request.resolver_match, "func", None), "cls"):
        return None  # REST framework's ``auth`` is a token, of which a user may have many
    return auth
