import os
import re

import psutil

from tests.examples.demos import running_demo, survivors
from tests.support.waiting import wait_until


def test_fleet_demo_shows_what_it_says_and_leaves_nothing_behind(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("fleet"))
    with running_demo("fleet_demo", scratch) as process:
        output = process.stdout.readline()
        started = psutil.Process(process.pid).children()
        output += process.stdout.read()
        assert process.wait() == 0, output
    _, breaker, limit, jobs, outage, back = re.split(r"\n\d\. ", output)
    assert "in all: 20 x 200, 40 x 429\n" in limit
    assert re.findall(r"refuses after (\d+)", breaker) == ["5", "3", "0"]
    assert "in all: 3 x 202, 3 x 429; left, as each host has it: [0, 0, 0]\n" in jobs
    assert re.search(r'{"clean": 3}; most scans in the engine at once: [12]\n', jobs)
    assert "in all: 90 x 200;" in outage
    assert "still limited: 20 x 200, 10 x 429\n" in outage
    assert "rejoined" in back
    assert len(started) >= 3
    assert not any(each.is_running() for each in started)
    wait_until(lambda: not survivors(output))
    assert os.listdir(scratch) == []
