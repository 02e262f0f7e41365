import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard.cli.replay import ordering
from pyguard.cli.replay.files import MAX_LINE, LogFile
from pyguard.cli.replay.formats import Parser
from pyguard.cli.replay.logs import Log
from tests.cli.replay.logs import ANN, BOB, as_json, combined, rule, top

LINES = [combined(0), as_json(1), combined(2), combined(3, BOB)]
DATA = "".join(line + "\n" for line in LINES).encode()
FORMS = {
    "gzip": gzip.compress(DATA),
    "gzip in two members": gzip.compress(DATA[:100]) + gzip.compress(DATA[100:]),
    "CRLF": DATA.replace(b"\n", b"\r\n"),
    "BOM": b"\xef\xbb\xbf" + DATA,
    "BOM and CRLF in gzip": gzip.compress(b"\xef\xbb\xbf" + DATA.replace(b"\n", b"\r\n")),
    "no last newline": DATA[:-1],
    "blank lines": b"\n \r\n" + DATA + b"\n\n",
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_forms_of_a_file_give_one_result(replay, data):
    found = replay(rule(), data)
    assert (top(found), found["lines"]["total"], found["lines"]["unreadable"]) == ({ANN: 1}, 4, 0)


@pytest.mark.parametrize("data", [DATA, FORMS["gzip"]], ids=["plain", "gzip"])
def test_standard_input_is_read(tmp_path, data):
    (tmp_path / "rules.toml").write_text(rule())
    words = [sys.executable, "-m", "pyguard.cli", "replay", tmp_path / "rules.toml", "-", "--json"]
    done = subprocess.run(words, input=data, capture_output=True, check=True)
    assert (top(json.loads(done.stdout)), done.stderr) == ({ANN: 1}, b"")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bz2.compress(DATA), "bzcat"),
        (lzma.compress(DATA), "xzcat"),
        (DATA.decode().encode("utf-16"), "UTF-16"),
        (b"", "there are no lines"),
        (b"\x1fnot gzip", "gzip data is damaged"),
        (b'INFO:     127.0.0.1:5 - "GET / HTTP/1.1" 200 OK\n', "1.log, line 1: it is not in the"),
    ],
    ids=["bzip2", "xz", "UTF-16", "empty", "damaged", "another format"],
)
def test_log_with_no_request_fails_with_the_cause(run, data, message):
    assert message in run(rule(), data).failure


@pytest.mark.parametrize(
    ("logs", "message"),
    [(["gone.log"], "No such file"), (["."], "Is a directory"), (["1.log"], "given twice")],
)
def test_bad_argument_fails_with_the_cause(run, logs, message):
    assert message in run(rule(), DATA, options=logs).failure


def test_gzip_that_is_cut_short_is_read_as_far_as_it_goes(replay):
    found = replay(rule(), gzip.compress(DATA) + gzip.compress(DATA)[:15])
    assert top(found) == {ANN: 1}
    assert found["notes"] == ["1.log is read only in part: its gzip data is cut short."]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("Booting worker", "not in the common or combined format"),
        (combined()[:-3], "not in the common or combined format"),
        (combined().replace("GET / HTTP/1.1", "\\x16\\x03\\x01"), "no request's path"),
        (combined().replace("Mar", "Mrz"), "not a date"),
        (as_json()[:-1], "not valid JSON"),
        (as_json() * 2, "not valid JSON"),
        ('{"a":' * 5000, "not valid JSON"),
        ('{"path": "/"}', "no time"),
        ('{"time": "2026-03-02T12:00:00", "message": "started"}', "no request's path"),
        (combined(agent="a" * 3 * MAX_LINE), "over 65,536 bytes"),
    ],
    ids=range(10),
)
def test_unreadable_lines_are_counted_and_the_first_is_shown(replay, line, reason):
    found = replay(rule(), [combined(), "", line, combined(), "junk", combined()])
    first = found["lines"]["first_unreadable"]
    assert (top(found), found["lines"]["unreadable"], first["line"]) == ({ANN: 1}, 2, 3)
    assert reason in first["reason"]
    assert first["text"].startswith(line[:10])
    assert len(first["text"]) <= 200


def test_longest_line_is_read_and_one_byte_more_is_not(replay):
    line = combined(agent="a" * (MAX_LINE - len(combined(agent=""))))
    data = f"\ufeff{line}\r\n{line} \n{line}".encode()
    lines = replay(rule(), data)["lines"]
    assert (lines["total"], lines["unreadable"], lines["first_unreadable"]["line"]) == (3, 1, 2)


PIECES = st.sampled_from(['"', "\\", "] ", " [", "\0", "\r", "{", "[]", "\\ud800", "1e999", ":"])


@given(st.sampled_from(LINES), st.integers(0, 120), st.integers(0, 9), PIECES | st.text())
def test_damaged_line_is_a_request_or_unreadable(tmp_path, line, at, cut, text):
    (path := tmp_path / "log").write_bytes((line[:at] + text + line[at + cut :]).encode())
    with ExitStack() as cleanup:
        log = Log(LogFile(str(path), cleanup), Parser([], {}), {})
        assert len(list(log.entries(0))) + log.unreadable == log.lines > 0


def test_logs_are_merged_by_time_in_any_order(replay, monkeypatch):
    monkeypatch.setattr(ordering, "MAX_HELD", 10)
    even, odd, later = ([combined(30 * n) for n in its] for its in (
        range(0, 600, 2), range(1, 600, 2), range(600, 900)))  # fmt: skip
    found = replay(rule(burst=1), later, gzip.compress("\n".join(odd).encode()), even)
    assert (found["requests"]["served"], found["lines"]["late"]) == (900, 0)


def test_lines_a_little_out_of_order_are_put_back(replay, monkeypatch):
    monkeypatch.setattr(ordering, "MAX_HELD", 10)
    chance = random.Random(1)
    order = sorted(range(200), key=lambda n: n + chance.uniform(0, 10))
    found = replay(rule(burst=1), [combined(30 * n) for n in order])
    assert (found["requests"]["served"], found["lines"]["late"]) == (200, 0)


def test_line_that_is_too_late_is_left_out_and_counted(replay, monkeypatch):
    monkeypatch.setattr(ordering, "MAX_HELD", 10)
    found = replay(rule(burst=1), [combined(30 * n) for n in [*range(1, 50), 0]])
    assert (found["requests"]["total"], found["requests"]["refused"]) == (49, 0)
    assert "too far out of order: 1." in found["notes"][0]


def test_stray_date_in_the_future_makes_no_line_late(replay, monkeypatch):
    monkeypatch.setattr(ordering, "MAX_HELD", 10)
    lines = [combined(n) for n in range(300)]
    assert replay(rule(), [combined(10**9), *lines], lines)["lines"]["late"] == 0


@pytest.mark.parametrize(("length", "most"), [(200, 50_000), (MAX_LINE, 400)])
def test_lines_that_are_held_are_bounded_in_number_and_size(length, most):
    entries = ((n, 0, n, length, {}) for n in range(60_000))
    next(ordering.in_order([entries]))
    assert next(entries)[0] <= most + 1
