"""A semaphore's settings, from each of their sources, and where it is reported."""

import os
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
from prometheus_client import CollectorRegistry

from pyguard import ConfigError, Guard, Overloaded, Semaphore
from pyguard.metrics import GuardCollector
from pyguard.testing._renewal import renew
from tests.cli.conftest import cli
from tests.guard.test_pickling import elsewhere
from tests.semaphore.holding import Waiter, await_waiters, figures, hold, is_free
from tests.support.released import RELEASED, ReleasedWorker
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

__all__ = ["cli"]

PUBLISHED = "[semaphores.engine]\n{}"


@pytest.fixture
def guard(make_guard):
    return make_guard(clock=None)


def test_settings_are_given_once_and_elsewhere_the_name_is_enough(guard):
    early = guard.semaphore("engine")
    with pytest.raises(ConfigError, match='semaphore "engine": has neither limit nor per_key'):
        hold(early)
    assert guard.semaphore("engine", per_key=1) is early
    assert isinstance(early, Semaphore)
    with hold(guard.semaphore("engine", 2), "a"):
        assert [is_free(early, key) for key in "ab"] == [False, True]
    with pytest.raises(ConfigError, match="limit differs"):
        guard.semaphore("engine", 3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": ""}, "name"),
        ({"limit": -1}, "limit"),
        ({"limit": True}, "limit"),
        ({"limit": 10**7}, "limit"),
        ({"per_key": 0}, "per_key"),
        ({"per_key": "2"}, "per_key"),
    ],
)
def test_bad_setting_is_named(guard, settings, cause):
    with pytest.raises(ConfigError, match=f"semaphore .*: {cause}"):
        guard.semaphore(**{"name": "engine"} | settings)


def test_wait_and_key_are_checked(guard):
    engine = guard.semaphore("engine", 1)
    hold(engine, wait=timedelta(hours=24)).close()
    for wait in (-1, "soon", "25h"):
        with pytest.raises(ConfigError, match='semaphore "engine": wait'):
            engine.slot(wait=wait)
    with pytest.raises(TypeError, match="a key must be"):
        engine.slot(object())


def test_file_defines_a_semaphore(tmp_path, cli):
    (path := tmp_path / "guard.toml").write_text(
        'name = "test"\n' + PUBLISHED.format("Limit = 2\nper-key = 1")
    )
    assert "Semaphores: 1." in cli("check", path).out
    with Guard.from_file(path) as guard:
        assert (figures(guard)["limit"], figures(guard)["per_key"]) == (2, 1)
        with hold(engine := guard.semaphore("engine"), "a", "b"):
            assert not is_free(engine)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PUBLISHED.format("limt = 1"), "limit"),
        (PUBLISHED.format("limt = false"), "limit"),
        (PUBLISHED.format("limit = 1.5"), "whole number"),
        ("semaphores = 1", r"\[semaphores.NAME\]"),
    ],
)
def test_bad_published_table_is_rejected(guard, text, message):
    with pytest.raises(ConfigError, match=message):
        guard.publish(text)


def test_published_limit_applies_to_waiters_and_takes_no_slot_back(make):
    guard, engine = make(1)
    with hold(engine):
        waiter = Waiter(engine)
        await_waiters(guard, 1)
        guard.publish(PUBLISHED.format("limit = 2"))
        waiter.served()
        guard.publish(PUBLISHED.format("limit = 0"))
        assert (figures(guard)["in_use"], figures(guard)["limit"]) == (2, 0)
        waiter.end()
    assert not is_free(engine)
    guard.publish(None)
    assert is_free(engine)


def test_published_per_key_counts_earlier_holders_and_false_lifts_a_setting(make):
    guard, engine = make(2)
    with hold(engine, "a"):
        guard.publish(PUBLISHED.format("per_key = 1"))
        assert [is_free(engine, key) for key in "ab"] == [False, True]
        guard.publish(PUBLISHED.format("limit = false"))
        hold(engine, *"aaa").close()


@pytest.mark.servers
def test_published_limit_reaches_other_hosts(join, redis_server):
    (guard, _), (_, engine) = join(redis_server.url, 1), join(redis_server.url, 1)
    assert guard.publish(PUBLISHED.format("limit = 0"))
    wait_until(lambda: not is_free(engine))


@pytest.mark.servers
def test_worker_of_the_last_release_accepts_what_is_published_and_described(guard, state_dir):
    guard.semaphore("engine", 1)
    guard.publish(PUBLISHED.format("limit = 2") + '\n[[rules]]\nname = "r"\nrate = "1/day"')
    with ReleasedWorker() as old:
        old.run(f"guard = Guard('test', state_dir={str(state_dir)!r}, max_keys=1000)")
        assert old.eval("[rule.name for rule in guard.rules]") == ["r"]
    assert figures(guard)["limit"] == 2


def test_command_shows_and_changes_it(guard, cli, tmp_path):
    with hold(engine := guard.semaphore("engine", 1, per_key=3)):
        assert not is_free(engine)
        waiter = Waiter(engine)
        await_waiters(guard, 1)
        row = ["engine", "1", "1", "1/1,", "1", "waiting", "3"]
        assert cli("status").row("engine") == row
        assert "1/1," in cli("top", "-n", 1, "-i", 0.05).row("engine")
        (path := tmp_path / "live.toml").write_text(PUBLISHED.format("limit = 2"))
        assert cli("rules", "push", path).status == 0
        waiter.served().end()
    assert cli("status", "--json").json["semaphores"]["engine"]["limit"] == 2
    assert cli("rules", "show").row("engine") == ["engine", "published", "limit=2"]


def test_metrics_show_it(guard):
    (registry := CollectorRegistry()).register(GuardCollector(guard))

    def sample(metric, **labels):
        return registry.get_sample_value(f"pyguard_{metric}", {"guard": "test", **labels})

    with hold(guard.semaphore("engine", 2)):
        assert sample("slots_in_use", kind="semaphore", name="engine") == 1
    assert sample("slots_limit", kind="semaphore", name="engine") == 2
    assert sample("semaphore_decisions_total", semaphore="engine", outcome="served") == 1
    assert sample("semaphore_waiters", semaphore="engine") == 0


def test_pickled_semaphore_shares_its_slots(make):
    _, engine = make(1)
    assert pickle.loads(pickle.dumps(engine)) is engine
    with hold(engine):
        before = "from tests.semaphore.holding import is_free"
        assert elsewhere(pickle.dumps(engine), "is_free(load())", before=before) == (False, "")


def test_disabled_guard_refuses_nothing(make_guard):
    guard = make_guard(enabled=False)
    hold(guard.semaphore("engine", 0), "a", "b").close()
    hold(guard.semaphore("unset")).close()


def test_slots_that_a_test_left_are_freed_for_the_next(guard):
    engine = guard.semaphore("engine", 1)
    left = hold(engine)
    renew(engine._attachment.host)
    with hold(engine):
        assert not is_free(engine)
    left.close()
    assert figures(guard)["in_use"] == 0


def test_refusal_that_escapes_a_view_is_a_503(serve):
    client = serve()
    with pytest.raises(Overloaded) as refusal:
        hold(client.guard.semaphore("engine", 0))
    response = client.get(outcome=refusal.value)
    assert (response.status, "retry-after" in response.headers) == (503, True)


def test_command_of_the_last_release_works_beside_it(make_guard):
    guard = make_guard(clock=None, semaphores={"engine": {"limit": 1}})
    guard.publish(PUBLISHED.format("limit = 2") + '\n[[rules]]\nname = "r"\nrate = "1/day"')
    with hold(engine := guard.semaphore("engine"), "a", "b"):
        for words in ("status", "status --json", "rules show", "explain GET /", "reset r 10.0.0.1"):
            done = subprocess.run(
                [sys.executable, RELEASED / "bin" / "pyguard", *words.split()],
                env=os.environ | {"PYTHONPATH": str(RELEASED)},
                capture_output=True,
                text=True,
                timeout=TIMEOUT,
            )
            assert (done.returncode, done.stderr) == (0, ""), words
        assert not is_free(engine)
