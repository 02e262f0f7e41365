import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.replay.logs import ANN, BOB, combined, rule, top


def test_report_has_a_row_for_each_rule_and_for_its_clients(run):
    rules = rule("all", ban="1m") + rule("plan", key="header:X-Api-Key")
    result = run(
        rules, [*[combined()] * 5, "junk", *[combined(client=BOB)] * 3], options=["--top", 1]
    )
    rows = [" ".join(line.split()) for line in result.out.splitlines()]
    assert (result.status, result.err) == (0, "")
    assert [row for row in rows if row] == [
        "From 2026-03-02 12:00:00 to 2026-03-02 12:00:00 UTC",
        "Requests: 8 (4 served, 4 refused, 0 blocked, 0 exempt)",
        "Rule Rate Requests Refused Clients hit Spares 99.9%",
        "all 2/minute 8 4 (50.00%) 2 of 2 5/minute",
        "Rule Client Refused Requests First refused at",
        f"all {ANN} 3 5 1.log:3",
        "Rule plan is not replayed: 1.log has no header:x-api-key; if it is logged, give its "
        "--field.",
        "Unreadable lines: 1 of 9. The first is 1.log, line 6: it is not in the common or combined "
        "format, nor a JSON object on one line: junk",
        "Rule all: bans: 2.",
    ]


def test_keys_and_lines_stay_text_in_a_terminal(run):
    lines = [combined(agent="\\x1b[2J[bold]\\n\\xff\u202e")] * 3 + ["\x1b]0;title\x07"]
    out = run(rule(key="header:User-Agent"), lines, options=["--show-keys"]).out
    assert "\\x1b[2J[bold]\\n\ufffd\\u202e" in out
    assert "\\x1b]0;title\\x07" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("spare", ["0", "101", "nan", "most"])
def test_spare_must_be_a_percentage(run, spare):
    assert "--spare" in run(rule(), [combined()], options=["--spare", spare]).failure


def test_progress_goes_to_a_terminal_and_leaves_the_json_clean(tmp_path):
    (tmp_path / "rules.toml").write_text(rule())
    (tmp_path / "log").write_text(f"{combined()}\n" * 3)
    words = [sys.executable, "-m", "pyguard.cli", "replay", "rules.toml", "log", "--json"]
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        with open(theirs, "wb") as stderr:
            env = {"TERM": "xterm"} | {k: v for k, v in os.environ.items() if "PYGUARD" in k}
            out = subprocess.check_output(words, cwd=tmp_path, stderr=stderr, env=env)
        drawn = b""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := terminal.read(4096):
                drawn += chunk
    assert b"3 lines" in drawn
    assert b"100%" in drawn
    assert top(json.loads(out)) == {ANN: 1}
