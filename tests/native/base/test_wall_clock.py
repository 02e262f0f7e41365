"""Setting the machine's date changes no decision."""

import os
import subprocess

from tests.support.processes import run_python

# The core asks the C library for the time, so that is where the date is moved.
SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

long shift;

int clock_gettime(clockid_t clock, struct timespec *now) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, now);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) now->tv_sec += shift;
    return result;
}
"""

PROGRAM = """
import ctypes, time
from pyguard import Guard, Rule
from tests.support.clients import WSGIClient

guard = Guard("test", [Rule("r", rate="1/day")], headers="legacy", max_keys=100)
limiter, client = guard.limiter("l", "1/day"), WSGIClient(guard)
breaker = guard.breaker("b", min_calls=1, recovery="1 day")
assert limiter.allow() and client.get().status == 200
with breaker.permit() as permit:
    permit.fail()

start = time.time()
for shift in (10**8, -(10**8)):
    ctypes.c_long.in_dll(ctypes.CDLL(None), "shift").value = shift
    answer = client.get()
    # The core sees the new date.
    assert abs(int(answer.headers["X-RateLimit-Reset"]) - (start + shift + 86400)) < 400
    assert 86000 < int(answer.headers["Retry-After"]) <= 86400
    assert not limiter.allow() and 86000 < limiter.check().retry_after < 86400
    assert breaker.state == "open"
"""


def test_jump_of_the_wall_clock_has_no_effect(tmp_path, monkeypatch):
    shim = tmp_path / "shim.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", shim, "-ldl"]
    subprocess.run(command, input=SHIM, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {shim}")  # after ASan's
    result = run_python(PROGRAM)
    assert result.returncode == 0, result.stderr
