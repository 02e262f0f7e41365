"""Checks the pyguard that is installed in this interpreter. It needs nothing else installed.

python -I scripts/wheels/smoke.py [--no-compiler]
"""

import http.client
import importlib
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from wsgiref.simple_server import demo_app, make_server

import pyguard
from pyguard.middleware import WSGIMiddleware

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(pyguard.__file__).resolve().parent


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted}, found {found}")


def check_contents() -> None:
    expect("imported from the checkout", PACKAGE == ROOT / "pyguard", False)
    for source, installed in [("pyguard", PACKAGE), ("_native", PACKAGE / "_native")]:
        for pattern in ("*.lua", "*.pyi", "py.typed", "*.py"):
            names = [path.relative_to(ROOT / source) for path in (ROOT / source).rglob(pattern)]
            expect("missing files", [each for each in names if not (installed / each).exists()], [])
    for source in ROOT.glob("_native/*/*.pyx"):
        importlib.import_module(f"pyguard._native.{source.parent.name}.{source.stem}")
    # Its lock is private to one process, so it cannot guard memory that workers share.
    users = [path.name for path in PACKAGE.rglob("*.so") if b"libatomic" in path.read_bytes()]
    expect("modules that use libatomic", users, [])


def check_an_app_is_guarded(state_dir: str) -> None:
    guard = pyguard.Guard("app", [pyguard.Rule("all", rate="2/day")], state_dir=state_dir)
    statuses = []
    with guard, make_server("127.0.0.1", 0, WSGIMiddleware(demo_app, guard)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for _ in range(3):
            client = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=60)
            client.request("GET", "/")
            with client.getresponse() as answer:
                answer.read()
                statuses.append(answer.status)
        server.shutdown()
    expect("statuses", statuses, [200, 200, 429])


def check_workers_share_a_limit(state_dir: str) -> None:
    """The atomic instructions are what differs most between processors and compilers."""
    with pyguard.Guard("race", state_dir=state_dir) as guard:
        limiter = guard.limiter("daily", "1/day", burst=10_000)
        workers = []
        for _ in range(4):
            if (pid := os.fork()) == 0:
                for _ in range(10_000):
                    limiter.allow()
                os._exit(0)
            workers.append(pid)
        expect("workers' exit statuses", [os.waitpid(pid, 0)[1] for pid in workers], [0] * 4)
        counts = guard.stats()["limiters"]["daily"]
        expect("served and refused", (counts["served"], counts["refused"]), (10_000, 30_000))


if __name__ == "__main__":
    if "--no-compiler" in sys.argv:
        expect("compilers", [name for name in ("cc", "gcc", "clang") if shutil.which(name)], [])
    check_contents()
    with tempfile.TemporaryDirectory() as directory:
        check_workers_share_a_limit(directory)
        check_an_app_is_guarded(directory)
    print(f"{PACKAGE} works")
