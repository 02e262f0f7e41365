"""Runs tests against the pyguard that is installed in this interpreter.

    python -I scripts/wheels/suite.py {races,quick,full} [PYTEST OPTION...]

They run in a copy of tests/, where the checkout's sources cannot hide the wheel. `full` needs the
dependency group wheel-full of pyproject.toml, and the others need wheel-quick.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPIED = ["benchmarks", "docs", "examples", "tests"]

# Workers that race in shared memory: what differs most between processors and compilers.
RACES = "native/shm/test_races.py native/shm/test_table.py"
# With arithmetic, parsing and calendars. These need no framework and no call that only Linux has.
QUICK = f"""
    {RACES} native/breaker native/ratelimit/test_bucket.py native/gate/test_counting.py
    native/gate/test_slots.py native/gate/test_waiting.py native/http/test_clients.py
    native/http/test_keys.py breaker/test_breaker.py quotas/test_bans.py quotas/test_calendar.py
    quotas/test_charge.py test_limiter.py middleware/test_asgi.py
"""
FULL = """
    native breaker chains/test_breakers.py chains/test_deadlines.py chains/test_time_left.py
    guard quotas runtime semaphore/test_slots.py state test_limiter.py test_metrics.py
    middleware/test_asgi.py middleware/test_wsgi.py middleware/test_gevent.py
    overload/test_backlog.py overload/test_sampler.py overload/test_signals.py
"""
SELECTIONS = {"races": RACES.split(), "quick": QUICK.split(), "full": FULL.split()}
LEFT_OUT = [
    "native/base/test_wall_clock.py",  # it needs a compiler for the target
    "native/http/test_proxy_servers.py",  # and this, more servers
    "native/test_stubs.py",  # and this, the checkout's sources
]


def main(selection: str, *options: str) -> int:
    with tempfile.TemporaryDirectory(prefix="pyguard-suite-") as directory:
        for name in COPIED:
            shutil.copytree(ROOT / name, Path(directory, name))
        shutil.copy(ROOT / "pyproject.toml", directory)
        command = [sys.executable, "-m", "pytest", "-q", "-m", "not servers", "--durations=10"]
        command += [f"--basetemp={directory}/tmp", *options]
        command += [f"--ignore=tests/{path}" for path in LEFT_OUT]
        command += [f"tests/{path}" for path in SELECTIONS[selection]]
        return subprocess.run(command, cwd=directory).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SELECTIONS:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
