"""Draws docs/top.svg: `pyguard top` on the scan service, whose engine fails during the run.

.venv/bin/python -m scripts.draw_top
"""

import io
import itertools
import json
import os
import random
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console

from examples.scan_service.servers import ROOT, gunicorn
from pyguard.cli.reports import Watcher, frames
from pyguard.cli.target import Target
from tests.support.redis import RedisServer
from tests.support.zookeeper import ZooKeeperServer

READINGS, ENGINE_FAILS_AT = 21, 14


def send(server, method, path, devices, pause, done):
    while not done.wait(random.expovariate(1 / pause)):
        with suppress(OSError, json.JSONDecodeError):
            server.ask(method, path, b"sample", f"phone-{random.randrange(devices)}")


def main():
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["PYGUARD_STATE_DIR"] = state_dir = str(Path(scratch, "state"))
        engine = stack.enter_context(gunicorn("engine", "--threads", "16", scratch=scratch))
        servers = {
            "ENGINE": engine.address,
            "REDIS_URL": stack.enter_context(RedisServer()).url,
            "REDIS_TIMEOUT": "2s",
            "ZOOKEEPER": stack.enter_context(ZooKeeperServer()).hosts,
        }
        api = stack.enter_context(gunicorn("app", "--workers", "6", scratch=scratch, **servers))
        api.ask("GET", "/healthz")
        done, realtime = threading.Event(), f"/scan/realtime?sha256={'0' * 64}"
        stack.callback(done.set)
        crowd, greedy = ("GET", realtime, 10**6, 0.02), ("GET", realtime, 1, 0.1)
        for client in [crowd] * 3 + [greedy] + [("POST", "/scan/full", 10**6, 0.5)] * 3:
            threading.Thread(target=send, args=(api, *client, done)).start()
        time.sleep(2)
        coming = frames(Watcher(Target(state_dir=state_dir)), 0.5)
        for number, frame in enumerate(itertools.islice(coming, READINGS)):
            if number == ENGINE_FAILS_AT:
                engine.ask("PUT", "/mode/fail")
            console = Console(file=io.StringIO(), record=True, width=128)
            console.print(frame)
    svg = console.export_svg(title="pyguard top", unique_id="top")
    # It would fetch a font.
    while "@font-face" in svg:
        start = svg.index("@font-face")
        svg = svg[:start] + svg[svg.index("}", start) + 1 :]
    (ROOT / "docs/top.svg").write_text(svg)
    print(console.file.getvalue())


if __name__ == "__main__":
    main()
