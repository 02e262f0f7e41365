"""The avalanche benchmark's chain of services runs, and records what reaches its engine."""

import math

import pytest

from benchmarks.avalanche.apps.records import GIVES_UP, TENANT, read_records, record
from benchmarks.avalanche.bench import Bench
from benchmarks.avalanche.connection import address_of
from benchmarks.avalanche.figures import Figure, share
from benchmarks.avalanche.load import offer
from benchmarks.avalanche.scenes import SCENES, chain, named
from benchmarks.avalanche.stage import BARE, PYGUARD, serve
from benchmarks.avalanche.traffic import Arrival

PATIENCE = 60  # so that a busy machine meets no deadline


def test_word_names_a_scene_or_a_group():
    assert named("chain") == [name for name in SCENES if name.startswith("chain-")] != []
    assert named("chain-rate") == ["chain-rate"]
    assert named("spike") == ["spike"]
    assert named("cha") == []


def test_call_is_late_once_its_client_has_given_up(tmp_path):
    file = tmp_path / "records"
    for at in 99.9, 100.1:
        record(file, "/work", {GIVES_UP: "100", TENANT: "a"}, at=at)
    record(file, "/work", {TENANT: "untraced"})
    assert [each.is_late for each in read_records(file)] == [False, True]


def test_share_of_no_calls_meets_no_target():
    assert math.isnan(share([]))
    assert not Figure("late", {PYGUARD: share([])}, most=1).is_met


@pytest.mark.servers
@pytest.mark.parametrize("contender", [BARE, PYGUARD])
def test_only_the_engines_routes_reach_it_and_are_recorded(contender):
    paths = "/work", "/lookup"
    arrivals = [Arrival(0, path, client=7, timeout=PATIENCE, is_traced=True) for path in paths]
    with serve(chain.three_services(contender, "rate", PATIENCE)) as gateway:
        gateway.wait_until_ready()
        outcomes = offer(gateway.endpoint, arrivals)
        _, [sent], [answered] = (each.records for each in gateway.chain)
    assert [each.status for each in outcomes] == [200, 200]
    assert (answered.path, answered.tenant, answered.status) == ("/work", address_of(7), 200)
    assert sent.gives_up == answered.gives_up


@pytest.mark.servers
@pytest.mark.parametrize("scene", named("chain"))
def test_scene_gives_its_figures(scene, monkeypatch, redis_server):
    for name, seconds in {"CALM": 0.1, "END": 0.4, "AFTERMATH": 0.1}.items():
        monkeypatch.setattr(chain, name, seconds)
    figures = list(SCENES[scene](Bench(lambda _: redis_server.url, only=[PYGUARD])))
    assert figures
    assert all(each.name.startswith(scene) and set(each.values) == {PYGUARD} for each in figures)
