"""Runs tests against the pyguard that is installed in this interpreter.

    python -I scripts/wheels/suite.py {quick,full} [PYTEST OPTION...]

They run in a copy of tests/, where the checkout's sources cannot hide the wheel. Each selection
needs the dependency group of its name in pyproject.toml: wheel-quick or wheel-full.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPIED = ["benchmarks", "docs", "examples", "tests"]

# What a processor, a compiler or a C library can break: atomics, arithmetic, parsing, locks and
# calendars. These need no framework, no /proc and no call that only Linux has.
QUICK = """
    native/shm/test_races.py native/shm/test_table.py native/base native/breaker
    native/ratelimit/test_bucket.py native/gate/test_counting.py native/gate/test_slots.py
    native/gate/test_waiting.py native/http/test_clients.py native/http/test_keys.py
    native/http/test_properties.py breaker/test_breaker.py quotas/test_bans.py
    quotas/test_calendar.py quotas/test_charge.py test_limiter.py middleware/test_asgi.py
"""
FULL = """
    native breaker chains/test_breakers.py chains/test_deadlines.py chains/test_time_left.py
    guard quotas runtime semaphore/test_slots.py state test_limiter.py test_metrics.py
    middleware/test_asgi.py middleware/test_wsgi.py middleware/test_gevent.py
    overload/test_backlog.py overload/test_sampler.py overload/test_signals.py
"""
SELECTIONS = {"quick": QUICK.split(), "full": FULL.split()}
# They need the checkout's sources, or packages that the group lacks.
LEFT_OUT = ["native/test_stubs.py", "native/http/test_proxy_servers.py"]


def main(selection: str, *options: str) -> int:
    with tempfile.TemporaryDirectory(prefix="pyguard-suite-") as directory:
        for name in COPIED:
            shutil.copytree(ROOT / name, Path(directory, name))
        shutil.copy(ROOT / "pyproject.toml", directory)
        command = [sys.executable, "-m", "pytest", "-q", "-m", "not servers", *options]
        command += [f"--basetemp={os.path.join(directory, 'tmp')}"]
        command += [f"--ignore=tests/{path}" for path in LEFT_OUT]
        command += [f"tests/{path}" for path in SELECTIONS[selection]]
        return subprocess.run(command, cwd=directory).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SELECTIONS:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
