"""A file's times mean something only on the clock that wrote them.

Namespaces need privileges, so these tests change what a process is told of its boot and its clock.
"""

import io
import os
import time

import pytest

from pyguard import ConfigError
from pyguard._runtime import platform
from pyguard._state import header
from pyguard._state.read_only import open_read_only

FIRST, SECOND, HIDDEN = b"1" * 36, b"2" * 36, bytes(36)


@pytest.fixture
def boot(monkeypatch):
    def boot(identity, at=1000, offset=0):
        monkeypatch.setattr(header, "boot_id", lambda: identity)
        monkeypatch.setattr(header, "_booted_at", lambda: at)
        monkeypatch.setattr(header, "clock_offset", lambda: offset)

    return boot


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ((FIRST,), (SECOND, 9000), False),
        ((FIRST,), (SECOND,), False),  # a machine with no battery always boots at the same time
        ((HIDDEN,), (HIDDEN, 9000), False),
        ((FIRST,), (HIDDEN, 9000), False),
        ((FIRST,), (FIRST, 1000, 10**12), False),
        ((FIRST,), (FIRST, 9000), True),  # the wall clock was set
        ((HIDDEN,), (HIDDEN, 1001), True),
        ((HIDDEN,), (FIRST,), True),
    ],
)
def test_unused_file_is_kept_only_on_the_same_clock(spend, boot, caplog, before, after, is_kept):
    boot(*before)
    assert spend()
    boot(*after)
    assert [spend(), spend()] == [not is_kept, False]
    assert not caplog.text


@pytest.mark.parametrize(
    ("first", "second"),
    [((FIRST,), (SECOND,)), ((HIDDEN,), (FIRST, 9000)), ((FIRST,), (HIDDEN, 9000))],
)
def test_container_that_hides_or_invents_the_boot_id_joins_the_others(
    make_guard, spend, boot, state_dir, workers, first, second
):
    boot(*first)
    workers.hold(lambda: make_guard().limiter("daily", "1/day").allow())
    boot(*second)
    assert not spend()
    assert open_read_only(str(next(state_dir.iterdir())))[1]


@pytest.mark.parametrize("other", [(FIRST, 1000, 10**12), (SECOND, 9000)])
def test_file_in_use_on_another_clock_is_refused_and_left(
    make_guard, spend, boot, state_dir, workers, other
):
    boot(FIRST)
    workers.hold(lambda: make_guard().limiter("daily", "1/day").allow())
    (path,) = state_dir.iterdir()
    boot(*other)
    with pytest.raises(ConfigError, match="in use on another monotonic clock"):
        spend()
    with pytest.raises(OSError, match=r"another time namespace|before the last boot"):
        open_read_only(str(path))
    boot(FIRST)
    assert path.exists()
    assert not spend()


def test_workers_that_start_together_after_a_reboot_share_one_file(spend, boot, workers):
    for number in range(5):
        boot(b"%036d" % number, at=1000)
        assert sum(workers.race(8, lambda _: spend())) == 1


def test_sweep_allows_for_another_time_namespace(make_guard, spend, state_file, monkeypatch):
    os.utime(state_file, (0, 0))
    week, now = 7 * 86400 * 10**9, time.monotonic_ns
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "monotonic_ns", lambda: now() + week)
        for module in ("header", "sweep"):
            ahead.setattr(
                f"pyguard._state.{module}.clock_offset", lambda: platform.clock_offset() + week
            )
        make_guard(name="another")
    assert not spend()


def test_offset_is_read_as_linux_writes_it(monkeypatch):
    offsets = b"monotonic          -2 500000000\nboottime            7         0\n"
    monkeypatch.setattr(platform, "USES_LINUX", True)
    monkeypatch.setattr(platform, "open", lambda *_: io.BytesIO(offsets), raising=False)
    assert platform.clock_offset() == -1_500_000_000
    offsets = b""  # masked by a container
    assert platform.clock_offset() == 0
