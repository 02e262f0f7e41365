"""CPU and memory in use, as shares of what this container, or else this machine, may use."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from pyguard._native.base.syscalls import read_file
from pyguard._runtime.platform import own_cores

_UNREADABLE = (OSError, ValueError, KeyError, IndexError)
_TRANSIENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _groups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and those above it, in the hierarchy that has the controller."""
    try:
        return _find_groups(root, controller)
    except _UNREADABLE as error:
        if isinstance(error, OSError) and error.errno in _TRANSIENT:
            raise  # the result is cached, so a transient error must not decide it
        return []


def _lines(path: Path) -> list[str]:
    """Read a file of the kernel's. Its lines may hold paths, which may be any bytes."""
    return [os.fsdecode(line) for line in read_file(path).splitlines()]


def _find_groups(root: Path, controller: str) -> list[Path]:
    lines, mounts = _lines(root / "proc/self/cgroup"), _lines(root / "proc/self/mountinfo")
    paths = {
        name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")
    }
    is_v1 = controller in paths
    own = PurePosixPath(paths.get(controller if is_v1 else "", "/"))
    for mount in mounts:
        before, _, after = mount.partition(" - ")
        kind, options = after.split()[0], after.split()[-1].split(",")
        if (kind == "cgroup" and controller in options) if is_v1 else kind == "cgroup2":
            top, point = before.split()[3:5]
            # A container may see its own cgroup mounted as the top.
            below = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
            return [root / point.lstrip("/") / part for part in (below, *below.parents)]
    return []


def _number(path: Path, field: str | None = None) -> int:
    lines = _lines(path)
    return int(dict(line.split()[:2] for line in lines)[field] if field else lines[0])


def _cpu_quota(group: Path) -> float:
    """In cores. Raises if there is none."""
    if (group / "cpu.max").exists():
        quota, period = map(int, read_file(group / "cpu.max").split())
    else:
        quota, period = (_number(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    if quota <= 0:
        raise ValueError("no quota")
    return quota / period


def _cpu_seconds(group: Path) -> float:
    if (group / "cpuacct.usage").exists():
        return _number(group / "cpuacct.usage") / 1e9
    return _number(group / "cpu.stat", "usage_usec") / 1e6


def _memory_share(group: Path, installed: int) -> float:
    """The working set: file cache that nobody is using can be dropped, and does not count."""
    if (group / "memory.max").exists():
        limit, used = _number(group / "memory.max"), _number(group / "memory.current")
        idle = _number(group / "memory.stat", "inactive_file")
    else:
        limit, used = (_number(group / f"memory.{name}_in_bytes") for name in ("limit", "usage"))
        idle = _number(group / "memory.stat", "total_inactive_file")
    if not 0 < limit <= installed:
        raise ValueError("no limit")
    return max(used - idle, 0) / limit


def _core_times(root: Path) -> dict[int, tuple[float, float]]:
    """By the core's number: its idle time, which includes waiting for a disk, and all its time.

    psutil is for systems without /proc. It could close a file of the app's: see ``read_file``.
    """
    with suppress(*_UNREADABLE):
        rows = [line.split() for line in _lines(root / "proc/stat") if re.match(r"cpu\d", line)]
        # The columns after these are time spent on guests, which is in the first too.
        ticks = {int(row[0][3:]): [int(each) for each in row[1:9]] for row in rows}
        return {core: (sum(each[3:5]), sum(each)) for core, each in ticks.items()}
    return {
        core: (times.idle + getattr(times, "iowait", 0), sum(times[:8]))
        for core, times in enumerate(psutil.cpu_times(percpu=True))
    }


def _machine_memory(root: Path) -> tuple[int, int]:
    """The bytes installed, and those available."""
    with suppress(*_UNREADABLE):
        path = root / "proc/meminfo"
        return _number(path, "MemTotal:") * 1024, _number(path, "MemAvailable:") * 1024
    memory = psutil.virtual_memory()
    return memory.total, memory.available


class HostSampler:
    """Samples the host: each call returns the CPU used since the last, and the memory in use.

    Of several limits, such as a container's and its pod's, the fullest counts.
    """

    def __init__(self, root: Path = Path("/"), clock: Callable[[], float] = time.monotonic) -> None:
        self._root = root
        self._clock = clock
        cpu, usage = _groups(root, "cpu"), _groups(root, "cpuacct")
        self._cpu_groups = list(zip(cpu, usage, strict=False))  # v1 may mount them apart
        self._memory_groups = _groups(root, "memory")
        self._counters: dict[object, tuple[float, float]] = {}
        self()

    def __call__(self) -> tuple[float, float]:
        before = self._counters
        self._counters = dict(self._quota_counters()) or self._machine_counters()
        shares = [
            (used - before[key][0]) / (available - before[key][1])
            for key, (used, available) in self._counters.items()
            if key in before and available > before[key][1]
        ]
        return max([0, *shares]), self._memory()  # rounding can take an idle share below 0

    def _quota_counters(self) -> Iterator[tuple[object, tuple[float, float]]]:
        """CPU seconds used, and CPU seconds available, from some fixed time."""
        for group, usage in self._cpu_groups:
            with suppress(*_UNREADABLE):
                cores = min(_cpu_quota(group), len(own_cores()))
                yield (group, cores), (_cpu_seconds(usage), self._clock() * cores)

    def _machine_counters(self) -> dict[object, tuple[float, float]]:
        cores, times = own_cores(), _core_times(self._root)
        own = [times[core] for core in cores if core in times] or list(times.values())
        idle, total = sum(each[0] for each in own), sum(each[1] for each in own)
        return {cores: (total - idle, total)}

    def _memory(self) -> float:
        installed, available = _machine_memory(self._root)
        shares = []
        for group in self._memory_groups:
            with suppress(*_UNREADABLE):
                shares.append(_memory_share(group, installed))
        return max(shares, default=1 - available / installed)
