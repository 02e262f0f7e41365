"""The Django middleware, and the decorators of views."""

from django.core import checks as _django_checks

from pyguard.middleware._core.view_keys import native_request
from pyguard.middleware.django._checks import check_guard as _check_guard
from pyguard.middleware.django._decorators import exempt, limit
from pyguard.middleware.django._middleware import GuardMiddleware
from pyguard.middleware.django._setting import get_guard
from pyguard.middleware.django._spectacular import document_refusals

__all__ = ["GuardMiddleware", "document_refusals", "exempt", "get_guard", "limit", "native_request"]

_django_checks.register(_check_guard, "pyguard")
