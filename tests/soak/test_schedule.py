from itertools import chain, islice

import pytest

from tests.soak.schedule import BRISK, KINDS, REPLACE_WORKERS, USUAL, elder, storms


def first(count, seed, pace=USUAL):
    return list(islice(storms(seed, pace), count))


def test_seed_decides_the_schedule():
    assert first(20, 1) == first(20, 1) != first(20, 2)


@pytest.mark.parametrize("pace", [USUAL, BRISK], ids=["usual", "brisk"])
@pytest.mark.parametrize("seed", range(3))
def test_each_kind_comes_before_any_comes_again(seed, pace):
    kinds = [fault.kind for fault in chain(*first(30, seed, pace))]
    assert set(kinds[: len(KINDS)]) == set(kinds[len(KINDS) : 2 * len(KINDS)]) == set(KINDS)


def test_faults_of_a_storm_do_not_undo_each_other():
    for storm in first(200, 1):
        assert len({KINDS[fault.kind] for fault in storm}) == len(storm)


@pytest.mark.parametrize("seed", range(3))
def test_one_host_keeps_its_workers(seed):
    hit = {fault.hosts for fault in chain(*first(200, seed)) if fault.kind in REPLACE_WORKERS}
    assert sorted([*hit, elder(seed)]) == ["a", "b", "c"]
