from tests.soak.__main__ import report
from tests.soak.fleet import start_fleet
from tests.soak.run import Run
from tests.soak.schedule import BRISK, KINDS


def test_fleet_keeps_its_promises_through_every_kind_of_fault(tmp_path):
    with start_fleet(tmp_path, redis_timeout="20s") as fleet:  # which no busy machine misses
        record = Run(fleet, print).soak(seed=1, pace=BRISK, seconds=0)
    assert report(record)
    assert {fault.kind for fault in record.faults} == set(KINDS)
