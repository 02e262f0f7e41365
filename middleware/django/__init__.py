"""The Django middleware, and the decorators of views."""

from django.core import checks as _checks

from pyguard.middleware._core.view_keys import native_request
from pyguard.middleware.django.checks import check_guard as _check_guard
from pyguard.middleware.django.decorators import exempt, limit
from pyguard.middleware.django.middleware import GuardMiddleware
from pyguard.middleware.django.setting import get_guard

__all__ = ["GuardMiddleware", "exempt", "get_guard", "limit", "native_request"]

_checks.register(_check_guard, "pyguard")
