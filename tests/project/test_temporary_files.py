"""A state file takes at least 10 MB and the suite makes thousands, so it cannot keep them."""

import subprocess
import sys

from tests.support.servers import ROOT, TIMEOUT

SUITE = """
import pytest

from pyguard import Guard
from tests.support.processes import run_python

WORKER = "import pyguard; print(pyguard.Guard('shop').limiter('login', '1/day').allow('alice'))"
left_open = []


@pytest.mark.parametrize("number", range(3))
def test_with_a_name_so_long_that_pytest_cuts_off_the_number(number, tmp_path_factory):
    assert run_python(WORKER).stdout == "True\\n"
    left_open.append(Guard("shop"))
    assert len(list(tmp_path_factory.getbasetemp().rglob("*.pyguard"))) == 1
"""


def test_passed_test_leaves_the_next_neither_its_file_nor_its_buckets(tmp_path):
    suite = tmp_path / "test_suite.py"
    suite.write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner", suite]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT)
    assert "3 passed" in done.stdout, done.stdout + done.stderr
