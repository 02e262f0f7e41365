import pytest

from pyguard import Rule
from pyguard._control.redis.store import RedisControlStore
from pyguard._control.zookeeper.store import ZooKeeperStore
from tests.control.fleet.hosts import calls, connected, control_of
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until


def engines(guards, **settings):
    return [guard.breaker("engine", **settings) for guard in guards]


def test_each_host_pays_less_to_learn_of_a_dead_dependency_and_all_recover(fleet, clock):
    guards = fleet.of(5)
    made = []
    for engine in engines(guards):
        made.append(calls(engine, 100, fail=True))
        fleet.await_votes(min(len(made), 3), *guards)
    assert made == [20, 10, 10, 0, 0]

    clock.advance(5)
    assert [calls(engine, 10) for engine in engines(guards)] == [10] * 5
    fleet.await_votes(0, *guards)
    assert [engine.state for engine in engines(guards)] == ["closed"] * 5


def test_one_sick_host_makes_no_other_refuse(fleet, clock):
    sick, *healthy = guards = fleet.of(5)
    for _ in range(5):
        calls(sick.breaker("engine"), 20, fail=True)
        fleet.await_votes(1, *guards)
        for engine in engines(healthy):
            assert sum(calls(engine, 1, fail=n % 10 == 9) for n in range(200)) == 200
        clock.advance(5)


def test_host_that_joins_follows_a_quorum_until_its_own_probes_succeed(fleet, clock):
    for engine in engines(fleet.of(2)):
        calls(engine, 20, fail=True)
    fleet.await_votes(2)
    newcomer = fleet.host()
    engine = newcomer.breaker("engine")
    wait_until(lambda: engine.state == "open")
    clock.advance(5)
    assert calls(engine, 2) == 2
    fleet.await_votes(2, newcomer)
    assert engine.state == "closed"


def test_first_voters_to_rejoin_are_not_a_quorum(fleet, proxy, monkeypatch):
    store = ZooKeeperStore if fleet.store == "ZooKeeper" else RedisControlStore
    monkeypatch.setattr(store, "rejoin_seconds", 3600)
    *voters, healthy = guards = [fleet.host() for _ in range(3)]
    late = [fleet.host(hosts=proxy.hosts) for _ in range(2)]
    wait_until(lambda: control_of(healthy).hosts == len(guards + late))
    engine = healthy.breaker("engine")
    for guard in voters:
        calls(guard.breaker("engine"), 20, fail=True)
    proxy.cut()
    fleet.lose_tree()
    fleet.await_votes(2, healthy)
    assert engine.state == "closed"
    monkeypatch.setattr(store, "rejoin_seconds", 0)
    wait_until(lambda: engine.state == "open")


def test_vote_lapses_without_a_new_failure(fleet, clock):
    calls(fleet.host().breaker("engine"), 20, fail=True)
    fleet.await_votes(1)
    clock.advance(15)
    fleet.await_votes(0)


def test_vote_of_a_killed_host_goes(fleet, monkeypatch):
    monkeypatch.setattr("pyguard._control.redis.store._HOST_LIFE_MS", 3000)
    engine = fleet.host().breaker("engine", quorum=1)
    voter = fleet.worker(timeout=2)
    voter.eval("calls(guard.breaker('engine', recovery=3600), 20, fail=True)")
    wait_until(lambda: engine.state == "open")
    voter.kill()
    wait_until(lambda: engine.state == "half_open")  # though the clock has not moved
    assert calls(engine, 10) == 10
    assert fleet.children("votes") == []
    assert len(fleet.children("hosts")) == 1


def test_route_breaker_spreads(fleet):
    rule = Rule("scan", path="/scan", breaker={"min_calls": 2, "quorum": 1})
    first, second = map(WSGIClient, fleet.of(2, rule))
    assert [first.get("/scan", outcome=500).status for _ in range(3)] == [500, 500, 503]
    wait_until(lambda: second.get("/scan").status == 503)
    assert second.get("/other").status == 200


def test_route_breaker_of_a_published_rule_spreads(fleet):
    guards = fleet.of(2)
    guards[0].publish('[[rules]]\nname = "scan"\nbreaker = {min_calls = 2, quorum = 1}')
    first, second = map(WSGIClient, guards)
    assert [first.get("/", outcome=500).status for _ in range(3)] == [500, 500, 503]
    wait_until(lambda: second.get("/").status == 503)


def test_on_change_hears_of_the_fleet_without_any_traffic(fleet):
    first, second = fleet.of(2)
    heard = []
    second.breaker("engine", quorum=1, on_change=lambda *change: heard.append(change))
    calls(first.breaker("engine"), 20, fail=True)
    assert wait_until(lambda: heard) == [("engine", "closed", "open")]


def test_breaker_known_only_to_workers_that_are_not_elected_spreads(fleet):
    for elected in (fleet.worker("a"), fleet.worker("b")):
        assert elected.eval("guard.breaker('early').force(None)")
    voter, follower = fleet.worker("a"), fleet.worker("b")
    voter.eval("calls(guard.breaker('late', recovery=3600), 20, fail=True)")
    follower.eval("guard.breaker('late', quorum=1, recovery=3600).name")
    wait_until(lambda: follower.eval("guard.breaker('late').state.value") == "open")
    if fleet.store == "ZooKeeper":
        assert {voter.pid, follower.pid}.isdisjoint(fleet.pids())


@pytest.mark.parametrize(
    "name", ["a/b", "/", ".", "..", "a.b", "%2F", " x\n", "\0", "é\ufff0😀", "v1." + "0" * 16]
)
def test_any_name_can_be_voted_on_and_forced(fleet, name):
    first, second = fleet.of(2)
    follower = second.breaker(name, quorum=1)
    calls(first.breaker(name), 20, fail=True)
    wait_until(lambda: follower.state == "open")
    assert second.stats()["breakers"][name]["votes"] == 1
    assert first.breaker(name).force("closed")
    wait_until(lambda: follower.state == "closed")


def test_host_that_is_cut_off_stops_following_old_votes(fleet, proxy):
    guard = fleet.host(hosts=proxy.hosts)
    follower = guard.breaker("engine", quorum=1)
    calls(fleet.host().breaker("engine"), 20, fail=True)
    wait_until(lambda: follower.state == "open")
    proxy.cut()
    wait_until(lambda: not connected(guard))
    assert calls(follower, 10) == 10
