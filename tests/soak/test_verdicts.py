"""A record that passes, and for each check a change to it that fails that check alone."""

import pytest

from tests.soak.__main__ import report
from tests.soak.record import DROPPED, HUNG, Answer, Outage, Record, Recovery, Span, Usage
from tests.soak.verdicts import CHECKS, SLACK, judge

USAGE = Usage(memory=100_000, threads=20, descriptors=50)
RECOVERIES = ["workers", "redis", "zookeeper", "rules", "breaker", "slots"]


def answer(client, status, host="a", sent=0):
    return Answer(client, host, "device", sent, sent + (1.6 if client == "full" else 0.001), status)


@pytest.fixture
def record():
    return Record(
        answers=[
            *[answer("greedy", 200), answer("greedy", 429), answer("greedy", 502, "b")] * 10,
            *[answer("flood", 404), answer("flood", 429)] * 11,
            *[answer("full", 200), answer("full", 200, "b"), answer("full", 503)] * 2,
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
    ("New devices are not limited", gets("crowd", 429)),
    ("Nothing hangs", gets("crowd", HUNG)),
    ("No 500", gets("crowd", 500)),
    ("No connection is dropped", gets("crowd", DROPPED, sent=52)),
    ("No connection is dropped", gets("crowd", DROPPED, "b", sent=50)),
    ("No error is logged", logs("Traceback (most recent call last):")),
    ("No error is logged", logs("  [worker 7] ERROR pyguard: background work failed")),
    ("No error is logged", logs("[ERROR] Worker (pid:7) was sent SIGSEGV!")),
    ("Workers are replaced", never("workers")),
    ("Redis is rejoined", never("redis")),
    ("ZooKeeper is rejoined", never("zookeeper")),
    ("Rules reach every host", never("rules")),
    ("Breakers close", never("breaker")),
    ("Slots come back", never("slots")),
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


def test_spike_is_no_leak(record):
    record.usage["a"][-1] = Usage(10**9, 999, 999)
    assert failures(record) == []


def test_run_that_did_nothing_does_not_pass():
    assert {"A leased limit holds", "Breakers close", "Threads are flat"} < set(failures(Record()))
