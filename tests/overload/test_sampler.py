"""Readings from made-up /proc and /sys trees, on a made-up machine of 64 cores and 64 GB."""

import os
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest

from pyguard._overload.sampler import HostSampler

MB = 10**6
Times = namedtuple("Times", "user idle iowait")
MACHINE = (0.25, 0.5)

V2_MOUNT = "30 1 0:26 {} /sys/fs/cgroup{} rw shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNT = "31 1 0:27 {0} /sys/fs/cgroup/{1} rw - cgroup cgroup rw,{1}\n"


def v1_mounts(top, *controllers):
    return "".join(V1_MOUNT.format(top, each) for each in controllers)


def v2(group, seconds, quota=25000, limit=1000 * MB):
    return {
        f"{group}/cpu.max": f"{quota} 100000",
        f"{group}/cpu.stat": f"usage_usec {seconds * 250_000}\nuser_usec 1",
        f"{group}/memory.max": limit,
        f"{group}/memory.current": 980 * MB,
        f"{group}/memory.stat": f"anon 1\ninactive_file {800 * MB}",
    }


def v1(cpu, usage, memory, seconds, quota=25000, limit=1000 * MB):
    return {
        f"{cpu}/cpu.cfs_quota_us": quota,
        f"{cpu}/cpu.cfs_period_us": 100000,
        f"{usage}/cpuacct.usage": seconds * 250_000_000,
        f"{memory}/memory.limit_in_bytes": limit,
        f"{memory}/memory.usage_in_bytes": 980 * MB,
        f"{memory}/memory.stat": f"inactive_file 1\ntotal_inactive_file {800 * MB}",
    }


BOTH = "cpu,cpuacct"
V2 = "0::/pod/app\n", V2_MOUNT.format("/", "")
V1 = f"3:{BOTH}:/app\n2:memory:/app\n", v1_mounts("/", BOTH, "memory")
LIMITED = {
    "v2": (*V2, lambda t: v2("pod/app", t)),
    "v2-namespace": ("0::/\n", V2[1], lambda t: v2(".", t)),
    "v2-limit-above": (*V2, lambda t: v2("pod", t) | v2("pod/app", t, "max", "max")),
    "v2-fullest-counts": (*V2, lambda t: v2("pod", t) | v2("pod/app", t, 50000, 2000 * MB)),
    "v2-odd-mount": (V2[0], "9 1 0:1 / /mnt/\xff rw - ext4 x rw\n" + V2[1], lambda t: v2("pod", t)),
    "v1": (*V1, lambda t: v1(f"{BOTH}/app", f"{BOTH}/app", "memory/app", t)),
    "v1-own-group-on-top": (
        V1[0],
        v1_mounts("/app", BOTH, "memory"),
        lambda t: v1(BOTH, BOTH, "memory", t),
    ),
    "hybrid": (
        "4:cpuacct:/x/y\n3:cpu:/app\n2:memory:/m\n1:name=systemd:/s\n0::/s\n",
        V2_MOUNT.format("/", "/unified") + v1_mounts("/", "cpuset", "cpu", "cpuacct", "memory"),
        lambda t: v1("cpu/app", "cpuacct/x/y", "memory/m", t),
    ),
}
UNLIMITED = {
    "v2": (*V2, lambda t: v2("pod/app", t, "max", "max")),
    "v1": (*V1, lambda t: v1(f"{BOTH}/app", f"{BOTH}/app", "memory/app", t, -1, 2**63 - 4096)),
    "empty-files": (*V2, lambda t: dict.fromkeys(v2("pod/app", t), "")),
    "no-cgroups": ("", "", lambda t: {}),
    "junk": ("junk\n", "junk\n", lambda t: {}),
}


@pytest.fixture
def reading(tmp_path, monkeypatch):
    now = [100]
    memory = SimpleNamespace(total=64_000 * MB, available=32_000 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [Times(*now, 2 * now[0], *now)] * 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))

    def write(folder, files):
        for name, content in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(f"{content}".encode("latin-1"))

    def read(cgroup, mounts, files):
        write("proc/self", {"cgroup": cgroup, "mountinfo": mounts})
        write("sys/fs/cgroup", files(now[0]))
        sampler = HostSampler(tmp_path, lambda: now[0])
        now[0] += 1
        write("sys/fs/cgroup", files(now[0]))
        return sampler()

    return read


@pytest.mark.parametrize("tree", LIMITED)
def test_quarter_of_a_core_is_full_and_idle_cache_is_free(reading, tree):
    assert reading(*LIMITED[tree]) == pytest.approx((1, 0.18))


@pytest.mark.parametrize("tree", UNLIMITED)
def test_without_limits_the_machine_is_read(reading, tree):
    assert reading(*UNLIMITED[tree]) == pytest.approx(MACHINE)


def test_this_machine_can_be_read():
    sampler = HostSampler()
    while not (sample := sampler())[0]:
        sum(range(10**6))
    assert sample[0] > 0
    assert 0 < sample[1] < 1
