"""Django's system checks: the setting, the middleware's place, and the limits of views."""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.urls import get_resolver
from django.utils.module_loading import import_string

from pyguard.config.errors import ConfigError
from pyguard.guard import parts_of
from pyguard.middleware.django import _decorators, _routes
from pyguard.middleware.django._middleware import GuardMiddleware
from pyguard.middleware.django._setting import get_guard

_PATH = "pyguard.middleware.django.GuardMiddleware"
# These may come first: they add useful headers to a refusal, and do little work.
_MAY_COME_FIRST = ("CorsMiddleware", "SecurityMiddleware", "WhiteNoiseMiddleware")


def check_guard(app_configs: Any = None, **kwargs: Any) -> list[CheckMessage]:
    listed = list(settings.MIDDLEWARE or ())
    places = [place for place, path in enumerate(listed) if _is_ours(path)]
    if not places and not hasattr(settings, "PYGUARD"):
        return []  # the guard is outside, in WSGIMiddleware or ASGIMiddleware
    return [*_check_settings(), *_check_order(listed, places)]


def _is_ours(path: str) -> bool:
    with suppress(ImportError, TypeError):
        return issubclass(import_string(path), GuardMiddleware)
    return False


def _check_settings() -> list[CheckMessage]:
    try:
        guard = get_guard()
    except ConfigError as error:
        return [Error(str(error), id="pyguard.E001")]
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns  # imports the views
    found: list[CheckMessage] = []
    limits = [*_decorators.named_limits(), *_routes.table_for().limits]
    for limit in sorted(limits, key=lambda limit: limit.name):
        try:
            parts_of(guard).registry.check_view(limit.rule)
        except ConfigError as error:
            found.append(Error(str(error), id="pyguard.E003"))
    return found


def _check_order(listed: list[str], places: list[int]) -> list[CheckMessage]:
    if not places:
        message = "PYGUARD is set, but GuardMiddleware is not in MIDDLEWARE."
        return [Warning(message, hint=f"Put {_PATH!r} first.", id="pyguard.W001")]
    if len(places) > 1:
        message = "GuardMiddleware is in MIDDLEWARE twice, and would charge each request twice."
        return [Error(message, id="pyguard.E002")]
    if ahead := [path for path in listed[: places[0]] if not path.endswith(_MAY_COME_FIRST)]:
        message = f"{ahead[0]} comes before GuardMiddleware, and so works for refused requests too."
        return [Warning(message, hint=f"Put {_PATH!r} first.", id="pyguard.W002")]
    return []
