"""Exempt views in projects whose later middleware chooses the language or the URLconf."""

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.urls import path
from django.utils import translation

from pyguard import Rule
from pyguard.middleware.django import exempt
from tests.middleware.django import django_project
from tests.middleware.django.django_project import NOTHING, middleware_of, ok, statuses, urlconf

configure, connect = django_project.configure, django_project.connect
pytestmark = django_project.inside_only

urlconfs = {}


@middleware_of
def by_host(request):
    if found := urlconfs.get(request.headers["Host"].rpartition(",")[2]):
        request.urlconf = found


@pytest.fixture
def connect_hosts(connect, monkeypatch):
    def connect_hosts(root, *rules, **hosts):
        for host, patterns in hosts.items():
            monkeypatch.setitem(urlconfs, host, urlconf(*patterns))
        get = connect(root, *rules, middleware=[f"{__name__}.by_host"])
        return lambda host, *targets: statuses(get, *targets, headers={"Host": host})

    return connect_hosts


@pytest.fixture(autouse=True)
def no_host_checks(monkeypatch):
    """The test's clients send two Host headers."""
    monkeypatch.setattr("django.http.HttpRequest.get_host", lambda request: "localhost")


@pytest.mark.parametrize("has_prefix", [False, True])
def test_exempt_view_in_each_language(connect, configure, has_prefix):
    languages = {"LANGUAGE_CODE": "en", "LANGUAGES": [(code, code) for code in ("en", "de", "fr")]}
    urls = i18n_patterns(
        path("health", exempt(ok)), path("page", ok), prefix_default_language=has_prefix
    )
    get = connect(
        urls, NOTHING, middleware=["django.middleware.locale.LocaleMiddleware"], **languages
    )
    english = "/en/health" if has_prefix else "/health"
    with translation.override("en"):
        assert statuses(get, "/de/health", "/fr/health", english, "/de/page") == [200] * 3 + [429]


def test_view_that_is_exempt_in_another_hosts_urlconf(connect_hosts):
    get = connect_hosts([], NOTHING, api=[path("health", exempt(ok)), path("page", ok)])
    assert get("www", "/ok") == [429]
    assert get("api", "/health", "/health", "/page") == [200, 200, 429]


def test_first_request_of_a_host_is_no_free_one(connect_hosts):
    get = connect_hosts([], NOTHING, api=[path("health", exempt(ok)), path("page", ok)])
    assert get("api", "/page", "/health") == [429, 200]


def test_path_that_is_exempt_on_another_host_is_checked_by_the_rules(connect_hosts):
    rule = Rule("all", rate="2/day", concurrency=1)
    get = connect_hosts([path("page", exempt(ok))], rule, api=[path("page", ok)])
    assert get("api", "/page", "/page", "/page") == [200, 200, 429]
    assert get("www", "/page") == [200]
