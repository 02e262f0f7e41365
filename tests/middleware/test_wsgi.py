"""PEP 3333."""

import gc
import io
import sys
import urllib.error
from wsgiref.util import FileWrapper
from wsgiref.validate import validator

import pytest
from django.core.exceptions import SuspiciousOperation
from django.http import Http404
from werkzeug.exceptions import BadGateway, RequestEntityTooLarge

from pyguard import ConfigError, Overloaded, Rule
from pyguard.middleware import WSGIMiddleware
from tests.support.clients import call_wsgi, make_environ

TEXT = [("Content-Type", "text/plain")]
RATE = Rule("rate", rate="99/day")
SLOT = Rule("slot", rate="99/day", concurrency=1)
FRAGILE = Rule("route", breaker={"min_calls": 1})
either_path = pytest.mark.parametrize("rule", [RATE, SLOT], ids=["unwatched", "watched"])


def ignore(status, headers, exc_info=None):
    return len


def listed(environ, start_response):
    start_response("200 OK", TEXT)
    return [b"ab"]


def generated(environ, start_response):
    start_response("200 OK", TEXT)
    yield from (b"", b"a", b"b")


def written(environ, start_response):
    start_response("200 OK", TEXT)(b"a")
    return [b"b"]


def restarted(environ, start_response):
    start_response("500 Oops", TEXT)
    try:
        raise KeyError
    except KeyError:
        start_response("200 OK", TEXT, sys.exc_info())
    return [b"ab"]


def returning(body, headers=TEXT):
    def app(environ, start_response):
        start_response("200 OK", headers)
        return body

    return app


def is_free(guard):
    return call_wsgi(WSGIMiddleware(listed, guard), make_environ()).status == 200


class Chunks(list):
    closes = 0

    def close(self):
        self.closes += 1


@either_path
@pytest.mark.parametrize("app", [listed, generated, written, restarted])
def test_both_sides_of_the_middleware_are_valid_wsgi(make_guard, rule, app):
    guard = make_guard(rule, Rule("two", rate="2/day"))
    guarded = validator(WSGIMiddleware(validator(app), guard))
    *served, refused = [call_wsgi(guarded, make_environ()) for _ in range(3)]
    assert [(r.status, r.body, len(r.headers.getlist("RateLimit"))) for r in served] == [
        (200, b"ab", 1)
    ] * 2
    assert refused.status == 429
    assert len(TEXT) == 1


def test_answer_without_content_is_valid_wsgi(make_guard):
    guard = make_guard(Rule("a", rate="0/day"), on_refusal=lambda *_: (204, {}, "dropped"))
    response = call_wsgi(validator(WSGIMiddleware(listed, guard)), make_environ())
    assert (response.status, response.body) == (204, b"")


@either_path
@pytest.mark.parametrize("read", [0, 1, 3])
def test_close_is_forwarded_once_and_frees_the_slot(make_guard, rule, read):
    guard, chunks = make_guard(rule), Chunks([b"a", b"b"])
    body = WSGIMiddleware(returning(chunks), guard)(make_environ(), ignore)
    assert [chunk for _, chunk in zip(range(read), body, strict=False)] == chunks[:read]
    assert is_free(guard) == (rule is RATE or read == 3)
    body.close()
    body.close()
    assert (chunks.closes, is_free(guard)) == (1, True)


def test_body_is_not_read_ahead(make_guard):
    chunks = iter([b"a", b"b"])
    body = WSGIMiddleware(returning(chunks), make_guard(SLOT))(make_environ(), ignore)
    assert (next(body), next(chunks)) == (b"a", b"b")


def test_slot_is_free_before_the_client_has_the_last_byte(make_guard):
    guard, app = make_guard(SLOT), returning(iter([b"a", b"b"]), [("content-length", "2")])
    body = WSGIMiddleware(app, guard)(make_environ(), ignore)
    assert [(next(body), is_free(guard)) for _ in range(2)] == [(b"a", False), (b"b", True)]


@pytest.mark.parametrize(
    ("status", "headers"), [("200 OK", [("Content-Length", "0")]), ("204 No Content", [])]
)
def test_slot_is_free_before_the_client_has_an_empty_answer(make_guard, status, headers):
    def app(environ, start_response):
        start_response(status, headers)
        yield b""

    guard = make_guard(SLOT)
    body = WSGIMiddleware(app, guard)(make_environ(), ignore)
    assert (next(body), is_free(guard)) == (b"", True)


def test_slot_returns_if_close_raises_or_is_never_called(make_guard):
    guard, chunks = make_guard(SLOT), Chunks()
    chunks.close = lambda: 1 / 0
    app = WSGIMiddleware(returning(chunks), guard)
    body = app(make_environ(), ignore)
    with pytest.raises(ZeroDivisionError):
        body.close()
    assert is_free(guard)
    app(make_environ(), ignore)
    assert is_free(guard)


@either_path
def test_server_can_still_count_the_chunks_of_a_list(make_guard, rule):
    assert len(WSGIMiddleware(listed, make_guard(rule))(make_environ(), ignore)) == 1


@either_path
@pytest.mark.parametrize("wrapper", [FileWrapper, lambda file: file], ids=["class", "function"])
def test_server_gets_its_own_file_wrapper_back(make_guard, rule, wrapper):
    guard, file = make_guard(rule), io.BytesIO(b"ab")
    wrapped, environ = wrapper(file), make_environ() | {"wsgi.file_wrapper": wrapper}
    body = WSGIMiddleware(returning(wrapped), guard)(environ, ignore)
    assert body is wrapped
    assert is_free(guard) == (rule is RATE)
    body.close()
    assert (file.closed, is_free(guard)) == (True, True)


@either_path
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("start", [None, listed, restarted])
def test_refusal_before_the_first_byte_replaces_the_answer(make_guard, rule, lazy, start):
    def eager(environ, start_response):
        if start:
            start(environ, start_response)
        raise Overloaded

    def generator(environ, start_response):
        yield eager(environ, start_response)

    guard = make_guard(rule)
    app = validator(WSGIMiddleware(generator if lazy else eager, guard))
    assert (call_wsgi(app, make_environ()).json["status"], is_free(guard)) == (503, True)


@pytest.mark.parametrize("error", [Overloaded, KeyError, SystemExit])
def test_error_after_the_first_byte_reaches_the_server(make_guard, error):
    def app(environ, start_response):
        start_response("401 No", TEXT)
        yield b"a"
        raise error

    told = []
    guard = make_guard(SLOT, FRAGILE, Rule("login", rate="9/day", charge_when=told.append))
    with pytest.raises(error):
        call_wsgi(WSGIMiddleware(app, guard), make_environ())
    assert told == [401]
    assert is_free(guard) == (error is not KeyError)


def hang_up(*_):
    raise ConnectionResetError


class BrokenInput:
    read = readline = readlines = hang_up


@pytest.mark.parametrize(
    "use",
    [
        lambda stream, write: stream.read(1),
        lambda stream, write: list(stream),
        lambda stream, write: write(b"a"),
    ],
    ids=["read", "iterate", "write"],
)
def test_client_that_hangs_up_does_not_open_the_breaker(make_guard, use):
    def app(environ, start_response):
        use(environ["wsgi.input"], start_response("200 OK", TEXT))

    guard = make_guard(FRAGILE)
    with pytest.raises(ConnectionResetError):
        WSGIMiddleware(app, guard)(
            make_environ() | {"wsgi.input": BrokenInput()}, lambda *_: hang_up
        )
    assert is_free(guard)


def test_watched_input_reads_as_the_servers_does(make_guard):
    def app(environ, start_response):
        stream = environ["wsgi.input"]
        start_response("200 OK", TEXT)
        return [stream.read(1), stream.readline(), *stream]

    environ = make_environ() | {"wsgi.input": io.BytesIO(b"ab\nc\nd")}
    assert call_wsgi(WSGIMiddleware(app, make_guard(FRAGILE)), environ).body == b"ab\nc\nd"


def test_guard_must_be_a_guard():
    with pytest.raises(ConfigError, match=r"must be a pyguard\.Guard"):
        WSGIMiddleware(listed, [RATE])


def test_arguments_may_be_named_or_wrong(make_guard):
    def app(environ, start_response):
        with pytest.raises(TypeError):
            start_response("200 OK")
        start_response(status="200 OK", headers=TEXT, exc_info=None)
        return [b"ab"]

    guarded = WSGIMiddleware(app, make_guard(RATE))
    assert guarded(make_environ(), start_response=ignore) == [b"ab"]
    with pytest.raises(TypeError):
        guarded(make_environ())


@pytest.mark.parametrize("is_late", [False, True])
def test_tracer_may_wrap_the_call(make_guard, is_late):
    class Traced(WSGIMiddleware):
        pass

    def traced(self, environ, start_response):
        return [*WSGIMiddleware.__call__(self, environ, start_response), b"c"]

    guarded = Traced(listed, make_guard(RATE)) if is_late else None
    Traced.__call__ = traced
    guarded = guarded or Traced(listed, make_guard(RATE))
    assert guarded(make_environ(), ignore) == [b"ab", b"c"]


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_response_that_is_dropped_unread_frees_its_slot(make_guard, is_in_a_cycle):
    guard = make_guard(SLOT)
    for _ in range(3):  # permits are used again
        environ = make_environ()
        body = WSGIMiddleware(generated, guard)(environ, ignore)
        assert not is_free(guard)
        environ["kept"] = body if is_in_a_cycle else None
        del body, environ
        gc.collect()
        assert is_free(guard)


@pytest.mark.parametrize(
    ("error", "is_failure"),
    [
        (RequestEntityTooLarge(), False),
        (SuspiciousOperation(), False),
        (Http404(), False),
        (BadGateway(), True),
        (urllib.error.HTTPError("", 404, "an upstream's", {}, None), True),
    ],
)
def test_clients_mistake_that_is_raised_through_is_no_failure(make_guard, error, is_failure):
    def app(environ, start_response):
        raise error

    guard = make_guard(FRAGILE)
    with pytest.raises(type(error)):
        WSGIMiddleware(app, guard)(make_environ(), ignore)
    assert is_free(guard) != is_failure


def test_two_adapters_of_one_guard_charge_once(make_guard):
    guard = make_guard(Rule("two", rate="2/day", concurrency=1))
    app = WSGIMiddleware(WSGIMiddleware(listed, guard), guard)
    responses = [call_wsgi(app, make_environ()) for _ in range(3)]
    assert [(r.status, len(r.headers.getlist("RateLimit"))) for r in responses] == [
        (200, 1),
        (200, 1),
        (429, 1),
    ]


def test_refusal_by_another_guard_further_in_is_no_failure(make_guard):
    def refusing(environ, start_response):
        raise Overloaded

    outer = make_guard(FRAGILE)
    app = WSGIMiddleware(WSGIMiddleware(refusing, make_guard(name="inner")), outer)
    assert (call_wsgi(app, make_environ()).status, is_free(outer)) == (503, True)


def test_body_that_is_refused_at_its_first_chunk_is_closed(make_guard):
    class Refusing(Chunks):
        def __iter__(self):
            raise Overloaded

    chunks = Refusing()
    response = call_wsgi(WSGIMiddleware(returning(chunks), make_guard()), make_environ())
    assert (response.status, chunks.closes) == (503, 1)
