"""A record that passes, and for each check a change to it that fails that check alone."""

import pytest

from tests.soak.__main__ import report
from tests.soak.record import DROPPED, HUNG, Answer, Outage, Record, Recovery, Span, Usage
from tests.soak.rules import BAN_SECONDS
from tests.soak.verdicts import CHECKS, SLACK, judge

USAGE = Usage(memory=100_000, threads=20, descriptors=50)
WENT_BACK = "ERROR pyguard: Redis has gone back to older live config"
RECOVERIES = ["workers", "redis", "zookeeper", "rules", "breaker", "slots", "semaphore"]


def answer(client, status, host="a", sent=0, **more):
    ended = sent + (1.6 if client in ("full", "holder") else 0.001)
    return Answer(client, host, "device", sent, ended, status, **more)


def holder(host, start=100):
    return answer("holder", 200, host, start, held=Span(start, start + 1))


@pytest.fixture
def record():
    return Record(
        answers=[
            *[answer("greedy", 200), answer("greedy", 429), answer("greedy", 502, "b")] * 10,
            *[answer("flood", 404), answer("flood", 429)] * 11,
            *[answer("full", 200), answer("full", 200, "b"), answer("full", 503)] * 2,
            *[holder("a"), holder("b"), holder("c", start=101)],
            answer("guesser", 429, sent=200, retry_after=BAN_SECONDS),
            answer("guesser", 404, "b", sent=200.01),  # the ban has yet to reach it
            answer("guesser", 429, "b", sent=210, retry_after=BAN_SECONDS - 10),
            *[answer("uploader", 200), answer("uploader", 429)],
            answer("crowd", 504),
            answer("crowd", DROPPED, sent=50),
        ],
        replacements={"a": [Span(49, 51)]},
        recoveries=[Recovery(what, "a", 1) for what in RECOVERIES],
        usage={"a": [USAGE] * 6},
        logs={"a": "[ERROR] Worker (pid:7) was sent SIGKILL!\nWARNING pyguard: Redis is back"},
    )


def failures(record):
    return [name for name, verdict in judge(record).items() if verdict.violations]


def gets(*args, **more):
    return lambda record: record.answers.append(answer(*args, **more))


def logs(line):
    return lambda record: record.logs.update(b=line)


def never(what):
    return lambda record: record.recoveries.append(Recovery(what, "b", 60, "it is stuck"))


def grows(what):
    grown = USAGE._replace(**{what: getattr(USAGE, what) + getattr(SLACK, what) + 1})
    return lambda record: record.usage.update(b=[USAGE] * 4 + [grown] * 2)


BREACHES = [
    ("A device's limit holds", gets("greedy", 200, "c")),
    ("A leased limit holds", gets("flood", 404, "c")),
    ("A concurrency limit holds", gets("full", 200)),
    ("A semaphore's limit holds", lambda record: record.answers.append(holder("c"))),
    ("Bans hold", gets("guesser", 404, "c", sent=220)),
    ("Uploads arrive whole", gets("uploader", 422)),
    ("No connection is dropped", gets("uploader", DROPPED)),
    ("New devices are not limited", gets("crowd", 429)),
    ("Nothing hangs", gets("crowd", HUNG)),
    ("No 500", gets("crowd", 500)),
    ("No connection is dropped", gets("crowd", DROPPED, sent=52)),
    ("No connection is dropped", gets("crowd", DROPPED, "b", sent=50)),
    ("No error is logged", logs("Traceback (most recent call last):")),
    ("No error is logged", logs("  [worker 7] ERROR pyguard: background work failed")),
    ("No error is logged", logs("[ERROR] Worker (pid:7) was sent SIGSEGV!")),
    ("No error is logged", logs(WENT_BACK)),
    ("Workers are replaced", never("workers")),
    ("Redis is rejoined", never("redis")),
    ("ZooKeeper is rejoined", never("zookeeper")),
    ("Rules reach every host", never("rules")),
    ("Breakers close", never("breaker")),
    ("Slots come back", never("slots")),
    ("Semaphore slots come back", never("semaphore")),
    ("Memory is flat (KiB)", grows("memory")),
    ("Threads are flat", grows("threads")),
    ("Descriptors are flat", grows("descriptors")),
]


def test_record_within_every_bound_passes(record, capsys):
    assert report(record)
    assert "FAILED" not in capsys.readouterr().out


@pytest.mark.parametrize(("check", "breach"), BREACHES, ids=[check for check, _ in BREACHES])
def test_breach_fails_its_check_and_the_run(record, capsys, check, breach):
    breach(record)
    assert failures(record) == [check]
    assert not report(record)
    assert capsys.readouterr().out.count("FAILED") == 1


def test_every_check_has_a_breach():
    assert {check for check, _ in BREACHES} == set(CHECKS)


@pytest.mark.parametrize("excuse", [{"outages": [Outage(-1, 1, 1)]}, {"losses": [Span(-1, 1)]}])
def test_outage_excuses_rates_but_not_concurrency(record, excuse):
    record.answers += [answer("greedy", 200), answer("flood", 404), answer("full", 200)]
    vars(record).update(excuse)
    assert failures(record) == ["A concurrency limit holds"]


@pytest.mark.parametrize(
    ("outages", "more", "passes"),
    [(1, "c", True), (1, "cc", False), (2, "cc", True), (3, "aa", False)],
)
def test_each_host_without_redis_adds_its_share_of_a_semaphore(record, outages, more, passes):
    record.outages += [Outage(99, 100, 100.5)] * outages
    record.answers += [holder(host, start=99.9) for host in more]
    assert failures(record) == ([] if passes else ["A semaphore's limit holds"])


@pytest.mark.parametrize(
    ("excuse", "passes"),
    [
        ({"losses": [Span(205, 206)]}, True),
        ({"losses": [Span(190, 191)]}, False),
        ({"outages": [Outage(215, 221, 222)]}, True),
        ({"outages": [Outage(199, 205, 206)]}, False),
        ({"freezes": {"a": [Span(199, 221)]}}, True),
        ({"freezes": {"a": [Span(215, 221)]}}, False),
    ],
)
def test_ban_is_excused_only_if_it_was_lost_or_could_not_spread(record, excuse, passes):
    record.answers.append(answer("guesser", 404, "c", sent=220))
    vars(record).update(excuse)
    assert failures(record) == ([] if passes else ["Bans hold"])


def test_loss_of_data_explains_older_live_config(record):
    record.logs["b"], record.losses = WENT_BACK, [Span(-2, -1)]
    assert failures(record) == []


def test_fleet_without_zookeeper_has_no_verdict_on_it(record):
    record.has_zookeeper = False
    assert set(CHECKS) - set(judge(record)) == {"ZooKeeper is rejoined"}


def test_spike_is_no_leak(record):
    record.usage["a"][-1] = Usage(10**9, 999, 999)
    assert failures(record) == []


def test_run_that_did_nothing_does_not_pass():
    idle = {"A semaphore's limit holds", "Bans hold", "Uploads arrive whole"}
    assert {"A leased limit holds", "Breakers close", "Threads are flat", *idle} < set(
        failures(Record())
    )
