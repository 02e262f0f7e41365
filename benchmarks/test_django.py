"""One limit by address in a Django project under WSGI, beside django-ratelimit."""

import logging

import django
import pytest
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django_ratelimit.decorators import ratelimit

from benchmarks.callers import TIGHT, USUAL, refusal_row, row, time_apps, wsgi_caller
from pyguard import Rule
from pyguard.middleware.django import limit

ROWS = [
    row("Django", "rule", "django-ratelimit", "decorator", 25),
    row("Django", "rule with no headers", "django-ratelimit", "decorator"),
    row("Django", "decorator", "django-ratelimit", "decorator", 8),
    refusal_row("Django", "429", "django-ratelimit", "403"),
]
# The peer's fastest store. By default it would forget all but 300 clients.
CACHE = {
    "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
    "OPTIONS": {"MAX_ENTRIES": 1_000_000},
}
# Each kind's status, and whether it sends rate-limit headers: django-ratelimit sends none.
ADMITTING = {
    "bare": (200, False),
    "rule": (200, True),
    "rule with no headers": (200, False),
    "decorator": (200, True),
    "peer's decorator": (200, False),
}
REFUSING = {"429": (429, True), "peer's 403": (403, False)}


def plain_view(request):
    return HttpResponse("ok")


urlpatterns = [path("scan", plain_view)]


@pytest.fixture(autouse=True)
def project():
    if not settings.configured:
        settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, CACHES={"default": CACHE})
        django.setup()
    logging.disable(logging.WARNING)  # or Django would log each of the peer's refusals
    yield
    logging.disable(logging.NOTSET)


def django_app(kind, make_guard):
    view, ours = plain_view, {}
    if kind.startswith("peer's"):
        view = ratelimit(key="ip", rate="1/d" if kind in REFUSING else "100/m")(view)
    elif kind != "bare":
        rate = TIGHT if kind in REFUSING else USUAL
        rules = [] if kind == "decorator" else [Rule("address", rate=rate)]
        middleware = ["pyguard.middleware.django.GuardMiddleware"]
        headers = "none" if "no headers" in kind else "ietf"
        guard = make_guard(*rules, name=kind.replace(" ", "-"), headers=headers)
        ours = {"PYGUARD": guard, "MIDDLEWARE": middleware}
        view = view if rules else limit(rate)(view)
    urlpatterns[0].callback = view
    with override_settings(**ours):
        return wsgi_caller(WSGIHandler(), "/scan")


@pytest.mark.parametrize("kinds", [ADMITTING, REFUSING], ids=["admitted", "refused"])
def test_cost(figures, make_guard, kinds):
    figures |= time_apps("Django", lambda kind: django_app(kind, make_guard), kinds)
