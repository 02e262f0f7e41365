"""Each way through the compiled core, taken over and over, leaves no memory and no reference."""

import asyncio
import ctypes
import gc
import io
import itertools
import logging
import os
import pickle
import sys
import time
import weakref
from contextlib import closing, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from wsgiref.util import FileWrapper

import flask
import pytest

from pyguard import ConfigError, Guard, Overload, Overloaded, RateLimited, Rule
from pyguard._native.base import syscalls
from pyguard._native.breaker.upstreams import make_room
from pyguard._native.gate import waiter
from pyguard._native.gate.snapshot import is_at_rest
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.segment import create_segment, find_segment
from pyguard._state.file import private_host
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from pyguard.middleware.flask import FlaskGuard
from tests.redis.test_debits import Network
from tests.support.clients import Connection, call_asgi, call_wsgi, make_environ, make_scope
from tests.support.waiting import wait_until

ROUNDS = 100
PLENTY = "1,000,000/day"


@pytest.fixture(scope="module", autouse=True)
def _quiet_heap():
    """Pytest keeps log records, and collecting the whole suite's objects would take seconds."""
    logging.disable()
    gc.freeze()
    yield
    gc.unfreeze()
    logging.disable(logging.NOTSET)


def reachable(*roots):
    """Through closures and compiled objects, but not into modules, classes or code."""
    found, ahead = {}, [None, True, False, *roots]
    while ahead:
        each = ahead.pop()
        if id(each) not in found:
            found[id(each)] = each
            if isinstance(each, FunctionType):
                ahead += each.__closure__ or ()
            elif not isinstance(each, type | ModuleType | CodeType | logging.Logger):
                ahead += gc.get_referents(each)
    return list(found.values())


def collect():
    """The type cache holds a name for each version of a class, and each finalizer makes one."""
    sys._clear_type_cache()
    gc.collect()


def drift(step, watched):
    """What one spell of calls adds to the blocks in use, or changes in a reference count."""
    counts = memoryview(bytearray(8 * len(watched))).cast("q")  # holding no object itself
    collect()
    for index in range(len(watched)):
        counts[index] = sys.getrefcount(watched[index])
    blocks = sys.getallocatedblocks()
    for _ in range(ROUNDS):
        step()
    collect()
    changes = [("blocks", sys.getallocatedblocks() - blocks)]
    for index in range(len(watched)):
        change = sys.getrefcount(watched[index]) - counts[index]
        if abs(change) >= ROUNDS // 2:
            changes.append((f"references to {watched[index]!r:.80}", abs(change)))
    return [(what, change) for what, change in changes if change >= ROUNDS // 2]


def assert_flat(step):
    """A cache fills, and another thread makes noise, for a spell or two. A leak shows in all."""
    for _ in range(3):
        step()
    watched = reachable(step)
    for _ in range(12):
        if not (changes := drift(step, watched)):
            return
    pytest.fail(f"{ROUNDS} calls left {changes}")


def test_check_finds_a_lost_object():
    def is_found():  # what an earlier test's thread frees can hide it for a spell
        try:
            assert_flat(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(object())))
        except pytest.fail.Exception as failure:
            return "blocks" in str(failure)
        return False

    wait_until(is_found)


def test_check_finds_a_lost_reference_to_a_part_of_an_argument():
    environ = make_environ("/kept")
    with pytest.raises(pytest.fail.Exception, match="references to '/kept'"):
        assert_flat(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(environ["PATH_INFO"])))


def test_check_takes_no_cache_of_the_interpreter_for_a_leak():
    name = "atexit"

    def step():
        setattr(weakref.finalize(set(), int), name, False)

    assert_flat(step)


def broken(*args):
    raise KeyError("broken")


def chunks(path):
    yield b"first"
    if path == "/crash-late":
        raise KeyError
    yield b"last"


def wsgi_view(environ, start_response):
    path = environ["PATH_INFO"]
    if path in ("/crash", "/refuse"):
        raise KeyError if path == "/crash" else Overloaded
    if path == "/masked":
        try:
            raise Overloaded
        except Overloaded:
            start_response("500 Bad", [], sys.exc_info())
            return [b"error"]
    write = start_response("500 Bad" if path == "/500" else "200 OK", [("Content-Length", "9")])
    if path == "/write":
        write(environ["wsgi.input"].read(0) + b"firstlast")
        return ()
    if path == "/file":
        return environ["wsgi.file_wrapper"](io.BytesIO(b"firstlast"))
    if path == "/refuse-late":
        return (wsgi_view({"PATH_INFO": "/refuse"}, None) for _ in "1")
    return chunks(path) if path in ("/stream", "/crash-late") else [b"firstlast"]


async def asgi_view(scope, receive, send):
    path = scope["path"]
    if path in ("/crash", "/refuse", "/refuse-late"):
        raise KeyError if path == "/crash" else Overloaded
    if path == "/masked":
        try:
            raise Overloaded
        except Overloaded:
            await send({"type": "http.response.start", "status": 500})
            return await send({"type": "http.response.body", "body": b"error"})
    await receive()
    await asyncio.sleep(0)
    status = 500 if path == "/500" else 200
    await send({"type": "http.response.start", "status": status, "headers": [(b"a", b"b")]})
    for chunk in chunks(path) if path in ("/stream", "/crash-late") else ():
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    return await send({"type": "http.response.body", "body": b"firstlast"})


@pytest.fixture
def run(monkeypatch):
    """asyncio would gather a hundred cancelled timers before it frees any, as if they leaked."""
    monkeypatch.setattr("asyncio.base_events._MIN_SCHEDULED_TIMER_HANDLES", 0)
    monkeypatch.setattr("asyncio.base_events._MIN_CANCELLED_TIMER_HANDLES_FRACTION", 0)
    with closing(asyncio.new_event_loop()) as loop:
        yield loop.run_until_complete


@pytest.fixture(params=["wsgi", "asgi"])
def sender(request, run):
    """Makes a step that sends the same request each time, and checks what becomes of it."""

    def make(guard, expected, target="/", **parts):
        if request.param == "asgi":
            app, raw = ASGIMiddleware(asgi_view, guard), make_scope(target, **parts)
        else:
            app, raw = WSGIMiddleware(wsgi_view, guard), make_environ(target, **parts)
            raw["wsgi.file_wrapper"] = FileWrapper

        def step():
            try:
                if request.param == "asgi":
                    outcome = run(call_asgi(app, dict(raw))).status
                else:
                    outcome = call_wsgi(app, dict(raw)).status
            except KeyError:
                outcome = KeyError
            assert outcome == expected

        return step

    return make


KEYS = ["ip", "global", "header:K", "query:k", "cookie:k", "param:k", ["ip", "header:Absent"]]
PLAIN = {"K": "value", "Cookie": "a=b; k=value", "X-Forwarded-For": "198.51.100.1, 10.0.0.2"}
ODD = {"K": " \xc3\xa9 ", "Cookie": 'k="\\141"; k=\xff', "X-Forwarded-For": "junk, [::1]:80"}
PREFLIGHT = {"Origin": "https://example.test", "Access-Control-Request-Method": "PUT"}
REQUESTS = {
    "plain": {"target": "/value?a=b&k=value", "headers": PLAIN, "peer": "10.0.0.1"},
    "odd": {"target": "//007/./%C3%A9/..%0A?k=%20+&%6B=b", "headers": ODD, "peer": "10.0.0.1"},
    "bare": {"target": "/value", "peer": None, "method": "put", "mount": "/api"},
    "preflight": {"target": "/value", "method": "OPTIONS", "headers": PREFLIGHT},
    "override": {"target": "/v?_method=put", "method": "POST", "headers": {"X-HTTP-Method": "x"}},
    "format": {"target": "/7.json/"},
    "junk": {"target": "/val%FFue"},
    "exempt path": {"target": "/static/a"},
    "exempt address": {"peer": "192.0.2.1"},
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_matching_and_keys(make_guard, sender, kind):
    guard = make_guard(
        *[Rule(f"r{n}", path="/<k>/*", rate=PLENTY, key=key) for n, key in enumerate(KEYS)],
        Rule("several", methods="GET, PUT", rate=f"{PLENTY}; 2,000,000/week"),
        Rule("shadow", rate=0, concurrency=1, shadow=True),
        trusted_proxies=["10.0.0.0/8"],
        exempt=["/static/*", "192.0.2.0/24"],
    )
    assert_flat(sender(guard, 200, **REQUESTS[kind]))


def test_ever_new_keys_and_paths(make_guard, sender):
    guard = make_guard(
        *[Rule(f"r{n}", path="/<k>", rate=PLENTY, key=key) for n, key in enumerate(KEYS)]
    )
    steps = itertools.cycle(
        [
            sender(guard, 200, f"/v{n}?k=v{n}", headers={"K": f"v{n}"}, peer=f"{n}::1")
            for n in range(3 * ROUNDS)
        ]
    )
    assert_flat(lambda: next(steps)())


@pytest.mark.parametrize("kind", ["plain", "odd", "bare"])
def test_labels_of_top_keys(make_guard, sender, clock, kind):
    keys = [*KEYS, lambda request: (request.path, b"\xff", None)]
    shown = {"path": "/<k>/*", "rate": 0, "show_keys": True}
    guard = make_guard(*[Rule(f"r{n}", key=key, **shown) for n, key in enumerate(reversed(keys))])
    send = sender(guard, 429, **REQUESTS[kind])
    assert_flat(lambda: (clock.advance(1800), send(), guard.stats()))


def looks(request):
    return request.method, request.path, request.client, str(dict(request.headers))


CALLABLES = {
    "sound": (looks, lambda request: PLENTY, lambda request: 0.5, lambda status: False),
    "unlimited": (looks, lambda request: None, lambda request: 1, bool),
    "raising": (broken, lambda request: PLENTY, broken, broken),
    "unusable": (lambda request: object(), lambda request: "junk", lambda request: "junk", bool),
}


@pytest.mark.parametrize("kind", CALLABLES)
def test_callables(make_guard, sender, kind):
    key, rate, cost, charge_when = CALLABLES[kind]
    guard = make_guard(
        Rule("plan", when=key, rate=rate),
        Rule("user", rate=PLENTY, key=key, cost=cost, charge_when=charge_when),
        exempt=[broken, lambda request: False],
    )
    assert_flat(sender(guard, 200))


def test_rate_that_fails_every_other_time(make_guard, sender):
    rates = itertools.cycle([PLENTY, "junk", "2,000,000/day", "junk"])
    assert_flat(sender(make_guard(Rule("plan", rate=lambda request: next(rates))), 200))


def test_adapter_inside_another(make_guard):
    guard, environ = make_guard(Rule("r", rate=PLENTY)), make_environ("/refuse")
    app = WSGIMiddleware(WSGIMiddleware(wsgi_view, guard), guard)

    def step():
        assert call_wsgi(app, dict(environ)).status == 503

    assert_flat(step)


ENDINGS = {"/": 200, "/stream": 200, "/write": 200, "/file": 200, "/500": 500, "/refuse": 503}
ENDINGS |= {"/masked": 503, "/refuse-late": 503, "/crash": KeyError, "/crash-late": KeyError}
WATCHING = {"concurrency": "auto", "concurrency_per_key": 1, "breaker": {"min_calls": 10**6}}


@pytest.mark.parametrize(
    "settings", [{}, WATCHING, {"deadline": 9}], ids=["unwatched", "watched", "deadline"]
)
@pytest.mark.parametrize("path", ENDINGS)
def test_endings(make_guard, sender, path, settings):
    assert_flat(sender(make_guard(Rule("r", rate=PLENTY, **settings)), ENDINGS[path], path))


@pytest.mark.parametrize("close", [True, False])
def test_stream_that_is_abandoned(make_guard, close):
    app = WSGIMiddleware(wsgi_view, make_guard(Rule("r", rate=PLENTY, breaker=True)))
    environ = make_environ("/stream")

    def step():
        body = app(dict(environ), lambda status, headers: None)
        assert next(iter(body)) == b"first"
        if close:
            body.close()

    assert_flat(step)


ANSWERS = {
    "ietf": {},
    "legacy": {"headers": "legacy"},
    "custom": {"on_refusal": lambda request, refusal: (429, {"A": refusal.retry_after}, "no")},
    "broken": {"on_refusal": broken, "headers": "none"},
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_refusal_for_tokens(make_guard, sender, answer):
    guard = make_guard(Rule("other", rate=PLENTY), Rule("r", rate="1/day"), **ANSWERS[answer])
    sender(guard, 200)()
    assert_flat(sender(guard, 429, headers={"Origin": "https://example.test"}))


@pytest.mark.parametrize(
    "settings", [{}, {"wait": "1ms"}, {"wait": 1, "queue": 0}], ids=["at once", "late", "no room"]
)
def test_refusal_for_a_slot(make_guard, sender, settings):
    guard = make_guard(Rule("r", rate=PLENTY, concurrency=1, **settings), clock=None)
    holder = WSGIMiddleware(wsgi_view, guard)(make_environ("/stream"), lambda *_: None)
    with closing(holder):
        assert_flat(sender(guard, 503))


def test_refusal_by_a_breaker(make_guard, sender):
    guard = make_guard(Rule("r", rate=PLENTY, breaker=True))
    guard.breaker("r").force("open")
    assert_flat(sender(guard, 503))


@pytest.mark.parametrize(("age", "status"), [(0, 200), (400, 503)])
def test_shedding(make_guard, sender, age, status):
    overload = Overload(300, key=["ip", lambda request: request.path], sampler=lambda: (0, 0))
    guard = make_guard(Rule("r", priority=lambda _: "low"), overload=overload, trusted_proxies=1)
    assert_flat(sender(guard, status, headers={"X-Request-Start": f"t={time.time() - age:.3f}"}))


def test_waiting_for_a_token(make_guard, sender, clock):
    send = sender(make_guard(Rule("r", rate="1/ms", wait=1)), 200)
    assert_flat(lambda: (send(), send(), clock.advance(1)))


def test_waiters_that_get_a_slot_leave_or_are_cancelled(make_guard, run):
    app = ASGIMiddleware(asgi_view, make_guard(Rule("r", rate=PLENTY, concurrency=1, wait=60)))
    scope = make_scope()

    async def crowd():
        connections = [Connection(), Connection({"type": "http.disconnect"}), Connection()]
        tasks = [asyncio.create_task(each.run(app, dict(scope))) for each in connections]
        cancelled = asyncio.create_task(call_asgi(app, dict(scope)))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([*tasks, cancelled])
        assert connections[2].response.status == 200

    assert_flat(lambda: run(crowd()))


@pytest.mark.parametrize(("rate", "status"), [(PLENTY, 200), (0, 429)])
def test_limits_of_a_view(make_guard, rate, status):
    app, extension = flask.Flask(__name__), FlaskGuard(make_guard(Rule("r", rate=PLENTY)))
    app.get("/")(extension.limit(rate, name="view", concurrency=1)(lambda: "served"))
    extension.init_app(app)
    environ = make_environ()

    def step():
        assert call_wsgi(app, dict(environ)).status == status

    assert_flat(step)


@pytest.mark.parametrize("key", ["téxt", b"bytes", 10**20, ("part", 1.5, None)], ids=ascii)
def test_limiter(make_guard, clock, run, key):
    limiter, cost = make_guard().limiter("l", "2/hour; 9/day"), 1.0

    def step():
        assert [limiter.allow(key), limiter.allow(key=key, cost=cost)] == [True, True]
        assert (limiter.allow(key), bool(limiter.check(key, cost))) == (False, False)
        with pytest.raises(RateLimited):
            limiter.acquire(key, wait=1)
        limiter.refund(key, cost)
        assert limiter.peek(key).remaining == 1
        assert run(limiter.acquire_async(key, wait=1))
        limiter.reset(key)
        for arguments in [(object(),), (key, -cost), (key, key, key)]:
            with pytest.raises((TypeError, ValueError)):
                limiter.allow(*arguments)
        clock.advance("1d")

    assert_flat(step)


@pytest.mark.parametrize("fallback", [None, lambda refusal, *args, **kwargs: "instead"])
def test_breaker_through_all_its_states(make_guard, clock, run, fallback):
    breaker = make_guard().breaker(
        "b", min_calls=1, slow=1, concurrency=2, ignore=OSError, fallback=fallback, on_change=broken
    )
    argument = object()

    @breaker
    def call(value, error=None):
        if error:
            raise error(value)
        return value

    later = breaker(lambda value: asyncio.sleep(0, value))

    def step():
        assert call(argument) is run(later(value=argument)) is argument
        with breaker.permit(), breaker.permit(), suppress(Overloaded):
            assert call(argument) == "instead"
        breaker.permit()  # and never used
        clock.advance("1h")
        for error in (OSError, KeyError):
            with pytest.raises(error):
                call(argument, error=error)
        assert breaker.state == "open"
        with suppress(Exception):
            call(argument)
        clock.advance("1h")
        assert (call(argument), call(argument), breaker.state) == (argument, argument, "closed")

    assert_flat(step)


def test_breaker_with_streams_cancellations_and_lost_calls(make_guard, clock):
    breaker = make_guard().breaker("b", min_calls=200)
    stream = breaker(lambda: (yield from "ab"))

    def step():
        assert list(stream()) == ["a", "b"]
        with suppress(KeyboardInterrupt), breaker.permit():
            clock.advance("1h")
            assert breaker.state == "closed"
            raise KeyboardInterrupt
        breaker.reset()

    assert_flat(step)


def test_upstreams_places(make_guard):
    upstreams = make_guard()._parts.registry.upstreams

    def step():
        assert upstreams.for_call("http://engine.test:80") in upstreams.placed()
        assert make_room(upstreams._attachment, "http://other.test:80")

    assert_flat(step)


def test_guards_that_are_made_and_closed(sender, state_dir, clock):
    rules = [Rule("r", path="/*", rate=PLENTY, key=looks, concurrency=1, breaker=True)]
    make = partial(Guard, "test", rules, max_keys=10, state_dir=state_dir, clock=clock)

    def step():
        with make(exempt=["/up", "::1"], trusted_proxies=["10.0.0.0/8"]) as guard:
            sender(guard, 200)()
            assert guard.limiter("l", PLENTY).allow()

    assert_flat(step)


def count_mappings():
    with open("/proc/self/maps") as maps:
        return sum("pyguard (deleted)" in line or "SYSV" in line for line in maps)


def test_shelves():
    control, numbers = ControlBlock(private_host(1)), itertools.count()

    def step():
        assert control.replace_manifest(control.read_manifest()[0], b"%d" % next(numbers))
        control.erase_old_manifests()
        assert is_at_rest(control.host, 1)

    assert_flat(step)


def test_tickets_and_segments_leave_no_mapping():
    def step():
        Attachment(private_host(1), None, True).refresh()
        segment = create_segment(b"login", os.geteuid())
        assert find_segment(segment.number, segment.size).read() == b"login"
        assert find_segment(segment.number, segment.size + 1) is None

    before = count_mappings()
    assert_flat(step)
    assert count_mappings() <= before


class NewHost:
    """Holds every request, for no time."""

    def holds_requests(self):
        return True

    def sleeps(self):
        yield 0


def test_requests_that_wait_for_zookeepers_first_answer(make_guard, sender):
    guard = make_guard(Rule("r", rate=PLENTY), Rule("none", path="/none", rate=0))
    guard._parts.attachment.first_sync, host = NewHost(), guard._parts.attachment.host
    admitted, refused = sender(guard, 200), sender(guard, 429, "/none")

    def step():
        admitted()
        refused()
        assert waiter.start_first_sync(host, 10**12, 10**12)
        waiter.give_up_first_sync(host)
        assert waiter.is_first_sync_over(host, 10**12)
        waiter.end_first_sync(host)

    assert_flat(step)


def test_checks_of_descriptors(tmp_path):
    (file := tmp_path / "file").write_bytes(b"x" * 20_000)

    def step():
        assert syscalls.identity(2)
        assert syscalls.identity(-1) is None
        assert len(syscalls.read_file(file)) == 20_000
        for unreadable in (tmp_path, "/dev/null/missing"):
            with pytest.raises(OSError, match="directory"):
                syscalls.read_file(unreadable)

    assert_flat(step)


def test_rules_that_are_published_again_and_again(make_guard, sender):
    guard = make_guard(Rule("r", rate=PLENTY))
    admitted, refused = sender(guard, 200), sender(guard, 429)

    def step():
        guard.publish('[[rules]]\nname = "new"\npath = "/*"\nrate = 0\nbreaker = true')
        refused()
        with pytest.raises(ConfigError):
            guard.publish('[[rules]]\nname = "new"')
        guard.publish(None)
        admitted()
        guard.stats()

    assert_flat(step)


def test_limiter_that_is_published_and_its_pickled_decision(make_guard):
    guard = make_guard()
    limiter = guard.limiter("l", PLENTY)

    def step():
        guard.publish('[[rules]]\nname = "l"\nrate = 0')
        assert not limiter.allow()
        guard.publish(None)
        assert pickle.loads(pickle.dumps(limiter.check()))

    assert_flat(step)


@pytest.mark.parametrize("is_down", [False, True])
def test_redis(make_guard, sender, redis_server, is_down):
    guard = make_guard(
        Rule("exact", rate=PLENTY),
        Rule("leased", rate="1,000,000/s", key="global"),
        Rule("drained", path="/drained", rate="1/day"),
        clock=None,
        redis=redis_server.url,
        redis_timeout=20,
    )
    sender(guard, 200, "/drained")()
    if is_down:
        redis_server.stop()
    admitted, refused = sender(guard, 200), sender(guard, 429, "/drained")
    limiter = guard.limiter("l", PLENTY)
    assert_flat(lambda: (admitted(), refused(), limiter.allow("key"), limiter.check("key")))


@pytest.mark.parametrize("fate", ["answered", "late", "not run", "lost"])
def test_debits(redis_server, fate):
    network = Network(redis_server.client)
    inexact, strict = network.host(PLENTY, exact=False), network.host(PLENTY, on_outage="deny")

    def step():
        network.is_slow = fate != "answered"
        assert inexact.allow("key")
        assert bool(strict.check("key")) != network.is_slow
        network.write_back(inexact)
        while network.waiting:
            network.deliver("answered" if fate == "late" else fate)

    assert_flat(step)


@pytest.mark.parametrize("has_redis", [False, pytest.param(True, marks=pytest.mark.servers)])
def test_semaphore(make_guard, request, has_redis):
    url = request.getfixturevalue("redis_server").url if has_redis else None
    engine = make_guard(clock=None, redis=url, redis_timeout=20).semaphore("engine", 2, per_key=1)

    async def enter(key, wait):
        with suppress(Overloaded):
            async with engine.slot(key, wait):
                pass

    def step():
        with engine.slot("held", wait=20):
            with pytest.raises(Overloaded), engine.slot("held", wait=0.0001):
                pass
            loop.run_until_complete(enter("held", 0))
            loop.run_until_complete(enter("free", 20))

    with closing(asyncio.new_event_loop()) as loop:
        assert_flat(step)


def test_windows_bans_and_named_keys(make_guard, sender, clock):
    settings = {"window": "calendar", "timezone": "Asia/Tokyo", "key": "header:K"}
    guard = make_guard(Rule("r", rate="9/day", per_key={"value": "1/minute"}, ban=9, **settings))
    served, refused = (sender(guard, status, headers=PLAIN) for status in (200, 429))

    def step():
        clock.advance(60)
        for send in served, refused, refused:
            send()

    assert_flat(step)


def test_buckets_of_a_rule(make_guard, run):
    buckets = make_guard(Rule("r", rate="2/day", key="header:K", ban="1h")).buckets("r")

    def step():
        assert buckets.charge("key", 99)
        assert not buckets.allow("key")
        assert not run(buckets.peek_async("key"))
        buckets.reset("key")
        assert buckets(key="key")(bool)(1)

    assert_flat(step)
