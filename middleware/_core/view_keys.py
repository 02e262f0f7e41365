"""The keys that only a view's limit can have: the user, and the route's parameters."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from pyguard._native.gate.gate import CONTEXT_KEY
from pyguard._native.http.request import Request
from pyguard._rules.key_forms import normalizer
from pyguard._runtime.logs import BadResult
from pyguard.config.errors import show
from pyguard.config.keys import parse_key

FindParams = Callable[[Request], Mapping[str, object]]  # what the router read from the path


def native_request(request: Request) -> Any:
    """The framework's own request, for the callables of a view's limit.

    key=lambda request: native_request(request).POST.get("email", "").lower()
    """
    native = request.raw[CONTEXT_KEY].native
    if native is None:
        raise BadResult("called native_request, which only the limit of a view can")
    return native


def user_key(request: Request) -> object:
    """The key for ``"user"``. An anonymous user gives ``None``, and is limited by address."""
    user = request.raw[CONTEXT_KEY].user
    found = user_id(user)
    if found is None and user is not None and getattr(user, "is_authenticated", True):
        raise BadResult(f'"user" found no id in a {type(user).__name__}')
    return found


def user_id(user: Any) -> object:
    """The id of a user object, or ``None`` if the user is anonymous or has no id."""
    if isinstance(user, bool):  # it says that somebody is logged in, and not who
        return None
    if user is None or isinstance(user, str | bytes | int | UUID):
        return user
    if not getattr(user, "is_authenticated", True):
        return None
    if hasattr(user, "get_id"):
        return user.get_id()
    for field in ("pk", "id", "sub", "username", "identity"):
        with suppress(AttributeError, NotImplementedError):
            if (found := getattr(user, field)) is not None:
                return found
        with suppress(LookupError, TypeError):
            if (found := user[field]) is not None:
                return found
    return None


def route_key(key: object, find_params: FindParams) -> object:
    """Turn ``"param:N"`` into a callable that reads the route's parameter. Other keys pass."""
    try:
        source, name, _ = parse_key(key)
    except ValueError:  # the rule will explain
        return key
    if source != "param" or (spell := normalizer(source)) is None:
        return key

    def find(request: Request) -> object:
        params = find_params(request)
        if name not in params:
            raise BadResult(f"found no parameter {show(name)} in the route")
        return spell(params[name]) if isinstance(params[name], str) else params[name]

    find.is_param = True  # type: ignore[attr-defined]  # for the keys that people give
    return find
