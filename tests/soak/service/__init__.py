"""The scan service, with views for uploads and a semaphore. Only the hosts import its modules.

A worker runs the last release if, as it starts, its host's directory has a link to that.
"""

import sys
from pathlib import Path

RELEASE_LINK = "released"
SLOTS = 2  # of the semaphore
HOLD_SECONDS, WAIT_SECONDS = 0.1, 0.2
SAMPLE = bytes(range(251)) * 1200  # more than a server reads with the headers


def choose_release():
    if (link := Path(RELEASE_LINK)).is_symlink():
        sys.path[:0] = [str(link.resolve()), str(link.resolve() / "source")]
