"""Rate limits, circuit breakers and concurrency caps for WSGI and ASGI services."""

try:
    from pyguard._native.ratelimit.decision import Decision
except ModuleNotFoundError as error:
    raise ImportError(
        f"pyguard's compiled core is not built in {__path__[0]}. In the checkout, run `make build` "
        "and use .venv/bin/python, or run `pip install -e .`. If pyguard is installed already, "
        "start Python outside the checkout, whose sources hide it."
    ) from error
except ImportError as error:
    if "Interpreter change detected" not in str(error):  # Cython's words
        raise
    raise ImportError(
        "pyguard is in use in another interpreter of this process, and cannot run in two: its "
        "locks on host memory are the process's. Under mod_wsgi, give each application a daemon "
        "process group of its own, with `WSGIApplicationGroup %{GLOBAL}`. Under uWSGI, use "
        "--single-interpreter."
    ) from error

from pyguard import testing as testing  # `import pyguard` is enough for pyguard.testing.isolate()
from pyguard._native.base.deadlines import time_left
from pyguard._native.base.refusals import Blocked, BreakerOpen, Overloaded, RateLimited, Refused
from pyguard._native.http.request import Request
from pyguard.breaker import Breaker, BreakerState
from pyguard.config.errors import ConfigError
from pyguard.config.overload import Overload
from pyguard.config.rule import Rule
from pyguard.guard import Guard
from pyguard.limiter import Limiter
from pyguard.semaphore import Semaphore

__all__ = [
    "Blocked",
    "Breaker",
    "BreakerOpen",
    "BreakerState",
    "ConfigError",
    "Decision",
    "Guard",
    "Limiter",
    "Overload",
    "Overloaded",
    "RateLimited",
    "Refused",
    "Request",
    "Rule",
    "Semaphore",
    "time_left",
]
