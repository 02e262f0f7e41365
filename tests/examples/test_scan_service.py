import re
import signal
from types import SimpleNamespace

import pytest

from tests.examples.demos import running_demo, survivors
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("demo")
    with running_demo("demo", scratch) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    names = ["noisy", "full", "failing", "hung", "jobs", "guesser"]
    scenes = dict(zip(names, re.split(r"\n\d\. ", output)[1:], strict=True))
    return SimpleNamespace(output=output, scratch=scratch, **scenes)


def statuses(scene):
    return [int(status) for status in re.findall(r"scan: (\d+) after", scene)]


def test_noisy_device_gets_its_burst_and_quiet_one_is_served(demo):
    assert "noisy device: 20 x 200, 80 x 429 " in demo.noisy
    assert "quiet device: 5 x 200\n" in demo.noisy
    assert re.search(r"Retry-After: \d+\n", demo.noisy)


def test_full_scans_take_turns_while_realtime_scans_are_served(demo):
    found = statuses(demo.full)
    assert found.count(200) >= 4
    assert found.count(200) + found.count(503) == 6
    assert "in the engine at once: 2\n" in demo.full
    assert re.search(r"meanwhile: \d+ x 200, median", demo.full)


def test_breaker_opens_probes_and_closes(demo):
    changes = re.findall(r"breaker engine: \w+ -> (\w+)", demo.failing)
    assert re.fullmatch("open (half_open open )+half_open closed", " ".join(changes))
    *failures, first_probe, second_probe = statuses(demo.failing)
    assert (set(failures), first_probe, second_probe) == ({502}, 200, 200)
    # On a busy machine, the time for a probe can come before all ten have been sent.
    refused, reached = map(int, re.search(r"(\d+) x 503; (\d+) reached", demo.failing).groups())
    assert refused + reached == 10
    assert reached < changes.count("half_open") - 1


def test_hung_engine_holds_only_some_workers(demo):
    found = statuses(demo.hung)
    assert sorted(found[:7]) == [503] * 3 + [504] * 4
    assert found[7:] == [504, 200, 200]
    assert "health check: 200" in demo.hung


def test_jobs_keep_to_their_plans_and_take_turns(demo):
    assert 'ann sends five: 3 x 202, 2 x 429; usage: {"left": 0, "plan": "3/month",' in demo.jobs
    taken, left = map(
        int, re.search(r'bob sends five: (\d) x 202.*"left": (\d+)', demo.jobs).groups()
    )
    assert taken + left == 1000
    assert f'{{"clean": {3 + taken}}}; most scans in the engine at once: 2\n' in demo.jobs


def test_guesser_is_banned_for_longer_than_the_rate_would_hold_it(demo):
    assert "eight guesses: 5 x 401, 3 x 429\n" in demo.guesser
    assert int(re.search(r"right password: 429, Retry-After: (\d+)", demo.guesser)[1]) > 80_000


def test_demo_leaves_nothing_behind(demo):
    wait_until(lambda: not survivors(demo.output))
    assert list(demo.scratch.iterdir()) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_demo_leaves_nothing_behind(tmp_path, stop):
    with running_demo("demo", tmp_path) as process:
        output = ""
        while "\n2. " not in output:
            line = process.stdout.readline()
            assert line, output
            output += line
        assert survivors(output)
        assert list(tmp_path.glob("*/*.pyguard"))
        process.send_signal(stop)
        assert process.wait() == 128 + stop
    wait_until(lambda: not survivors(output))
    assert list(tmp_path.iterdir()) == []
