import hashlib
import os
import subprocess
import sys
import sysconfig
import zlib
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

from pyguard import Overload, Rule
from pyguard.cli import pyguard
from pyguard.cli.target import Target
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import WSGIClient
from tests.support.processes import run_python

DAILY = Rule("daily", rate="2/day")


def test_installed_command_reads_another_process(make_client):
    make_client(DAILY).statuses(3)
    program = Path(sysconfig.get_path("scripts"), "pyguard")
    done = subprocess.run([program, "status"], capture_output=True, text=True, check=True)
    assert ["daily", "2", "1", "rate", "1", "0", "0"] in map(str.split, done.stdout.splitlines())


def test_a_guard_imports_none_of_the_commands_libraries():
    run_python(
        "import sys, pyguard; pyguard.Guard('api', max_keys=1).stats()\n"
        "assert not {'click', 'rich', 'prometheus_client'} & sys.modules.keys()"
    )


@pytest.mark.parametrize("command", [*pyguard.commands, "rules push", "rules show", "rules clear"])
def test_every_command_has_help(cli, command):
    result = cli(*command.split(), "--help")
    assert (result.status, result.out.split()[:3]) == (0, ["Usage:", "pyguard", command.split()[0]])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("stat", "No such command"),
        ("rules", "Missing command"),
        ("status -g tset", 'did you mean "test"'),
        ("status -g \udcff", "--guard"),
        ("top -i nan", "number of seconds"),
        ("metrics --port 0 --bind a..b", "not an address"),
        ("breaker ajar b", "is not one of"),
        ("breaker open enjine", 'did you mean "engine"'),
        ("breaker open engine --for 10parsecs", "unknown unit"),
        ("breaker auto engine --for 1s", "goes with open or close"),
        ("reset dialy", 'did you mean "daily"'),
        ("reset daily nonsense", "address is like"),
        ("reset daily a b", "one key for each of ip"),
        ("explain GET nowhere", "a method and a path"),
        ("explain GET / -H nocolon", "A header is like"),
        ("rules push missing.toml", "No such file"),
        ("check missing.toml", "No such file"),
    ],
)
def test_mistake_gets_one_line(cli, make_guard, words, expected):
    make_guard(DAILY).breaker("engine")
    assert expected in cli(*words.split()).failure


def test_nothing_is_made_where_no_guard_runs(cli, state_dir):
    assert "no guard is running" in cli("status").failure
    assert not state_dir.exists()


def test_guard_is_chosen_by_name_and_directory(cli, make_guard, tmp_path):
    for name in "ab":
        make_guard(name=name)
    make_guard(name="c", state_dir=tmp_path / "other")
    assert 'several guards: "a", "b"' in cli("status").failure
    assert cli("status", "--json", "-g", "b").json["name"] == "b"
    assert cli("--state-dir", tmp_path / "other", "status", "--json").json["name"] == "c"


def test_operators_own_environment_is_not_taken_for_the_guards(cli, make_guard, monkeypatch):
    make_guard(DAILY)
    monkeypatch.setenv("PYGUARD_REDIS", "nonsense")
    assert "on this host" in cli("reset", "daily").out


def test_stopped_guard_is_used_only_when_asked_for(cli, make_client, make_guard):
    client = make_client(DAILY)
    client.get()
    client.guard.close()
    assert 'no worker of "test" is running' in cli("status").failure
    assert cli("status", "--stopped", "--json").json["rules"]["daily"]["served"] == 1
    make_guard(name="live")
    assert cli("status", "--json").json["name"] == "live"


def test_read_only_guard_does_not_keep_a_service_from_resizing(make_guard, workers):
    make_guard().close()
    workers.hold(lambda: Target(stopped=True).attach())
    assert make_guard(max_keys=2000).stats()["keys"]["max_keys"] == 2000
    with Target().attach() as read_only:
        assert read_only.snapshot()["keys"]["max_keys"] == 2000


def test_damaged_file_is_reported_and_left(cli, make_guard, state_dir):
    make_guard().close()
    (path,) = state_dir.iterdir()
    path.write_bytes(b"junk")
    assert "is damaged" in cli("status").failure
    assert path.read_bytes() == b"junk"


def test_state_is_for_its_user_and_root(cli, make_guard, state_dir, monkeypatch):
    make_guard(redis="redis://:s3cret@127.0.0.1:1").close()
    (path,) = state_dir.iterdir()
    assert (path.stat().st_mode & 0o777, state_dir.stat().st_mode & 0o777) == (0o600, 0o700)
    if os.geteuid() == 0:
        os.chown(path, 54321, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert "belongs to another user" in cli("status", "--stopped").failure
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert cli("status", "--stopped", "--json").json["name"] == "test"


def test_manifest_is_written_only_when_it_differs_and_the_newest_wins(cli, make_guard):
    def start(rule):
        guard = make_guard(rule)
        guard.limiter("sms", "5/hour")
        guard.breaker("engine", concurrency=2, on_change=print)
        return guard._parts.publisher.control.read_manifest()[0]

    assert start(DAILY) == start(DAILY) != start(Rule("daily", rate="3/day"))
    assert cli("rules", "show", "--json").json["rules"] == [{"name": "daily", "rate": "3/day"}]


def test_many_view_limits_take_few_writes_of_the_manifest(cli, make_guard):
    guard = make_guard()
    extension = FlaskGuard(guard)
    with mock.patch("zlib.compress", wraps=zlib.compress) as writes:
        for number in range(400):
            extension.limit("5/day", name=f"v{number}")(lambda: "ok")
        WSGIClient(guard).get()
    assert writes.call_count < 40
    assert len(cli("rules", "show", "--json").json["rules"]) == 400


def test_workers_that_start_together_all_leave_their_limiters(make_guard, workers):
    workers.race(6, lambda number: make_guard(DAILY).limiter(f"l{number}", "1/day").allow())
    with Target(stopped=True).attach() as read_only:
        assert sorted(read_only.description["limiters"]) == [f"l{number}" for number in range(6)]


def test_settings_survive_the_manifest(make_guard):
    paths = ["/a/{id}/%2A%20x/<path:rest>", "/b/<int:id>/*", "/"]
    guard = make_guard(
        Rule("r", path=iter(paths), methods={"post"}, rate="1/s", wait=timedelta(seconds=2)),
        Rule("b", breaker={"slow": timedelta(seconds=1), "ignore": KeyError}, max_wait="1s"),
        exempt=["/up/", "/static/*", "2001:db8::/32"],
        trusted_proxies=["10.0.0.0/8", "unix"],
        overload=Overload(None, sampler=lambda: (0, 0)),
    )
    with Target().attach() as read_only:
        ours, theirs = read_only.settings, guard._parts.settings
    assert (ours.exempt, ours.trusted_proxies) == (theirs.exempt, theirs.trusted_proxies)
    assert ours.rules[0]._parsed._replace(rates=()) == theirs.rules[0]._parsed._replace(rates=())
    assert ours.rules[1]._parsed.breaker == {"slow": 10**9}


@pytest.mark.parametrize(
    "words", ["status", "top -n 1 -i 0.05", "rules show", "explain GET /", "metrics", "reset x"]
)
def test_names_reach_a_terminal_as_text(cli, make_guard, monkeypatch, words):
    make_guard(Rule("[blink]:smile:\x1b]0;x\x07", rate="1/s"), name="[/]\x1b[2J")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: words == "metrics")
    result = cli(*words.split())
    assert r"[blink]:smile:\x1b]0;x\x07" in result.out + result.err
    assert not {"\x1b", "\x07"} & set(result.out + result.err)


def test_long_manifest_and_live_config_keep_apart(cli, make_guard):
    names = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(500)]
    make_guard().publish('[[rules]]\nname = "published"\nrate = "1/s"')
    for count in range(491, 501):  # enough to go round the regions
        make_guard(*(Rule(name, rate="1/s") for name in names[:count]))
    shown = cli("rules", "show", "--json").json["rules"]
    assert [rule["name"] for rule in shown] == [*names, "published"]
