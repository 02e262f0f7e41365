import pytest

from tests.soak.__main__ import report
from tests.soak.fleet import start_fleet
from tests.soak.run import Run
from tests.soak.schedule import BRISK, KINDS
from tests.soak.setups import SETUPS

PATIENT = "20s"  # a redis_timeout that no busy machine misses
# Each set-up gets the faults that say most about it, for a storm or two.
RUNS = {
    "zookeeper": (
        PATIENT,
        "restart ZooKeeper",
        "partition ZooKeeper",
        "restart Redis",
        "partition Redis",
        "freeze a worker",
        "fail the engine",
        "hang the engine",
    ),
    "redis": ("2s", "stall Redis", "push rules", "kill a worker", "reload the server"),
    "sentinel": (PATIENT, "fail over Redis"),
    "cluster": (PATIENT, "crash Redis's primary"),
    "upgrade": (PATIENT, "push rules"),
}


@pytest.mark.parametrize("name", SETUPS)
def test_fleet_keeps_its_promises(name, tmp_path):
    redis_timeout, *kinds = RUNS[name]
    with start_fleet(SETUPS[name]._replace(kinds=kinds), tmp_path, redis_timeout) as fleet:
        record = Run(fleet, print).soak(seed=1, pace=BRISK, seconds=0)
    assert report(record)
    assert {fault.kind for fault in record.faults} >= set(kinds)


def test_runs_have_every_kind_of_fault():
    kinds = {kind for name, (_, *its) in RUNS.items() for kind in its if kind in SETUPS[name].kinds}
    assert kinds == set(KINDS) - {"upgrade pyguard"}
