import os
import re
import subprocess
import sys

import psutil

from tests.support.servers import ROOT
from tests.support.waiting import wait_until


def test_fleet_demo_shows_what_it_says_and_leaves_nothing_behind(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("fleet"))
    command = [sys.executable, "-m", "examples.scan_service.fleet_demo"]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | {"TMPDIR": scratch}, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = process.stdout.readline()
            started = psutil.Process(process.pid).children(recursive=True)
            output += process.stdout.read()
            assert process.wait() == 0, output
        finally:
            process.terminate()
    _, breaker, limit, outage, back = re.split(r"\n\d\. ", output)
    assert "in all: 20 x 200, 40 x 429\n" in limit
    assert re.findall(r"refuses after (\d+)", breaker) == ["5", "3", "0"]
    assert "in all: 90 x 200;" in outage
    assert "still limited: 20 x 200, 10 x 429\n" in outage
    assert "rejoined" in back
    hosts = [int(pid) for pid in re.findall(r"\(pid (\d+)\)", output)]
    assert len(started) >= 3
    wait_until(lambda: not any(map(psutil.pid_exists, hosts + [each.pid for each in started])))
    assert os.listdir(scratch) == []
