"""Background work, done for the whole host by one elected worker.

Every worker has a thread that stands by, and takes over when the elected one dies or is frozen.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from pyguard._native.board import NoticeBoard
from pyguard.logs import forgiving, logger
from pyguard.threads import start_real

_TICK_SECONDS = 0.25
_STANDBY_SECONDS = 0.5


class Duty(Protocol):
    """Made when a worker is elected. None of its methods may wait for long."""

    def tick(self) -> None: ...
    def stop(self) -> None: ...


def is_uwsgi_parent() -> bool:
    """It forks without the GIL: a worker born while another thread held that would never run."""
    if (uwsgi := sys.modules.get("uwsgi")) is None or not hasattr(uwsgi, "masterpid"):
        return False
    if master := uwsgi.masterpid():
        return bool(master == os.getpid())
    return bool(uwsgi.worker_id() == 0 and uwsgi.numproc > 1)


class Background:
    def __init__(self, board: NoticeBoard, duties: Sequence[Callable[[], Duty]]) -> None:
        self._board = board
        self._duties = duties
        self._number = int.from_bytes(os.urandom(4))
        self._closed = False

    def start(self) -> None:
        """Once in each process."""
        if is_uwsgi_parent():
            return
        try:
            start_real(forgiving(self._run, "background work", None, "it has ended in this worker"))
        except RuntimeError as error:
            logger().error("background work cannot start in this worker: %s", error)

    def close(self) -> None:
        self._closed = True
        self._board.resign(self._number)

    def _leads(self) -> bool:
        return not self._closed and self._board.lead(self._number)

    def _run(self) -> None:
        while not self._closed:
            if self._leads():
                self._serve()
            time.sleep(_STANDBY_SECONDS)

    def _serve(self) -> None:
        duties: list[Duty] = []
        try:
            duties.extend(make() for make in self._duties)
            ticks = [forgiving(its.tick, "background work", None, "it goes on") for its in duties]
            while self._leads():
                for tick in ticks:
                    tick()
                time.sleep(_TICK_SECONDS)
        finally:
            self._board.resign(self._number)
            for duty in duties:
                duty.stop()
