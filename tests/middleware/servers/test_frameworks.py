"""A refusal inside a view gets one clean answer, under each server and framework."""

import json

import pytest

from tests.middleware.servers import frameworks
from tests.support.servers import ALL_ASGI_SERVERS, ALL_WSGI_SERVERS, read_answer, serve

KINDS = [kind for kind in ALL_WSGI_SERVERS + ALL_ASGI_SERVERS if kind != "gunicorn-preload"]


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    interface = "asgi" if request.param in ALL_ASGI_SERVERS else "wsgi"
    app = f"{__package__}.framework_apps:{interface}"
    directory = tmp_path_factory.mktemp("server")
    with serve(request.param, app, directory, workers=1, ready="/ok") as server:
        yield server


def django_of(server):
    return "channels" if server.kind in ALL_ASGI_SERVERS else "django"


def apps_of(server):
    makers = frameworks.ASGI if server.kind in ALL_ASGI_SERVERS else frameworks.WSGI
    return [django_of(server), *(make.__name__ for make in makers)]


@pytest.mark.parametrize("path", ["/bare", "/wrapped", "/stream/bare", "/stream/wrapped"])
def test_refusal_in_a_view_gets_one_clean_answer(server, path):
    for app in apps_of(server):
        answer = server.get(path, {"X-App": app})
        assert (app, answer.status) == (app, 429)
        assert answer.headers.get_all("Content-Length") == [str(len(answer.body))]
        assert answer.headers.get_all("Content-Type") == ["application/problem+json"]
        assert len(answer.headers.get_all("RateLimit")) == 1
        assert json.loads(answer.body)["retry_after"] == int(answer.headers["Retry-After"])


def test_stream_that_is_not_refused_arrives(server):
    for app in apps_of(server):
        assert server.get("/stream/ok", {"X-App": app})[::2] == (200, b"ok")


def test_django_logs_an_error_but_no_refusal(server):
    before = len(server.log)
    paths = ["/bare", "/wrapped", "/handled"]
    answers = [server.get(path, {"X-App": django_of(server)}) for path in paths]
    assert [answer.status for answer in answers] == [429, 429, 500]
    logged = server.log[before:]
    assert (logged.count("Traceback"), "an unrelated bug" in logged) == (1, True)


@pytest.mark.parametrize("kind", ALL_ASGI_SERVERS)
def test_refused_upload_gets_its_answer(kind, tmp_path):
    app, body = "tests.middleware.servers.framework_apps:asgi", bytes(4 << 20)
    with serve(kind, app, tmp_path, workers=1, ready="/ok") as server:
        for wish in ["close", "keep-alive"] * 5:
            upload = server.send("/closed", {"Connection": wish}, method="POST", body=body)
            assert read_answer(upload).status == 429
