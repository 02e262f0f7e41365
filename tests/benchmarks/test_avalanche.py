"""The avalanche benchmark chooses its set-ups and counts its answers rightly."""

import math

import pytest

from benchmarks.avalanche import figures
from benchmarks.avalanche.bench import Trial, batches
from benchmarks.avalanche.connection import address_of, parse_answer
from benchmarks.avalanche.load import offer
from benchmarks.avalanche.scenes.fairness import HEAVY, REGULARS, regulars_served
from benchmarks.avalanche.scenes.healthy import CONDITIONS, SECONDS, arrivals_for
from benchmarks.avalanche.setups import EVERY, POOL, SYNC, Setup, matches, sample, words_of
from benchmarks.avalanche.stage import BARE, PYGUARD, Deployment, serve
from benchmarks.avalanche.traffic import TIMED_OUT, Arrival, Outcome, poisson, retrying, visiting


def answer(due=0.0, status=200, took=0.0, **fields):
    return Outcome(Arrival(due, **fields), status, took)


def waited(seconds):
    return answer()._replace(sent=100, body=str(100 + seconds).encode())


@pytest.mark.parametrize("seed", range(5))
def test_sample_has_every_server_framework_and_option(seed):
    assert len(sample(seed)) == 12
    assert words_of(sample(seed)) == words_of(EVERY)
    assert sample(seed) == sample(seed) != sample(seed + 1)


def test_filter_needs_all_of_its_words_and_any_filter_will_do():
    filters = [{"uvicorn", "unix", "django"}, {"granian", "wsgi", "tcp", "flask", "last", "redis"}]
    chosen = [each for each in EVERY if matches(each, filters)]
    assert [each.server for each in chosen] == ["granian-wsgi"] + 8 * ["uvicorn"]


def test_good_rate_counts_timely_successes_by_when_they_came():
    outcomes = [answer(0.8, took=0.3), answer(1, took=0.6), answer(1, 503), answer(2.9, took=0.2)]
    assert figures.good_rate(outcomes, 1, 3) == 0.5


def test_capacity_is_exact_when_answers_come_in_bunches():
    outcomes = [answer(0.3 + 0.05 * bunch) for bunch in range(50) for _ in range(4)]
    assert figures.clearing_rate(outcomes, 12, until=2) == pytest.approx(80)


def test_wait_runs_from_the_last_byte_to_the_start_of_the_handler():
    assert figures.count_waited([waited(0.24), waited(0.26), answer(status=TIMED_OUT)]) == 2


def test_run_that_sheds_too_few_does_not_excuse_one_that_sheds_too_many():
    lenient = [waited(0.3)] * 5, [answer()] * 5
    strict = [waited(0.3)] + [waited(0)] * 4, [answer(status=503)] * 3 + [answer()] * 2
    assert figures.excess_shed([lenient, strict]) == 20


@pytest.mark.parametrize(("gap", "expected"), [((0, 0), 0), ((0.5, 3), 3), ((5, 6), math.inf)])
def test_time_to_rate_ends_after_the_last_bad_second(gap, expected):
    outcomes = [answer(tick / 10) for tick in range(60) if not gap[0] <= tick / 10 < gap[1]]
    assert figures.time_to_rate(outcomes, 8, until=6) == expected


def test_recovery_looks_only_at_first_attempts():
    outcomes = [answer(7.2, 503), answer(7.7), answer(9, 503, turn=1)]
    assert figures.recovery(outcomes, 7, 13) == 0.5


def test_regular_clients_are_counted_from_the_start_of_the_flood():
    regular = [answer(due, status, client=REGULARS[0]) for due, status in [(1, 200), (3, 503)]]
    others = [answer(4, client=REGULARS[1]), answer(4, client=HEAVY[0])]
    assert regulars_served(regular + others, since=3) == 50


def test_visit_ends_at_its_last_call_or_at_a_failure():
    follow = visiting(4)
    assert follow(answer(1, took=0.25, client=7, turn=2)) == Arrival(1.25, client=7, turn=3)
    assert follow(answer(turn=3)) is follow(answer(status=503)) is None


def test_client_retries_only_failures_and_only_so_often():
    follow = retrying(3)
    assert follow(answer(status=503, turn=2)).turn == 3
    assert follow(answer()) is follow(answer(status=503, turn=3)) is None


@pytest.mark.parametrize(("setup", "held"), [(SYNC, 0.05 + 0.05 * 0.6), (POOL, 0.05)])
def test_healthy_load_allows_for_workers_that_wait_for_an_upload(setup, held):
    arrivals = arrivals_for(setup, 80, CONDITIONS["slow uploaders"])
    assert len(arrivals) / SECONDS * held / 4 == pytest.approx(0.7, abs=0.005)


def test_heavy_trials_run_alone_and_light_ones_together():
    trials = [Trial(Deployment(SYNC), poisson(rate, 0, 2)) for rate in (50, 50, 50, 200, 800, 800)]
    assert [len(batch) for batch in batches(trials, jobs=3)] == [3, 1, 1, 1]


def test_each_client_has_a_loopback_address():
    assert [address_of(each) for each in (0, 255, 70_000)] == [
        "127.0.0.1",
        "127.0.1.0",
        "127.1.17.113",
    ]


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 2\r\n\r\nno", b"Transfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n"],
)
def test_answer_counts_only_when_all_of_it_has_come(rest):
    whole = b"HTTP/1.1 503 Service Unavailable\r\n" + rest
    assert parse_answer(whole, has_ended=False).status == 503
    assert not any(parse_answer(whole[:end], has_ended=True) for end in range(len(whole)))


@pytest.mark.servers
@pytest.mark.parametrize("transport", ["tcp", "unix", "tls"])
def test_every_kind_of_request_is_answered(transport):
    kinds = [{}, {"size": 1_000_000}, {"size": 5000, "spread": 0.05}, {"early": 0.05}, {"skew": 2}]
    arrivals = [Arrival(0.05, client=5, timeout=60, keep_alive=True, **each) for each in kinds]
    with serve(Deployment(Setup("gthread", transport), BARE)) as service:
        service.wait_until_ready()
        outcomes = offer(service.endpoint, arrivals, visiting(2))
    assert [each.status for each in outcomes] == [200] * 2 * len(kinds)


@pytest.mark.servers
def test_guard_tells_the_clients_apart_by_their_addresses():
    arrivals = [Arrival(0, client=each, seconds=0.001, timeout=60) for each in range(1, 11)]
    with serve(Deployment(SYNC, PYGUARD, "limited")) as service:
        service.wait_until_ready()
        outcomes = offer(service.endpoint, arrivals)
    assert 429 not in [each.status for each in outcomes]
