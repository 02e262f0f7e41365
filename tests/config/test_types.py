"""mypy accepts valid settings and flags mistakes in them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pyguard
import pyguard._native
from pyguard._native.http.headers import STYLES
from pyguard._native.overload.shedding import PRIORITIES
from pyguard._native.ratelimit.charges import ON_OUTAGE
from pyguard.config.rule import OnOutage, Priority

VALID = """\
from datetime import timedelta
from ipaddress import ip_network
from pathlib import Path
import pyguard
from pyguard import Guard, Overload, Rule
Rule("a", path=["/a"], methods="POST", rate=(5, 60), wait=timedelta(seconds=1), on_outage="deny")
Rule("a", rate=lambda request: "1/s", key=["ip", lambda request: request.path], priority="low")
Rule("a", concurrency="auto", breaker={"min_calls": 3}, charge_when=lambda status: status == 401)
Guard("a", [Rule("a", rate="1/s"), {"name": "b", "rate": "1/s"}], headers="legacy")
Guard("a", exempt=["/healthz", ip_network("10.0.0.0/8"), lambda request: request.path == "/"])
Guard("a", exempt=lambda request: request.path == "/", trusted_proxies=2, state_dir=Path("a"))
Guard("a", exempt="/healthz", trusted_proxies=["unix"], clock=pyguard.testing.FakeClock())
Guard("a", overload=Overload("250ms", 0.9, None, sampler=lambda: (0.5, 0.5)))
Guard("a").limiter("a", "1/s", on_outage="share", exact=False)
Rule("a", rate="1/s", exact=False)
""".splitlines()
MISTAKES = """\
Rule("a", rat="1/s")
Rule("a", "1/s")
Rule("a", priority="urgent")
Rule("a", rate="1/s", on_outage="open")
Rule("a", rate="1/s", exact="no")
Rule("a", rate="1/s").rate = "2/s"
Guard("a", trusted_proxy="unix")
Guard("a", trusted_proxies=1.5)
Guard("a", headers="ieft")
Guard("a", exempt=5)
Guard("a").limiter("a", "1/s", on_outage="open")
Guard("a").breaker("a", probe=1)
Overload(max_wat=1)
""".splitlines()


def test_mypy_flags_every_mistake_and_nothing_else(tmp_path):
    # mypy cannot follow package-dir, so it is given the package as the wheel lays it out.
    for package in (pyguard, pyguard._native):
        shutil.copytree(
            Path(package.__file__).parent,
            tmp_path.joinpath(*package.__name__.split(".")),
            ignore=shutil.ignore_patterns("*.so", "*.c", "__pycache__"),
            dirs_exist_ok=True,
        )
    lines = VALID + MISTAKES
    (tmp_path / "app.py").write_text("\n".join(lines))
    options = ["--strict", "--follow-imports=silent", "--no-site-packages"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "app.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    flagged = {lines[int(n) - 1] for n in re.findall(r"app.py:(\d+): error", done.stdout)}
    assert flagged == set(MISTAKES), done.stdout + done.stderr


def test_literal_types_list_the_choices_that_the_core_accepts():
    assert set(get_args(Priority)) == set(PRIORITIES)
    assert set(get_args(OnOutage)) == set(ON_OUTAGE)
    assert set(get_args(get_type_hints(pyguard.Guard.__init__)["headers"])) == set(STYLES)
