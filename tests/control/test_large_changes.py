"""A request compiles a small change to the rules itself, and leaves a large one to a thread."""

import os
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from pyguard import Guard, Overload, Rule
from pyguard._rules import pacing, registry
from pyguard.config import published
from tests.control.test_changes import site
from tests.control.test_publish import rule, served
from tests.support.clients import WSGIClient
from tests.support.processes import ROOT, fork_without_hooks, run_python
from tests.support.servers import TIMEOUT
from tests.support.waiting import wait_until

MANY = "".join(rule(f"r{number}", more=f'path = "/{number}"') for number in range(100))
CLOSED = rule("closed", "0/day")


@pytest.fixture
def work(monkeypatch):
    """Lists the rules that this thread parses or compiles. Other threads wait for ``go``."""
    own, work = threading.get_ident(), SimpleNamespace(done=[], go=threading.Event())
    work.has_begun = threading.Event()

    def spy(function):
        def call(*args):
            if threading.get_ident() == own:
                work.done.append(function.__name__)
            else:
                work.has_begun.set()
                work.go.wait(TIMEOUT)
            return function(*args)

        return call

    monkeypatch.setattr(published, "changed", spy(published.changed))
    monkeypatch.setattr(registry, "compile_rule", spy(registry.compile_rule))
    yield work
    work.go.set()


@pytest.fixture
def publish(make_guard, work):
    """Publishes as another worker, whose work is not counted."""
    other = make_guard()
    return lambda text: (other.publish(text), work.done.clear())


def threads():
    return set(os.listdir("/proc/self/task"))


def test_large_change_is_compiled_by_a_thread_that_then_ends(make_guard, publish, work):
    guard, before = make_guard(), threads()
    publish(CLOSED + MANY)
    assert (served(guard), work.done) == (20, [])
    work.go.set()
    wait_until(lambda: threads() <= before)
    assert (served(guard), work.done) == (0, [])


@pytest.mark.parametrize("others", ["", MANY], ids=["alone", "among many"])
def test_small_change_applies_to_the_next_request(make_guard, publish, work, others):
    publish(others + rule("closed", "99/day"))
    guard = make_guard()
    publish(others + CLOSED)
    assert (served(guard), work.done) == (0, ["changed", "compile_rule"])


def test_small_change_among_hundreds_of_rules_is_left_to_a_thread(make_guard, publish, work):
    guard = make_guard(*(Rule(f"r{number}", rate="99/day") for number in range(300)))
    publish(CLOSED)
    assert (served(guard), work.done) == (20, [])
    work.go.set()
    wait_until(lambda: len(guard._parts.registry.published.rules) == 301)


def test_unchanged_view_rule_is_not_compiled_again(make_guard, publish, work):
    guard = make_guard()
    count = site(guard, name="search")
    guard.publish(rule("search", "2/day"))
    publish(rule("search", "2/day") + rule("b", more='path = "/b"'))
    assert (count("/search"), work.done) == (2, ["changed", "compile_rule"])


def test_table_that_only_equals_the_last_is_compiled_again(make_guard):
    guard = make_guard(Rule("a", concurrency=1, wait=1))
    for text, queue in ("0", 0), ("false", None):
        guard.publish(f'[[rules]]\nname = "a"\nqueue = {text}')
        assert guard.rules[0].queue == queue


def test_forced_breaker_holds_while_rules_are_being_compiled(make_guard, publish, work):
    client, operator = WSGIClient(make_guard(Rule("a", breaker=True))), make_guard()
    publish(MANY)
    assert client.get().status == 200
    assert work.has_begun.wait(TIMEOUT)
    operator.breaker("a").force("open")
    assert client.get().status == 503


def test_change_that_comes_during_a_compile_needs_no_further_request(make_guard, publish, work):
    guard = make_guard()
    for text in MANY, CLOSED:
        publish(text)
        served(guard)
        assert work.has_begun.wait(TIMEOUT)
    work.go.set()
    wait_until(lambda: len(guard._parts.registry.published.rules) == 1)
    assert served(guard) == 0


def test_rules_and_stats_show_a_large_change_at_once(make_guard):
    first, second = make_guard(), make_guard()
    make_guard().publish(MANY)
    assert len(first.rules) == len(second.stats()["rules"]) == 100


def test_publish_applies_a_large_change_before_it_returns(make_guard, work):
    guard = make_guard()
    guard.publish(CLOSED + MANY)
    assert served(guard) == 0


@pytest.mark.parametrize(
    "where", ["no thread starts", "thread dies", "uWSGI without threads", "uWSGI's parent"]
)
def test_request_compiles_where_no_thread_can(make_guard, publish, monkeypatch, where):
    guard = make_guard()
    publish(CLOSED + MANY)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    if where == "no thread starts":
        monkeypatch.setattr(pacing, "start_os_thread", refuse)
    elif where == "thread dies":
        monkeypatch.setattr(pacing, "start_os_thread", lambda _: None)
        monkeypatch.setattr(pacing, "_START_SECONDS", 0)
    elif where == "uWSGI without threads":
        monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(has_threads=False))
    else:
        monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(masterpid=os.getpid))
    assert served(guard) == 0


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("fork", [os.fork, fork_without_hooks])
def test_forked_worker_starts_with_the_rules(
    make_guard, publish, work, workers, fork, is_compiling
):
    parent = make_guard()
    publish(CLOSED + MANY)
    if is_compiling:
        served(parent)
        assert work.has_begun.wait(TIMEOUT)

    def first_requests():
        work.done.clear()
        return served(parent), bool(work.done)

    # A server that runs no fork hooks leaves the work to the first request.
    assert workers.run(first_requests, fork=fork) == (0, fork is fork_without_hooks)


def test_large_change_applies_under_gevent(state_dir):
    result = run_python(f"""
        import gevent.monkey; gevent.monkey.patch_all()
        from pyguard import Guard
        from tests.support.clients import WSGIClient
        worker, other = (Guard("test", state_dir={str(state_dir)!r}, max_keys=100) for _ in "12")
        other.publish({CLOSED + MANY!r})
        while WSGIClient(worker).get().status == 200:  # it never yields to another greenlet
            pass
        other.publish(None)
        print(len(worker.rules))
    """)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
    assert "Traceback" not in result.stderr


def test_large_change_applies_under_gevent_with_no_descriptor_left(state_dir):
    result = run_python(f"""
        import gevent.monkey; gevent.monkey.patch_all()
        import contextlib, os, resource
        from pyguard import Guard
        from tests.support.clients import WSGIClient
        worker, other = (Guard("test", state_dir={str(state_dir)!r}, max_keys=100) for _ in "12")
        other.publish({MANY!r})
        client = WSGIClient(worker)
        client.get(), worker.rules  # gevent imports what a thread needs
        other.publish({CLOSED!r})
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(1)
        print(client.get().status)
    """)
    assert (result.returncode, result.stdout) == (0, "429\n"), result.stderr


def test_compiling_thread_imports_nothing(state_dir):
    """A child forked during the import would wait for ever for that module's lock."""
    text = MANY + rule("cookies", more='key = "Cookie:id"')
    with Guard("test", state_dir=state_dir, max_keys=100) as other:
        code = f"""
            import sys, threading
            from pyguard import Guard
            worker, in_thread = Guard("test", state_dir={str(state_dir)!r}, max_keys=100), []
            limiter, own = worker.limiter("any", "1000000/second"), threading.get_ident()

            def note(event, arguments):
                if event == "import" and threading.get_ident() != own:
                    in_thread.append(arguments[0])

            sys.addaudithook(note)
            print("werkzeug" in sys.modules, flush=True)
            while len(worker._parts.registry.published.rules) < 100:
                limiter.peek("key")
            print(in_thread)
        """
        command = [sys.executable, "-c", textwrap.dedent(code)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as worker:
            try:
                assert worker.stdout.readline() == "False\n"
                other.publish(text)
                assert worker.communicate(timeout=TIMEOUT)[0] == "[]\n"
            finally:
                worker.kill()


def test_correction_of_a_large_ignored_change_is_left_to_a_thread(make_guard, work):
    other = make_guard(overload=Overload(max_wait=None))
    many = CLOSED + "".join(rule(f"r{each}", more=f'path = "/{each}"') for each in range(300))
    other.publish(many + rule("last", more="adaptive = true"))
    guard = make_guard()
    assert guard.rules == ()
    other.publish(many + rule("last"))
    work.done.clear()
    assert (served(guard), work.done) == (20, [])
    work.go.set()
    wait_until(lambda: served(guard) == 0)


def test_reset_withdraws_a_large_change_before_the_next_request(make_guard, work):
    guard = make_guard()
    guard.publish(CLOSED + MANY)
    guard.reset()
    assert served(guard) == 20


def test_guard_can_be_closed_while_rules_are_being_compiled(make_guard, publish, work, caplog):
    guard, before = make_guard(), threads()
    publish(CLOSED + MANY)
    served(guard)
    assert work.has_begun.wait(TIMEOUT)
    guard.close()
    work.go.set()
    wait_until(lambda: threads() <= before)
    assert served(guard) == 20
    assert "ERROR" not in caplog.text
