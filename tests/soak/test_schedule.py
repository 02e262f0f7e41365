from itertools import chain, islice

import pytest

from tests.soak.schedule import BRISK, KINDS, REPLACE_WORKERS, USUAL, elder, storms
from tests.soak.setups import SETUPS


def first(count, seed, pace=USUAL, setup=SETUPS["zookeeper"]):
    return list(islice(storms(seed, pace, setup), count))


def test_seed_decides_the_schedule():
    assert first(20, 1) == first(20, 1) != first(20, 2)


@pytest.mark.parametrize("pace", [USUAL, BRISK], ids=["usual", "brisk"])
@pytest.mark.parametrize("setup", SETUPS.values(), ids=list(SETUPS))
def test_each_kind_comes_before_any_comes_again(setup, pace):
    kinds = [each.kind for each in chain(*first(30, 1, pace, setup)) if each.kind in setup.kinds]
    count = len(setup.kinds)
    assert set(kinds[:count]) == set(kinds[count : 2 * count]) == set(setup.kinds)


@pytest.mark.parametrize("name", SETUPS)
def test_upgrade_rolls_over_the_hosts_once(name):
    faults = chain(*first(30, 1, setup=SETUPS[name]))
    upgraded = [fault.hosts for fault in faults if fault.kind == "upgrade pyguard"]
    assert upgraded == (["a", "b", "c"] if name == "upgrade" else [])


def test_faults_of_a_storm_do_not_undo_each_other():
    for storm in first(200, 1):
        assert len({KINDS[fault.kind] for fault in storm}) == len(storm)


@pytest.mark.parametrize("seed", range(3))
def test_one_host_keeps_its_workers(seed):
    hit = {fault.hosts for fault in chain(*first(200, seed)) if fault.kind in REPLACE_WORKERS}
    assert sorted([*hit, elder(seed)]) == ["a", "b", "c"]
