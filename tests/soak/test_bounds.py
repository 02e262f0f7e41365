import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.soak.bounds import Limit, excess
from tests.soak.record import Answer, Outage, Span

TEN = Limit(burst=10, rate=3)


def at(moment, count=1, taking=0):
    return [Answer("client", "a", "device", moment, moment + taking, 200)] * count


def test_bucket_that_is_used_to_the_full_is_on_the_bound():
    assert excess(at(0, 10) + at(1, 3) + at(3, 6), TEN) == 0


def test_quiet_time_does_not_pay_for_a_later_span():
    assert excess(at(0) + at(100, 10) + at(101, 4) + at(200), TEN) == 1


def test_slow_request_may_have_been_admitted_at_any_time():
    assert excess(at(0, 10) + at(0, 3, taking=1), TEN) == 0


def test_costs_and_leases_count():
    assert excess(at(0, 6), Limit(burst=10, rate=4, cost=2, lease=0.25)) == 1


@pytest.mark.parametrize(("shared", "refill"), [(False, 9 + 9), (True, 9 + 2 + 3)])
def test_outage_allows_a_burst_and_the_hosts_own_refill(shared, refill):
    outage, limit = Outage(start=0, healed=2.5, end=9), TEN._replace(shared=shared)
    assert excess(at(0.5, 20) + at(3.5, refill), limit, [outage]) == 0


def test_each_loss_of_redis_allows_a_burst():
    assert excess(at(1, 41), TEN, [Outage(0, 2, 2, times=2)], [Span(0, 2)]) == 1


@pytest.mark.parametrize("moment", [4, 8])
def test_outage_allows_nothing_outside_it(moment):
    admitted = at(0) + at(moment, 11) + at(20)
    assert excess(admitted, TEN, [Outage(5, 6, 7)], [Span(5, 7)]) == pytest.approx(1)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=60))
def test_excess_is_that_of_the_worst_span(moments):
    def over(start, end):
        return sum(start <= each <= end for each in moments) - 10 - 3 * (end - start)

    worst = max(over(start, end) for start in moments for end in moments if start <= end)
    assert excess([answer for moment in moments for answer in at(moment)], TEN) == worst
