"""Each refusal has one span. Spans go to memory, and no provider outlives its test."""

import asyncio
import contextvars
import gc
import logging
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import flask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from werkzeug.middleware.proxy_fix import ProxyFix

from pyguard import Rule
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from tests.middleware.core.sites import asgi_client, wsgi_client
from tests.support.clients import PEER, Connection, make_scope
from tests.telemetry import sites
from tests.telemetry.sites import SITES, WITH_VIEWS

TRACE, CALLER = 0x4BF92F3577B34DA6A3CE929D0E0E4736, 0x00F067AA0BA902B7
HEADERS = {"traceparent": f"00-{TRACE:032x}-{CALLER:016x}-01", "X-Api-Key": "s3cret"}
NOTHING = Rule("nothing", rate="0/day")


class Traces:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def take(self):
        spans = self.exporter.get_finished_spans()
        self.exporter.clear()
        return spans

    def refusal(self):
        """The one span with a refusal, of one request that has one server span, in its trace."""
        spans = self.take()
        (span,) = refusals_in(spans)
        (server,) = [each for each in spans if each.kind is trace.SpanKind.SERVER]
        assert {each.context.trace_id for each in spans} == {TRACE}
        assert server.parent.span_id == CALLER
        assert "s3cret" not in "".join(each.to_json() for each in spans)
        return span


def refusals_in(spans):
    return [span for span in spans if "pyguard.cause" in span.attributes]


def facts(span):
    ours = {name: it for name, it in span.attributes.items() if name.startswith("pyguard.")}
    return {name.removeprefix("pyguard."): value for name, value in ours.items()}


def status_of(span):
    return span.attributes.get("http.status_code") or span.attributes["http.response.status_code"]


def ok(environ, start_response):
    start_response("200 OK", [])
    return []


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture
def global_traces(traces, monkeypatch):
    """``set_tracer_provider`` works once in a process, and cannot be undone."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", traces.provider)
    return traces


@pytest.fixture
def open_site(traces):
    def open_site(name, guard, **options):
        app = SITES[name](guard, traces.provider, stack, **options)
        send = (asgi_client if sites.is_asgi(name) else wsgi_client)(app)

        def get(path="/", headers=(), method="GET"):
            # In a context of its own, since instrumentation may leave something attached.
            return contextvars.copy_context().run(send, path, method, HEADERS | dict(headers))

        return get

    with ExitStack() as stack:
        yield open_site
    gc.collect()  # a Django view's limit belongs to any guard, until it is collected


@pytest.mark.parametrize("name", SITES)
def test_refusal_at_the_gate_has_the_server_span(name, open_site, traces, make_guard, caplog):
    guard = make_guard(
        Rule("plan", rate="1/minute", key="header:X-Api-Key"), Rule("route", breaker=True)
    )
    get = open_site(name, guard)
    assert get(headers={"X-Request-Timeout-Ms": "0"}).status == 503  # shed, and the first of all
    span = traces.refusal()
    assert facts(span) == {"guard": "test", "cause": "deadline", "retry_after": 1}
    assert (status_of(span), span.status.is_ok) == (503, False)

    assert get().status == 200
    served = traces.take()
    assert served
    assert not refusals_in(served)

    assert get().status == 429
    span = traces.refusal()
    assert facts(span) == {"guard": "test", "rule": "plan", "cause": "rate", "retry_after": 60}
    assert (span.kind, status_of(span), span.status.is_ok) == (trace.SpanKind.SERVER, 429, True)

    guard.breaker("route").force("open")
    assert get(headers={"X-Api-Key": "other"}).status == 503
    span = traces.refusal()
    assert (facts(span)["rule"], facts(span)["cause"], status_of(span)) == ("route", "breaker", 503)

    guard.block(PEER)
    assert get().status == 403
    assert facts(traces.refusal()) == {"guard": "test", "cause": "block"}
    assert [line for line in caplog.records if line.name.startswith("opentelemetry")] == []


@pytest.mark.parametrize("name", WITH_VIEWS)
def test_view_limit_has_the_server_span(name, open_site, traces, make_guard, caplog):
    assert open_site(name, make_guard())("/limited").status == 429
    span = traces.refusal()
    assert facts(span) == {"guard": "test", "rule": "traced-view", "cause": "rate"}
    assert (span.kind, status_of(span), span.status.is_ok) == (trace.SpanKind.SERVER, 429, True)
    assert span.attributes["http.route"].endswith("limited")
    assert [line for line in caplog.records if line.name.startswith("opentelemetry")] == []


@pytest.mark.parametrize("name", SITES)
def test_refusal_that_a_view_raises_has_one_span(name, open_site, traces, make_guard):
    assert open_site(name, make_guard())("/inside").status == 429
    span = traces.refusal()
    assert facts(span) == {"guard": "test", "rule": "sms", "cause": "rate"}
    has_ended = name in ("wsgi-traced-inside", "asgi-traced-inside")
    assert span.kind is (trace.SpanKind.INTERNAL if has_ended else trace.SpanKind.SERVER)
    assert (span.status.is_ok, span.events) == (True, ())


@pytest.mark.parametrize("name", SITES)
def test_refusal_that_cuts_a_stream_short_has_one_span(name, open_site, global_traces, make_guard):
    with pytest.raises(Exception, match=r"sms|already started|TaskGroup"):
        open_site(name, make_guard())("/stream")
    assert facts(global_traces.refusal())["rule"] == "sms"


@pytest.mark.parametrize("name", SITES)
def test_trace_that_is_not_sampled_gets_no_span(name, open_site, traces, make_guard):
    get = open_site(name, make_guard(NOTHING))
    assert get(headers={"traceparent": HEADERS["traceparent"][:-1] + "0"}).status == 429
    assert traces.take() == ()


@pytest.mark.parametrize("name", ["flask-traced-outside", "flask-traced-inside"])
def test_flasks_own_span_is_used_with_its_hooks(name, open_site, traces, make_guard):
    get = open_site(
        name,
        make_guard(Rule("index", path="/", rate="0/day")),
        request_hook=lambda span, environ: span.set_attribute("tenant", "acme"),
        response_hook=lambda span, status, headers: span.set_attribute("answer", status),
    )
    for path in "/", "/limited":
        assert get(path).status == 429
        span = traces.refusal()
        assert (span.name, span.attributes["tenant"]) == (f"GET {path}", "acme")


def test_failing_hook_of_flask_leaves_the_answer_and_a_span(open_site, traces, make_guard):
    get = open_site("flask-traced-outside", make_guard(NOTHING), request_hook=lambda *_: 1 / 0)
    assert get().status == 429
    assert facts(traces.refusal())["rule"] == "nothing"


def test_guard_finds_a_proxy_fix_behind_flasks_instrumentation(traces, make_guard):
    app = flask.Flask(__name__)
    app.wsgi_app = ProxyFix(app.wsgi_app)
    FlaskInstrumentor.instrument_app(app, tracer_provider=traces.provider)
    FlaskGuard(make_guard(Rule("address", rate="1/day")), app)
    clients = [{"X-Forwarded-For": f"198.51.100.{number}"} for number in (1, 2, 2)]
    assert [wsgi_client(app)("/", headers=each).status for each in clients] == [404, 404, 429]


def test_with_no_instrumentation_the_global_provider_serves(global_traces, serve):
    client = serve(Rule("token", path="/reset/<token>", key="param:token", rate="0/day"))
    assert client.get("/reset/s3cret?key=s3cret", headers=HEADERS).status == 429
    span = global_traces.refusal()
    assert (span.name, span.instrumentation_scope.name) == ("GET", "pyguard")
    assert PEER not in span.to_json()


def test_two_guards_give_one_span(global_traces, make_guard):
    inner = make_guard(name="inner")
    app = WSGIMiddleware(WSGIMiddleware(lambda *_: sites.refuse(inner), inner), make_guard())
    assert wsgi_client(app)("/").status == 429
    assert [facts(span)["guard"] for span in global_traces.take()] == ["inner"]


@pytest.mark.parametrize("kind", [trace.SpanKind.SERVER, trace.SpanKind.CLIENT])
def test_requests_made_inside_one_span_each_have_their_own(global_traces, make_guard, kind):
    get = wsgi_client(WSGIMiddleware(ok, make_guard(NOTHING)))
    with trace.get_tracer("app").start_as_current_span("batch", kind=kind) as batch:
        assert [get("/").status for _ in range(3)] == [429] * 3
    spans = refusals_in(global_traces.take())
    assert len(spans) == 3
    assert {span.context.trace_id for span in spans} == {batch.get_span_context().trace_id}


def test_refused_websocket_has_a_span(global_traces, make_guard):
    scope = make_scope(headers=HEADERS) | {"type": "websocket", "scheme": "ws"}
    del scope["method"]
    app = ASGIMiddleware(print, make_guard(NOTHING))
    done = asyncio.run(Connection({"type": "websocket.connect"}).run(app, scope))
    assert done.sent[-1]["type"] == "websocket.close"
    assert facts(global_traces.refusal())["rule"] == "nothing"


def test_span_has_the_status_that_on_refusal_gave(global_traces, serve):
    serve(NOTHING, on_refusal=lambda *_: (402, {}, "")).get("/", headers=HEADERS)
    assert status_of(global_traces.refusal()) == 402


def test_nothing_that_a_client_sends_loses_the_span(global_traces, make_guard):
    get = wsgi_client(WSGIMiddleware(ok, make_guard(NOTHING)))
    text = st.text(st.characters(max_codepoint=255))

    @given(text, st.dictionaries(st.sampled_from(["traceparent", "tracestate", "baggage"]), text))
    def check(method, headers):
        assert get("/", f"X{method}", headers).status == 429
        (span,) = global_traces.take()
        assert (span.name, span.attributes["http.request.method"]) == ("HTTP", "_OTHER")

    check()


@pytest.mark.parametrize("step", ["on_start", "on_end"])
@pytest.mark.parametrize(
    "name",
    [
        "flask-traced-outside",
        "fastapi-wrapped",
        *(f"{it}-traced-inside" for it in ("flask", "django", "wsgi", "asgi")),
    ],
)
def test_failing_tracer_never_breaks_an_answer(name, step, open_site, traces, make_guard, caplog):
    failing = type("Failing", (SpanProcessor,), {step: lambda *_, **__: 1 / 0})
    get = open_site(name, make_guard(NOTHING))
    traces.provider.add_span_processor(failing())
    assert [get().json["status"] for _ in range(3)] == [429] * 3
    assert sum(line.levelno == logging.ERROR for line in caplog.records) == 1


def test_app_that_makes_up_attributes_is_no_obstacle(global_traces, make_guard):
    assert wsgi_client(WSGIMiddleware(mock.Mock(), make_guard(NOTHING)))("/").status == 429
    assert len(refusals_in(global_traces.take())) == 1


def test_it_can_be_turned_off(global_traces, serve, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, PyGuard")
    assert serve(NOTHING).get("/").status == 429
    assert global_traces.take() == ()


def test_served_request_runs_no_code_of_tracing(global_traces, make_guard):
    get, files = wsgi_client(WSGIMiddleware(ok, make_guard(Rule("one", rate="1/day")))), set()

    def is_traced():
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            get("/")
        finally:
            sys.setprofile(None)
        return any(name.endswith("spans.py") and "_core" in name for name in files)

    assert [is_traced(), is_traced()] == [False, True]


def test_service_without_opentelemetry_never_imports_it():
    script = """
import sys
from werkzeug.test import Client
from pyguard import Guard, Rule
from pyguard.middleware import WSGIMiddleware

app = WSGIMiddleware(print, Guard("plain", [Rule("nothing", rate="0/day")], max_keys=10))
print(Client(app).get("/").status_code, "opentelemetry" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "429 False\n"
