"""The rates of ``top --fleet`` stay right as hosts come, go, restart and are reset."""

import json
from contextlib import closing

import pytest
from click import ClickException
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Rule
from pyguard._control.reports import pack
from pyguard.cli.fleet_view import survey
from pyguard.cli.fleet_view.shapes import read_report
from pyguard.cli.fleet_view.totals import add_counters, add_up, rates_by_host
from pyguard.cli.fleet_view.watcher import FleetWatcher
from pyguard.cli.history import History
from pyguard.cli.target import Target
from pyguard.cli.text import display
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

ALL = Rule("all", concurrency=9)


@pytest.fixture
def watch(view):
    def make():
        view.point_at_the_store()
        watcher = FleetWatcher(Target("test"), None, has_rates=True)
        return view.fleet.enter_context(closing(watcher))

    return make


def test_rates_follow_hosts_that_come_go_and_restart(view, watch, clock):
    watcher = watch()

    def rate_after_two_seconds(*served):
        for guard, count in served:
            WSGIClient(guard).statuses(count)
        clock.advance(2)
        return watcher.stats()["rates"]["requests"]["served"]

    a = view.host("a", ALL, name="a")
    assert rate_after_two_seconds((a, 100)) == 0
    assert rate_after_two_seconds((a, 10)) == 5
    b = view.host("b", ALL)
    assert rate_after_two_seconds((a, 10), (b, 300)) == 5  # its past is no burst
    assert rate_after_two_seconds((a, 10), (b, 4)) == 7
    a.close()
    assert rate_after_two_seconds((b, 4)) == 2  # nor is its leaving a fall
    a = view.host("a", ALL, name="a")
    wait_until(lambda: view.stored(a)["state"] == "running")
    assert rate_after_two_seconds((a, 10), (b, 4)) == 2
    assert rate_after_two_seconds((a, 10), (b, 4)) == 7
    a.reset()
    assert rate_after_two_seconds((a, 200), (b, 4)) == 2
    assert rate_after_two_seconds((a, 10), (b, 4)) == 7


def test_frame_has_the_rates_of_rules_and_hosts(view, watch, clock, capsys):
    guard, watcher, history = view.host("a", ALL), watch(), History()
    for _ in range(2):
        WSGIClient(guard).statuses(30)
        clock.advance(2)
        frame = watcher.frame(watcher.stats(), history)
    display(frame)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["all", "15/s", "█"] in [row[:3] for row in rows]
    assert ["a", "running", "15/s", "0/s", "0/s"] in rows


def test_top_prints_a_line_of_json_for_each_reading(view):
    WSGIClient(view.host("a", ALL)).statuses(3)
    lines = view.run("top", "--json", "-n", 2, "-i", 0.05).out.splitlines()
    assert [json.loads(line)["requests"]["served"] for line in lines] == [3, 3]


def test_silent_host_is_waited_for_only_once(view, watch, monkeypatch):
    view.plant(1, {"format": 1, "state": "running", "hostname": "gone"})
    watcher = watch()
    for seconds in 0.1, 3600:
        monkeypatch.setattr(survey, "_WAIT_SECONDS", seconds)
        assert [host["state"] for host in watcher.stats()["hosts"]] == ["silent"]


def test_top_goes_on_after_an_outage_of_its_store(view, watch, proxy, monkeypatch):
    view.host("a")
    monkeypatch.setattr(view.fleet, "hosts", proxy.hosts)
    watcher = watch()
    assert len(watcher.stats()["hosts"]) == 1
    proxy.cut()
    with pytest.raises(ClickException, match=f"{view.fleet.store} failed"):
        watcher.stats()
    proxy.restore()
    assert [host["state"] for host in watcher.stats()["hosts"]] == ["running"]


def reported(name, stats, clock=0, state="running", age=0):
    report = read_report(pack({"state": state, "clock": clock, "stats": stats}))
    return survey.Host(name, name, state, age, report, [])


@given(st.data())
def test_fleets_rate_is_the_sum_of_those_that_answer_twice_whatever_their_clocks(data):
    speeds = data.draw(st.lists(st.integers(0, 1000), min_size=1, max_size=5))
    seconds = [data.draw(st.integers(0, 10**9)) for _ in speeds]
    before = []
    for _ in range(4):
        seconds = [each + data.draw(st.integers(1, 5)) for each in seconds]
        hosts = [
            reported(str(at), {"requests": {"served": speed * second}}, second * 10**9)
            for at, (speed, second) in enumerate(zip(speeds, seconds, strict=True))
            if data.draw(st.booleans())
        ]
        twice = {host.id for host in hosts} & {host.id for host in before}
        rates = add_counters(rates_by_host(hosts, before).values())
        assert rates["requests"]["served"] == sum(speeds[int(each)] for each in twice)
        before = hosts


def top(**counts):
    rows = [{"key": key, "count": count} for key, count in counts.items()]
    return {"top": {"rules": {"r": {"heaviest": rows}}, "overload": {"refused": rows}}}


def test_top_keys_are_added_sorted_and_cut_at_a_hundred():
    many = top(**{f"k{number}": 1 for number in range(100)})
    hosts = [reported("a", top(x=5, y=3)), reported("b", top(y=4)), reported("c", many)]
    hosts.append(reported("asleep", top(x=99), state="idle", age=3600))
    found = add_up(hosts)["top"]
    for rows in found["rules"]["r"]["heaviest"], found["overload"]["refused"]:
        assert (rows[:2], len(rows)) == ([{"key": "y", "count": 7}, {"key": "x", "count": 5}], 100)
