"""Settings, decisions, guards, limiters and breakers can be sent to other processes."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from operator import methodcaller

import cloudpickle
import pytest
from kazoo.security import make_digest_acl

from pyguard import BreakerOpen, ConfigError, Guard, Overload, RateLimited, Rule
from pyguard import _pickling as pickling
from tests.support.redis import RedisServer
from tests.support.servers import ROOT, TIMEOUT
from tests.support.waiting import wait_until

RULE = Rule("login", path=["/login"], methods="POST", rate="5/minute", breaker={"min_calls": 3})
COPIERS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def elsewhere(data, expression, *, before=""):
    """Evaluate in a new interpreter, where ``load()`` unpickles the data. Also returns the log."""
    script = f"""
import os, pickle, sys, pyguard
data = sys.stdin.buffer.read()
load = lambda: pickle.loads(data)
{before}
sys.stdout.buffer.write(pickle.dumps({expression}))
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input=data, capture_output=True, cwd=ROOT, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout), done.stderr.decode()


@pytest.fixture
def guard(make_guard):
    return make_guard(RULE, clock=None, exempt=["/healthz"], trusted_proxies=["10.0.0.0/8"])


@pytest.mark.parametrize("again", COPIERS)
def test_settings_decisions_and_refusals_survive_copying(guard, again):
    from_iterator = Rule("all", path=iter(["/a", "/b"]), rate="1/hour")
    for settings in (RULE, from_iterator, Overload(0.25, cpu=None)):
        assert again(settings) == settings
    assert list(again(from_iterator).path) == ["/a", "/b"]
    sms = guard.limiter("sms", "1/hour")
    for decision in (sms.check(), sms.check(), sms.check(cost=2)):
        assert repr(again(decision)) == repr(decision)
    with pytest.raises(RateLimited) as raised:
        sms.acquire()
    refusal = again(raised.value)
    assert (type(refusal), refusal.args) == (RateLimited, raised.value.args)
    assert (refusal.name, refusal.retry_after) == ("sms", raised.value.retry_after)


@pytest.mark.parametrize("again", COPIERS)
def test_in_its_own_process_a_guard_is_itself_even_on_a_fake_clock(make_guard, again):
    _twin, guard = make_guard(), make_guard()
    engine, sms = guard.breaker("engine"), guard.limiter("sms", "1/hour")
    assert again(guard) is guard
    assert again(engine) is engine
    assert [again(sms).allow(), sms.allow()] == [True, False]


def test_settings_that_were_given_as_iterators_survive_pickling():
    for make in (partial(Rule, "r", rate="1/s"), partial(Overload, 1)):
        assert pickle.loads(pickle.dumps(make(key=iter(["ip"])))) == make(key=["ip"])


def test_spawned_workers_share_a_limiter_and_a_breaker(guard):
    sms, engine = guard.limiter("sms", "3/hour", burst=2), guard.breaker("engine")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert sum(pool.map(methodcaller("allow"), [sms] * 6)) == 2
        assert pool.submit(engine.force, "open").result()
        assert pool.submit(getattr, guard, "rules").result() == (RULE,)
        assert pool.submit(guard.breaker, "engine").result() is engine
    assert (sms.allow(), engine.state) == (False, "open")


def test_breaker_arrives_with_each_kind_of_setting(guard):
    settings = {"window": "1m", "recovery": 50, "slow": 0.5, "failure_rate": 0.25, "min_calls": 3}
    engine = guard.breaker("engine", **settings, ignore=KeyError, fallback=plain, concurrency=2)
    before = guard._parts.manifest.read()
    assert elsewhere(pickle.dumps(engine), "load()._given")[0] == engine._given
    assert guard._parts.manifest.read() == before


def test_state_is_found_where_the_environment_names_another_directory(guard, monkeypatch, tmp_path):
    data = pickle.dumps(sms := guard.limiter("sms", "1/hour"))
    monkeypatch.setenv("PYGUARD_STATE_DIR", str(tmp_path / "other"))
    assert [elsewhere(data, "load().allow()")[0], sms.allow()] == [True, False]


def test_parts_travel_without_the_guards_callables_and_leave_its_description(make_guard):
    rule = Rule("all", rate=lambda request: "1/hour")
    guard = make_guard(rule, clock=None, exempt=[lambda request: False], on_refusal=lambda *_: None)
    parts = guard.limiter("sms", "1/hour"), guard.breaker("engine", concurrency=1)
    before = guard._parts.manifest.read()
    assert elsewhere(pickle.dumps(parts), "load()[0].allow()")[0]
    assert guard._parts.manifest.read() == before


def plain():
    return "called"


async def coroutine():
    return "called"


def generator():
    yield "called"


@pytest.mark.parametrize(
    ("function", "call"),
    [(plain, "f()"), (coroutine, "__import__('asyncio').run(f())"), (generator, "next(f())")],
)
def test_cloudpickled_function_keeps_its_breaker(guard, function, call):
    engine = guard.breaker("engine", on_change=lambda *_: None)
    data = cloudpickle.dumps(engine(function))
    before = "load(); f = load()"
    assert elsewhere(data, call, before=before)[0] == "called"
    engine.force("open")
    before += f"\ntry: {call}\nexcept Exception as error: refusal = error"
    assert type(elsewhere(data, "refusal", before=before)[0]) is BreakerOpen


def test_function_of_a_module_is_pickled_by_its_name(guard, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "plain", guard.breaker("engine")(plain))
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert pickle.loads(dumps(plain)) is plain


def test_many_pickles_of_many_senders_make_one_guard(make_guard):
    senders = [make_guard(RULE, clock=None) for _ in range(5)]
    data = pickle.dumps([(each, each.limiter("sms", "1/hour")) for each in senders])
    count = "sum(isinstance(each, pyguard.Guard) for each in gc.get_objects())"
    assert elsewhere(data, count, before="import gc; kept = [load() for _ in range(20)]")[0] == 1


def test_process_uses_the_guard_that_its_own_code_made(make_guard):
    data = pickle.dumps(make_guard(clock=None))
    before = "own = pyguard.Guard('test', max_keys=1000)"
    assert elsewhere(data, "load() is own", before=before)[0]


def test_fake_clock_cannot_leave_its_process(make_guard):
    before = "try: load()\nexcept Exception as error: raised = error"
    raised, _ = elsewhere(pickle.dumps(make_guard()), "raised", before=before)
    assert isinstance(raised, ConfigError)
    assert "FakeClock" in str(raised)


@pytest.mark.parametrize(
    "stores",
    [
        {"redis": "redis://:hunter2@127.0.0.1:1"},
        {"redis": "redis+sentinel://127.0.0.1:1/main?sentinel_password=hunter2"},
        {"redis": "rediss://127.0.0.1:1?ssl_password=hunter2"},
        {"zookeeper": "shop:hunter2@127.0.0.1:1"},
    ],
)
def test_no_password_is_pickled(make_guard, stores):
    guard = make_guard(clock=None, **stores)
    data = pickle.dumps((guard, guard.limiter("sms", "1/hour"), guard.breaker("engine")))
    assert b"hunter2" not in data


def test_no_digest_of_a_password_is_pickled(make_guard):
    acl = make_digest_acl("shop", "hunter2", all=True)
    options = {"hosts": "shop:hunter2@127.0.0.1:1", "default_acl": [acl]}
    data = pickle.dumps(make_guard(clock=None, zookeeper=options))
    assert acl.id.id.encode() not in data
    is_kept, logged = elsewhere(data, "pickle.loads(pickle.dumps(load())) is load()")
    assert is_kept
    assert logged.count("PYGUARD_ZOOKEEPER") == 1


def test_login_comes_from_the_hosts_workers_or_the_loading_process(make_guard, tmp_path):
    with RedisServer("requirepass hunter2", password="hunter2") as server:
        url = server.url.replace("//", "//:hunter2@")
        options = {"redis": url, "redis_timeout": 20, "max_keys": 1000}
        guard = make_guard(clock=None, **options)
        data = pickle.dumps(guard.limiter("sms", "9/hour"))
        assert elsewhere(data, "load().allow()") == (True, "")
        guard.close()
        for before in (
            f"os.environ['PYGUARD_REDIS'] = {url!r}",
            f"own = pyguard.Guard('test', **{options})",
        ):
            assert elsewhere(data, "load().allow()", before=before) == (True, "")
        with Guard("test", state_dir=tmp_path / "far", **options) as far:
            assert far.limiter("sms", "9/hour").peek().remaining == 6

        allowed, logged = elsewhere(data, "load().allow()")
        assert allowed
        assert "PYGUARD_REDIS" in logged
        assert make_guard(clock=None, **options).stats()["redis"]["outages"] == 0


def test_guard_opened_for_a_limiter_leaves_background_work_to_the_service(make_guard):
    samples = []
    guard = make_guard(clock=None, overload=Overload(None, sampler=lambda: samples.append(0)))
    data = pickle.dumps(guard.limiter("sms", "9/hour"))
    guard.close()
    task = pickle.loads(data)
    assert task.allow()
    with closing(pickling._cache.pop()) as stand_in:
        wait_until(lambda: stand_in.snapshot()["overload"]["memory"])  # it has been elected
        samples.clear()
        overload = Overload(None, sampler=lambda: samples.append(0))
        make_guard(clock=None, overload=overload).stats()
        wait_until(lambda: samples)
