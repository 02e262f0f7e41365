"""The scan API of app.py as a Django project in one module. It needs ENGINE, as that does.

Here the limits are on their views, and only the loose one is a rule.
"""

import hashlib
import os
import re

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from pyguard.middleware.django import exempt, get_guard, limit

from .accounts import account_of, log_in, plan_of, usage_of
from .engine_client import EngineError, call_engine
from .jobs import Jobs

# In a project, these are lines of settings.py.
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    DATA_UPLOAD_MAX_MEMORY_SIZE=10_000_000,
    MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"],
    PYGUARD={
        "name": "scan-api",
        "rules": [{"name": "address", "rate": "500/second"}],
        "redis": os.environ.get("REDIS_URL") or None,
        "zookeeper": os.environ.get("ZOOKEEPER") or None,
    },
    ROOT_URLCONF=__name__,
)

per_device = limit("1000/day", burst=20, key="header:X-Device-Id", name="device")
jobs = Jobs(get_guard())


@get_guard().breaker("engine", min_calls=5, recovery=3, concurrency=4)
def ask_engine(path: str, sample: bytes | None, timeout: float) -> dict[str, str]:
    return call_engine(path, sample, timeout=timeout)


def verdict(digest: str, path: str, sample: bytes | None = None, *, timeout: float):
    """A refusal by the breaker is not caught here: the middleware makes it a 503."""
    try:
        return JsonResponse({"sha256": digest, **ask_engine(path, sample, timeout)})
    except EngineError:
        return JsonResponse({"error": "the engine failed"}, status=502)
    except TimeoutError:
        return JsonResponse({"error": "the engine did not answer in time"}, status=504)


@require_GET
@per_device
def realtime_scan(request):
    # Checked outside the breaker: a client's mistake must not count against the engine.
    digest = request.GET.get("sha256", "").lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        return JsonResponse({"error": "sha256 must be 64 hexadecimal digits"}, status=400)
    return verdict(digest, f"/hashes/{digest}", timeout=3)


@require_POST
@per_device
@limit(concurrency=2, wait=10, queue=2, name="full")  # running or waiting, four workers at most
def full_scan(request):
    return verdict(hashlib.sha256(request.body).hexdigest(), "/scan", request.body, timeout=10)


@require_POST
@limit(
    "5/hour",
    name="login",
    charge_when=lambda status: status == 401,
    ban="1d",
    ban_after=3,
    headers=False,  # a guesser is not told how many tries are left
)
def login(request):
    account = log_in(request.POST.get("name", ""), request.POST.get("password", ""))
    if account is None:
        return JsonResponse({"error": "wrong name or password"}, status=401)
    return JsonResponse({"api_key": account.api_key})


@require_POST
@limit(
    plan_of,
    name="plan",
    key="header:X-Api-Key",
    window="calendar",  # all of it comes back on the 1st
    charge_when=lambda status: status == 202,  # a job that is turned away is free
)
def submit_job(request):
    if (account := account_of(request)) is None:
        return JsonResponse({"error": "give your key in X-Api-Key"}, status=401)
    return JsonResponse({"sha256": jobs.submit(account.name, request.body)}, status=202)


@require_GET
def usage(request):
    if (account := account_of(request)) is None:
        return JsonResponse({"error": "give your key in X-Api-Key"}, status=401)
    return JsonResponse(usage_of(get_guard(), account))


urlpatterns = [
    path("scan/realtime", realtime_scan),
    path("scan/full", full_scan),
    path("login", login),
    path("jobs", submit_job),
    path("usage", usage),
    path("healthz", exempt(lambda request: JsonResponse({"ok": True}))),
    path("stats", exempt(lambda request: JsonResponse(get_guard().stats()))),
]
app = get_wsgi_application()
