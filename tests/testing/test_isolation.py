"""Users' own suites, run as they run them, beside a server that has the same guard."""

import pytest

from pyguard import Guard
from tests.testing.conftest import SERVICE

FRESH = """
import pytest, service

@pytest.mark.parametrize("_", range(3))
def test_fresh(_):
    service.check_fresh()
"""


@pytest.fixture
def server():
    """It has one token left, which no suite may take, nor add to."""
    with Guard("shop", max_keys=1000) as guard:
        sms = guard.limiter("sms", "2/day")
        sms.allow()
        before = guard.stats()
        yield
        assert (guard.stats(), sms.peek().remaining) == (before, 1)


@pytest.mark.usefixtures("server")
def test_each_test_of_each_run_starts_afresh(run):
    run("-m pytest", test_shop=FRESH)
    run("-m pytest", conftest="import service")


@pytest.mark.usefixtures("server")
def test_guards_that_tests_make_and_start_are_fresh_too(run):
    suite = """
        import subprocess, sys, pytest
        from pyguard import Guard

        SPEND = "import service\\nwhile True: input(); print(service.spend(service.sms))"

        @pytest.fixture(scope="module")
        def child():
            command, pipe = [sys.executable, "-u", "-c", SPEND], subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as child:
                yield child

        @pytest.mark.parametrize("_", range(2))
        def test_child(child, _):
            child.stdin.write(b"\\n")
            assert child.stdout.readline() == b"2\\n"

        @pytest.mark.parametrize("size", [10, 20])
        def test_made_here(size):
            for expected in (True, False):
                with Guard("other", max_keys=size) as guard:
                    assert guard.limiter("once", "1/day").allow() is expected
    """
    run("-m pytest", test_shop=suite)


@pytest.mark.usefixtures("server")
def test_services_own_state_dir_is_not_touched(run, state_dir, redis_server):
    place = f"state_dir={str(state_dir)!r}, redis={redis_server.url!r}, max_keys=1000"
    run("-m pytest", service=SERVICE.replace("max_keys=1000", place), test_shop=FRESH)
    assert not redis_server.client.keys()


def test_state_dir_that_is_not_temporary_is_never_made(run):
    suite = """
        import pytest
        from pyguard import Guard

        @pytest.mark.parametrize("_", range(2))
        def test_fresh_hosts(_):
            hosts = [Guard("shop", state_dir=f"/proc/none/{name}", max_keys=10) for name in "aab"]
            assert [host.limiter("once", "1/day").allow() for host in hosts] == [True, False, True]
    """
    run("-m pytest", test_shop=suite)


def test_basetemp_is_the_tests_own_wherever_it_is(run):
    suite = """
        from pyguard import Guard

        def test_own(tmp_path, monkeypatch):
            monkeypatch.setattr("pyguard.testing._sandbox._TEMPORARY", ())
            Guard("shop", state_dir=tmp_path, max_keys=10)
            assert list(tmp_path.iterdir())
    """
    run("-m pytest --basetemp elsewhere", test_shop=suite)


def test_state_that_was_given_a_place_is_left_alone(run, redis_server, monkeypatch):
    suite = """
        import pytest, service
        from pyguard import Guard

        @pytest.fixture(scope="module")
        def hosts(tmp_path_factory):
            first = Guard("fleet", state_dir=tmp_path_factory.mktemp("a"), redis_timeout=20)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PYGUARD_STATE_DIR", str(tmp_path_factory.mktemp("b")))
                return first, Guard("fleet", redis_timeout=20)

        @pytest.mark.parametrize("served", [2, 0])
        def test_fleet(hosts, served):
            limiters = [host.limiter("sms", "2/day") for host in hosts]
            assert sum(map(service.spend, limiters)) == served
            assert hosts[0].stats()["limiters"]["sms"]["served"] == 2
    """
    monkeypatch.setenv("PYGUARD_REDIS", redis_server.url)
    run("-m pytest", test_fleet=suite, test_shop=FRESH)
    assert {key.split(b":")[2] for key in redis_server.client.scan_iter()} == {b"fleet"}


def test_guard_made_with_a_cleared_environment_is_still_isolated(run, redis_server):
    suite = f"""
        import os, pytest
        from unittest import mock
        from pyguard import Guard

        @pytest.mark.parametrize("_", range(2))
        def test_fresh(_, monkeypatch, tmp_path_factory):
            scratch = str(tmp_path_factory.getbasetemp())
            monkeypatch.setattr("pyguard._state.directory.scratch_directory", lambda: scratch)
            with mock.patch.dict(os.environ, PYGUARD_REDIS="{redis_server.url}", clear=True):
                assert Guard("shop", max_keys=10).limiter("once", "1/day").allow()
    """
    run("-m pytest", test_shop=suite)
    assert not redis_server.client.keys()


def test_runner_that_forks_for_each_test_does_not_fill_the_disk(run):
    runner = """
        import glob, multiprocessing, os, unittest, pyguard
        pyguard.testing.isolate()
        import service

        for _ in range(4):
            test = unittest.FunctionTestCase(service.check_fresh)
            child = multiprocessing.get_context("fork").Process(target=test.run)
            child.start()
            child.join()
        print(len(glob.glob(f"{os.environ['PYGUARD_STATE_DIR']}/*/*.pyguard")))
    """
    assert run("runner.py", runner=runner).splitlines()[0] == "1"


def test_process_that_a_test_starts_ignores_its_servers(run):
    suite = """
        import subprocess, sys

        def test_child():
            command = [sys.executable, "-c", "import fleet; fleet.make()"]
            assert b"redis= is ignored" in subprocess.run(command, capture_output=True).stderr
    """
    run("-m pytest", fleet=FLEET, test_shop=suite)


def test_marker_keeps_state(run):
    suite = """
        import pytest, service
        pytestmark = pytest.mark.pyguard_keep_state

        @pytest.mark.parametrize("served", [2, 0])
        def test_kept(served):
            assert service.spend(service.sms) == served
    """
    run("-m pytest --strict-markers", test_shop=suite)


def test_plugin_can_be_turned_off(run, state_dir):
    assert "2 failed, 1 passed" in run("-m pytest -p no:pyguard", passes=False, test_shop=FRESH)
    assert list(state_dir.iterdir())


def test_guard_made_before_the_plugin_is_reported(run):
    output = run("-m pytest -p service", test_nothing="def test_nothing(): pass")
    assert "guard 'shop' was made before pyguard's plugin loaded" in output


def test_suite_with_no_guard_pays_for_nothing(run):
    suite = """
        import os, sys

        def test_untouched():
            assert not {"redis", "kazoo", "psutil", "werkzeug"} & set(sys.modules)
            assert not os.path.exists(os.environ["PYGUARD_STATE_DIR"])
    """
    run("-m pytest", test_other=suite)


SETTINGS = """
import sys, pyguard
if sys.argv[1:2] == ["test"]: pyguard.testing.isolate()
from service import guard as PYGUARD
"""

DJANGO_SUITE = """
import os, service
from django.test import SimpleTestCase
from settings import together

class First(SimpleTestCase):
    def test_a(self):
        together.wait(60)
        service.check_fresh()
        together.wait(60)

    test_b = test_a

class Second(First):
    pass
"""


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("processes", [1, 2])
def test_one_line_isolates_a_django_suite(run, processes):
    barrier = f"import multiprocessing; together = multiprocessing.Barrier({processes})"
    command = f"-m django test --settings settings --parallel {processes}"
    for _ in range(2):
        assert "Ran 4 tests" in run(command, settings=SETTINGS + barrier, test_shop=DJANGO_SUITE)


@pytest.mark.parametrize("state_dir_given", [None, "state"])
def test_isolating_too_late_is_an_error(run, state_dir_given):
    service = SERVICE.replace("max_keys=1000", f"state_dir={state_dir_given!r}, max_keys=1000")
    late = "import service, pyguard; pyguard.testing.isolate()"
    assert 'guard "shop" exists already' in run("late.py", passes=False, service=service, late=late)


FLEET = """
from pyguard import Guard

def make():
    Guard("shop", max_keys=10, redis="redis://127.0.0.1:1", zookeeper="127.0.0.1:1")
"""


@pytest.mark.parametrize("options", ["", "-W error"])
def test_plugin_says_once_which_stores_it_ignores(run, options):
    suite = FLEET + "make()\ndef test_it(): make()"
    output = run(f"-m pytest {options}", test_shop=suite)
    assert output.count('guard "shop": redis= is ignored') == 1
    assert output.count('guard "shop": zookeeper= is ignored') == 1


def test_isolate_says_which_stores_it_ignores(run):
    script = FLEET + "import pyguard; pyguard.testing.isolate(); make()"
    assert 'guard "shop": redis= is ignored' in run("script.py", script=script)
