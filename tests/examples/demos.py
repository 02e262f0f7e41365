"""Runs a demo, and finds what it leaves running."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.support.servers import ROOT


@contextmanager
def running_demo(module, scratch):
    command = [sys.executable, "-m", f"examples.scan_service.{module}"]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def survivors(output):
    """The living members of the process groups that the demo says it started."""
    groups = {int(pid) for pid in re.findall(r"\(pid (\d+)\)", output)}
    assert len(groups) >= 2
    found = []
    for process in psutil.process_iter():
        try:
            if os.getpgid(process.pid) in groups and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except (ProcessLookupError, psutil.NoSuchProcess):
            continue
    return found
