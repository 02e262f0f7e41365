"""The guard that ``settings.PYGUARD`` describes."""

import os

from django.conf import settings

from pyguard.guard import Guard
from pyguard.middleware._core.apps import guard_from

# Each test client reloads the middleware. The setting is stored so that its id is not reused.
_built: dict[object, tuple[Guard, object]] = {}


def get_guard() -> Guard:
    """The project's guard, for its breakers and limiters. Raises ``ConfigError``.

    @get_guard().breaker("engine")
    def ask_engine(sample): ...
    """
    given = getattr(settings, "PYGUARD", None)
    if isinstance(given, Guard):
        return given
    key = os.path.abspath(given) if isinstance(given, str | os.PathLike) else id(given)
    if key not in _built:
        _built.setdefault(key, (guard_from(given, "settings.PYGUARD"), given))
    return _built[key][0]
