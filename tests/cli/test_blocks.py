import io
import sys

import pytest

from pyguard import Rule
from tests.control.test_blocks import BAD, GOOD, PROXY, RANGE, addresses, blocked, is_blocked
from tests.support.waiting import wait_until

LIST = f'# feed\n\n{RANGE} ; SBL1\n  {GOOD}\t# ours\n"2001:db8::/32",\n{GOOD}'


def test_range_is_blocked_listed_explained_and_unblocked(cli, make_client):
    client = make_client(Rule("all", rate="5/day"))
    assert cli("block", RANGE, "--for", "1h").out == f"{RANGE} is blocked for 1 h on this host.\n"
    assert client.get(peer=BAD).status == 403
    assert cli("blocks").out.startswith(f"{RANGE}  # for ")
    assert [each["range"] for each in cli("blocks", BAD, "--json").json] == [RANGE]
    assert cli("blocks", GOOD, "--json").json == []
    assert cli("status").row("Blocks")[1:] == ["1", "in", "force,", "1", "refused"]
    assert f"Refused before any rule: {RANGE}" in cli("explain", "GET", "/", "-c", BAD).out
    assert cli("explain", "GET", "/", "-c", GOOD, "--json").json["blocks"] == []
    assert f"part of {RANGE}" in cli("unblock", BAD).failure
    assert cli("unblock", RANGE).out == f"{RANGE} is unblocked on this host.\n"
    assert client.get(peer=BAD).status == 200


def test_unblock_says_what_is_still_refused_and_what_was_not_blocked(cli, make_guard):
    make_guard().block([RANGE, BAD])
    assert cli("unblock", BAD, GOOD).out.splitlines()[1:] == [
        f"{BAD}/32 is still refused: {RANGE} is blocked until unblocked.",
        f"{GOOD}/32 had no block of its own.",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_is_read_as_people_save_it(cli, make_guard, tmp_path, encoding, newline):
    guard = make_guard()
    (path := tmp_path / "list").write_bytes(LIST.replace("\n", newline).encode(encoding))
    assert cli("block", "-f", path).out == "3 ranges are blocked on this host.\n"
    assert set(blocked(guard)) == {RANGE, f"{GOOD}/32", "2001:db8::/32"}


@pytest.mark.parametrize("words", [["-"], ["--file", "-"]])
def test_unblock_reads_the_list_from_the_standard_input(cli, make_guard, monkeypatch, words):
    (guard := make_guard()).block([RANGE, "2001:db8::1/128"], "1h")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(cli("blocks").out.encode())))
    assert cli("unblock", *words).status == 0
    assert blocked(guard) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{GOOD}\n\n{BAD}/24", f'line 3: range "{BAD}/24": it has host bits'),
        (f"{GOOD} - {BAD}", "line 1: range"),
        ("<html>", "not an address"),
        ("# nothing", "no range"),
        ("\n".join(addresses(10_001)), "at most 10,000"),
    ],
    ids=["host bits", "span", "error page", "empty", "too long"],
)
def test_bad_file_changes_nothing(cli, make_guard, tmp_path, text, cause):
    guard = make_guard()
    (path := tmp_path / "list").write_text(text)
    assert cause in cli("block", "-f", path).failure
    assert blocked(guard) == []


def test_block_needs_a_range(cli):
    assert cli("block").status == 2


def test_explain_knows_the_client_header_and_the_blocks_in_the_settings(cli, make_guard):
    make_guard(trusted_proxies=[PROXY], client_header="CF-Connecting-IP", blocks=[RANGE])
    found = cli("explain", "GET", "/", "-c", PROXY, "-H", f"CF-Connecting-IP: {BAD}", "--json").json
    assert found["client"] == BAD
    assert found["blocks"] == [{"range": RANGE, "until": None, "from": "settings"}]


def test_stopped_host_blocks_and_lists_through_redis(cli, make_guard, redis_server, tmp_path):
    make_guard(redis=redis_server.url).close()
    there = make_guard(redis=redis_server.url, state_dir=tmp_path / "other")
    wait_until(lambda: there.block(GOOD))
    assert GOOD in cli("blocks", "--stopped").out
    assert cli("block", BAD, "--stopped").out.endswith("on every host.\n")
    assert cli("unblock", GOOD, "--stopped").out.endswith("on every host.\n")
    wait_until(lambda: is_blocked(there, BAD) and not is_blocked(there, GOOD))
