"""Every Python call that only Linux has, each with a path for other POSIX systems.

``platform.h`` does the same for C. ``PYGUARD_POSIX=1`` takes the POSIX paths on Linux too.
"""

import os
import tempfile
from contextlib import suppress

from pyguard._native.shm.mapping import USES_LINUX

_BOOT_ID_BYTES = 36


def scratch_directory() -> str:
    """A directory for temporary files: in memory, where the system has one."""
    if USES_LINUX and os.access("/dev/shm", os.W_OK | os.X_OK):
        return "/dev/shm"
    return tempfile.gettempdir()


def nameless_file() -> int:
    """The descriptor of an empty file that is deleted when it is closed."""
    # A Python that was built on an old glibc lacks it.
    if USES_LINUX and hasattr(os, "memfd_create"):
        return os.memfd_create("pyguard")
    with tempfile.TemporaryFile(dir=scratch_directory()) as file:
        return os.dup(file.fileno())


def boot_id() -> bytes:
    """36 bytes that identify this boot of the machine; zeros if they cannot be read."""
    found = b""
    with suppress(OSError):
        found = _linux_boot() if USES_LINUX else _session_uuid() or _boot_time()
    return found.ljust(_BOOT_ID_BYTES, b"\0")


def _linux_boot() -> bytes:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read(_BOOT_ID_BYTES)


def _session_uuid() -> bytes:
    """macOS's boot id. Unlike the time of the boot, it stays the same when the clock is set."""
    import ctypes  # some builds of Python lack it

    uuid = ctypes.create_string_buffer(_BOOT_ID_BYTES + 1)
    size = ctypes.c_size_t(len(uuid))
    if sysctl := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        sysctl(b"kern.bootsessionuuid", uuid, ctypes.byref(size), None, ctypes.c_size_t(0))
    return uuid.value


def _boot_time() -> bytes:
    import psutil

    return b"%d" % psutil.boot_time()


def clock_offset() -> int:
    """The nanoseconds by which this process's time namespace moves the monotonic clock."""
    if USES_LINUX:
        with suppress(OSError, ValueError), open("/proc/self/timens_offsets", "rb") as file:
            _, seconds, nanoseconds = file.readline().split()
            return int(seconds) * 10**9 + int(nanoseconds)
    return 0


def own_cores() -> frozenset[int]:
    """The numbers of the processors that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if USES_LINUX else range(os.cpu_count() or 1))
