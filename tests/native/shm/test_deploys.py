"""Releases of a service come and go on one host, with old and new workers alive together."""

import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from pyguard import Guard, Overloaded, Rule
from pyguard._native.shm.host import HEADER_SIZE
from pyguard._native.shm.records import MAX_NAMES, MAX_RECORDS
from tests.support.clients import WSGIClient
from tests.support.processes import forking
from tests.support.servers import TIMEOUT, serve
from tests.support.waiting import wait_until


@pytest.fixture
def make_guard(make_guard, state_dir):
    return partial(make_guard, state_dir=state_dir, max_keys=5000)


@pytest.fixture
def churn(make_guard, workers):
    """Releases that come and go, until their names have been through every record."""

    def release():
        make_guard(*(Rule(os.urandom(8).hex(), concurrency=1) for _ in range(MAX_NAMES)))

    def churn():
        for _ in range(MAX_RECORDS // MAX_NAMES + 1):
            workers.run(release)

    return churn


def counts(guard, kind):
    return {name: (each["served"], each["refused"]) for name, each in guard.stats()[kind].items()}


def trip(breaker):
    while breaker.state == "closed":
        with breaker.permit() as permit:
            permit.fail()


def test_releases_side_by_side_share_each_rule_by_its_name(make_guard, workers):
    def rule(name, count):
        return Rule(name, path=f"/{name}", rate=f"{count}/day")

    releases = [
        ([rule("kept", 100), rule("removed", 70), rule("doubled", 64)], 1000),
        ([rule("doubled", 128), rule("added", 30), rule("kept", 100)], 5000),
    ]
    names = ["kept", "removed", "doubled", "added"]

    def work(index):
        rules, max_keys = releases[index % 2]
        client = WSGIClient(make_guard(*rules, max_keys=max_keys))
        served = dict.fromkeys(names, 0)
        for _ in range(100):
            for each in rules:
                served[each.name] += client.get(f"/{each.name}").status == 200
        return served

    results = workers.race(4, work)
    old, new = (
        {name: sum(each[name] for each in results[at::2]) for name in names} for at in (0, 1)
    )
    assert old["kept"] + new["kept"] == 100
    assert (old["removed"], new["added"], old["doubled"] + new["doubled"]) == (70, 30, 128)
    assert old["doubled"] <= 64
    assert counts(make_guard(), "rules") == {
        "kept": (100, 300),
        "removed": (70, 130),
        "added": (30, 170),
        "doubled": (128, 272),
    }


@pytest.mark.parametrize("veteran", ["own-guard", "forked-from-a-parent-that-has-gone"])
def test_idle_worker_keeps_its_records_through_any_number_of_names(
    make_guard, clock, workers, churn, veteran
):
    def start():
        guard = make_guard()
        return guard, guard.breaker("engine", recovery="1d"), guard.limiter("sms", "1/day")

    def use(guard, breaker, limiter):
        trip(breaker)
        assert [limiter.allow(), limiter.allow()] == [True, False]
        return guard

    if veteran == "own-guard":
        workers.hold(lambda: use(*start()))
    else:
        parts = start()
        workers.hold(lambda: use(*parts))
        parts[0].close()
    clock.advance("2h")
    churn()
    guard = make_guard()
    assert guard.stats()["breakers"]["engine"]["state"] == "open"
    assert counts(guard, "limiters")["sms"] == (1, 1)
    assert guard._parts.manifest.read()["limiters"]["sms"] == {"rate": "1/day", "burst": None}


def test_two_releases_with_all_the_names_they_may_have_fit_together(make_guard, workers):
    def release(number):
        rules = [Rule(f"{number}-{each}", rate="1/day") for each in range(MAX_NAMES)]
        client = WSGIClient(make_guard(*rules))
        assert client.get().status == 200
        return client

    running = [workers.hold(partial(release, 0))]
    for number in (1, 2):
        running.append(workers.hold(partial(release, number)))
        with make_guard() as guard:
            found = counts(guard, "rules")
        for alive in (number - 1, number):
            assert [found.get(f"{alive}-{each}") for each in range(MAX_NAMES)] == [
                (1, 0)
            ] * MAX_NAMES
        running.pop(0).kill()


def test_limits_hold_with_more_names_in_use_than_records(make_guard, workers):
    def release(number):
        rules = [Rule(f"{number}-{each}", concurrency=1) for each in range(MAX_NAMES)]
        return make_guard(*rules)

    for number in range(MAX_RECORDS // MAX_NAMES):
        workers.hold(partial(release, number))
    guard = make_guard()
    limiters = [guard.limiter(f"{each}", "2/day") for each in range(MAX_RECORDS % MAX_NAMES + 20)]
    assert [sum(each.allow() for each in limiters) for _ in range(3)] == [len(limiters)] * 2 + [0]


def test_workers_that_start_together_in_a_full_table_agree_on_records(make_guard, workers, churn):
    churn()
    names = [f"new-{number}" for number in range(100)]
    everyone = forking.Barrier(4, timeout=TIMEOUT)

    def work(_):
        guard = make_guard()
        everyone.wait()
        for name in names:
            guard.limiter(name, "1/day").allow()
        everyone.wait()

    workers.race(4, work)
    found = counts(make_guard(), "limiters")
    assert [found[name] for name in names] == [(1, 3)] * len(names)


def test_hundreds_of_deploys_use_nothing_up(make_guard, clock, state_dir, workers):
    def release(number):
        rules = [Rule(f"{number}-{each}", rate="1/day", concurrency=1) for each in range(8)]
        guard = make_guard(*rules, Rule("kept", rate="10000/day"))
        breaker = guard.breaker(f"engine-{number}", concurrency=100, slow=60)
        assert breaker.state == "closed"
        held = [breaker.permit() for _ in range(100)]  # it is killed with its slots and timers
        with pytest.raises(Overloaded):
            breaker.permit()
        assert guard.limiter(f"sms-{number}", "1/day").allow()
        assert WSGIClient(guard).statuses(2) == [200, 429]
        return guard, held

    running, sizes = workers.hold(partial(release, 0)), []
    (path,) = state_dir.iterdir()
    for number in range(1, 220):
        clock.advance("10m")
        running, old = workers.hold(partial(release, number)), running
        old.kill()
        sizes.append(path.stat().st_blocks * 512)
    assert max(sizes) < sizes[0] + 40_000
    guard = make_guard()
    rules = counts(guard, "rules")
    assert rules["kept"] == (220, 0)
    assert rules["219-0"] == (1, 1)
    assert len(rules) < 20 * 8
    assert len(guard._parts.manifest.read()["limiters"]) < 20
    breaker = guard.breaker("last", slow=60, min_calls=20)
    _hung = [breaker.permit() for _ in range(20)]
    clock.advance(61)
    assert breaker.state == "open"  # so each had a timer


def test_name_that_nobody_uses_is_reported_for_an_hour_and_keeps_its_counts(
    make_guard, clock, workers
):
    def job():
        make_guard().limiter("nightly", "1/month").allow()

    def reported():
        with make_guard() as guard:
            return counts(guard, "limiters")

    workers.run(job)
    clock.advance("59m")
    assert reported() == {"nightly": (1, 0)}
    clock.advance("2m")
    assert reported() == {}
    workers.run(job)
    assert reported() == {"nightly": (1, 1)}


def test_worker_ids_wrap_around_and_skip_only_live_workers(make_guard, state_dir, workers):
    def take():
        return make_guard().breaker("engine", concurrency=2).permit()

    def wind_to_the_last_worker_id():
        with next(state_dir.iterdir()).open("r+b") as file:
            file.seek(HEADER_SIZE + 64)
            assert struct.unpack("=Q", file.read(8)) == (2,)
            file.seek(HEADER_SIZE + 64)
            file.write(struct.pack("=Q", 2**20 - 1))

    workers.hold(take)
    workers.hold(take).kill()
    wind_to_the_last_worker_id()
    _own = take()
    with pytest.raises(Overloaded):
        take()


APP = """
from pyguard import Guard, Rule
from pyguard.middleware import WSGIMiddleware

rules = [Rule("daily", path="/daily", rate="100/day"), Rule("r{0}", path="/own", rate="1/day")]
guard = Guard("api", rules[::(-1) ** {0}], max_keys=1000 + {0})

def view(environ, start_response):
    start_response("200 OK", [])
    return [b"{0}"]

app = WSGIMiddleware(view, guard)
"""


def test_limit_is_exact_through_gunicorns_reloads(tmp_path):
    def write(number):
        (tmp_path / "temporary").write_text(APP.format(number))
        (tmp_path / "temporary").replace(tmp_path / "release.py")

    write(0)
    env, statuses = {"PYTHONDONTWRITEBYTECODE": "1"}, []
    with (
        serve("gunicorn-sync", "release:app", tmp_path, workers=2, env=env) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        for number in (1, 2, 3):
            write(number)
            answers = pool.map(lambda _: server.get("/daily").status, range(45))
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda release=b"%d" % number: server.get("/").body == release, TIMEOUT)
            statuses += answers
        with Guard("api", max_keys=1000) as guard:
            assert counts(guard, "rules")["daily"] == (100, 35)
    assert sorted(statuses) == [200] * 100 + [429] * 35
