"""A request's user, and callables that read it, in sync and async views."""

import functools
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.utils.functional import LazyObject

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import RequestContext
from pyguard._native.http.request import Request
from pyguard.middleware._core.view_keys import user_id
from pyguard.middleware._core.view_limits import View, ViewLimit
from pyguard.middleware.django import _ninja

_ON_LOOP = "pyguard.on_loop"  # in the environ or scope, while a check can move to a thread


class _NeedsThread(BaseException):
    """Moves a check to a thread. The gate would log an ``Exception`` as the callable's bug."""


def user_of(request: Any) -> object:
    """Who ``key="user"`` counts: Ninja's ``request.auth`` if that has an id, else the user."""
    auth, user = _ninja.auth_of(request), getattr(request, "user", None)
    if auth is None:
        return user
    # If neither has an id, the gate logs what ``auth`` is.
    return auth if user_id(auth) is not None or user_id(user) is None else user


def may_query(function: View) -> View:
    """Wrap a limit's callable to be retried in a thread if it queries from the event loop."""

    @functools.wraps(function)
    def call(request: Request) -> object:
        try:
            return function(request)
        except SynchronousOnlyOperation:
            if _ON_LOOP in (request.scope or request.environ or ()):
                raise _NeedsThread from None
            raise

    return call


async def check_async(limit: ViewLimit, context: RequestContext, request: Any) -> Refused | None:
    """Check a limit on the loop. Loading the user or querying the database takes a thread."""
    if limit.needs_user:
        await _load_user(request)
        context.user = user_of(request)
    raw = context.request.raw
    raw[_ON_LOOP] = True
    try:
        return await limit.check_async(context, request)
    except _NeedsThread:
        pass
    finally:
        raw.pop(_ON_LOOP, None)
    return await sync_to_async(limit.check)(context, request)


async def _load_user(request: Any) -> None:
    """Load a lazy user in a thread. Trying on the loop could block on a cached session."""
    auth, user = _ninja.auth_of(request), getattr(request, "user", None)
    if issubclass(type(user), LazyObject) and (auth is user or user_id(auth) is None):
        await sync_to_async(hasattr)(user, "pk")
