"""Both paths of the platform layer. A process chooses one as it starts, so each test starts one."""

import ctypes
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from pyguard._runtime import platform
from tests.support.processes import run_python
from tests.support.servers import ROOT

START = """
import os, pytest
from pyguard import Guard
from pyguard._runtime import platform
from pyguard._native.shm import mapping
"""
OPEN_A_FILE = "fd = os.open(os.environ['PYGUARD_STATE_DIR'], os.O_RDWR | os.O_CREAT)\n"


@pytest.fixture
def posix(monkeypatch):
    monkeypatch.setenv("PYGUARD_POSIX", "1")


@pytest.fixture(params=["0", "1"], ids=["linux", "posix"])
def either(request, monkeypatch):
    monkeypatch.setenv("PYGUARD_POSIX", request.param)
    return request.param == "1"


def output(code, start=""):
    result = run_python(START + start + textwrap.dedent(code))
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.servers  # some of them start the last release
def test_state_files_behave_the_same_on_the_posix_path(posix):
    # These two need to tell a signal that faulthandler raised anew from one that was sent.
    skipped = "not (no_bus_error and faulthandler-last) and not another_worker_has_repaired"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/state", "-k"]
    result = subprocess.run([*command, skipped], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def test_posix_path_needs_nothing_of_linuxs(posix, monkeypatch, tmp_path):
    monkeypatch.delenv("PYGUARD_STATE_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = """
    from pyguard._overload.sampler import HostSampler
    from pyguard.testing import FakeClock
    import pathlib, psutil

    vars(os).pop("memfd_create", None)  # a Python that was built on an old glibc lacks it
    del os.posix_fallocate, os.sched_getaffinity
    for clock in (None, FakeClock()):
        limiter = Guard("api", max_keys=10, clock=clock).limiter("daily", "1/day")
        if os.fork() == 0:
            os._exit(limiter.allow())
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 1 and not limiter.allow()
    cpu, memory = HostSampler(root=pathlib.Path(os.environ["TMPDIR"]))()
    assert 0 <= cpu and 0 < memory < 1
    """
    output(code)
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".pyguard"]


def test_boot_id_is_the_same_in_every_process(either):
    first, second = (output("print(platform.boot_id().hex())") for _ in range(2))
    assert first == second != bytes(36).hex()
    assert len(bytes.fromhex(first)) == 36


def test_boot_id_is_the_sessions_uuid_where_there_is_one(monkeypatch):
    uuid = b"0A1B2C3D-0000-4000-8000-0123456789AB"

    def sysctlbyname(name, buffer, *_):
        buffer.value = {b"kern.bootsessionuuid": uuid}[name]

    monkeypatch.setattr(platform, "USES_LINUX", False)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert platform.boot_id() == uuid


def test_only_linux_holds_the_room_that_it_reserves(either):
    code = """
    mapping.reserve(fd, 1_000_000)
    assert os.fstat(fd).st_size >= 1_000_000
    print(os.fstat(fd).st_blocks * 512 >= 1_000_000)
    """
    opening = "fd = os.open('/dev/shm', os.O_TMPFILE | os.O_RDWR)\n"
    assert output(code, opening) == str(not either)


@pytest.mark.parametrize("written", [100, 99_999, 100_000, 100_001])
def test_reserving_changes_nothing_that_is_written(either, written):
    code = f"""
    os.write(fd, b"x" * {written})
    mapping.reserve(fd, 100_000)
    assert os.pread(fd, 10**7, 0).rstrip(b"\\0") == b"x" * {written}
    """
    output(code, OPEN_A_FILE)


def test_starting_worker_spares_the_longest_live_config_in_every_region(either):
    code = """
    from pyguard._native.shm.control import ControlBlock
    from pyguard._native.shm.host import Host, file_size
    from pyguard._state.header import Header

    fd, header, config = platform.nameless_file(), Header.new(10), b"x" * (2**21 - 1)
    mapping.reserve(fd, file_size(10))
    control = ControlBlock(Host(fd, header.pack(), 10, header.secret))
    with pytest.raises(OSError, match="no room"):
        control.replace_live_config(0, config + b"x")
    for _ in range(20):
        assert control.replace_live_config(control.read_live_config()[0], config)
        mapping.reserve(fd, file_size(10))
        assert control.read_live_config()[1] == config
    """
    output(code)


def test_posix_path_refuses_more_than_the_disk_has(posix):
    code = """
    disk = os.fstatvfs(fd)
    with pytest.raises(OSError, match="No space left"):
        mapping.reserve(fd, (disk.f_blocks + 1) * disk.f_frsize)
    assert os.fstat(fd).st_size == 0
    """
    output(code, OPEN_A_FILE)


def test_worker_gives_up_on_a_file_that_keeps_faulting_and_still_limits(either):
    code = """
    limiter = Guard("api", max_keys=10).limiter("daily", "1/day")
    (file,) = os.scandir(os.environ["PYGUARD_STATE_DIR"])
    regrown = 0
    for _ in range(1010):
        os.truncate(file, 0)
        limiter.allow()
        assert not limiter.allow()
        regrown += os.path.getsize(file) > 0
    print(regrown)
    """
    assert output(code) == "1000"


def test_only_linux_knows_how_long_a_connection_has_waited(either):
    code = """
    import socket, time
    from pyguard import Overload
    from pyguard.middleware import WSGIMiddleware
    from wsgiref.simple_server import demo_app

    app = WSGIMiddleware(demo_app, Guard("api", overload=Overload(max_wait=0.01), max_keys=10))
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    connection = server.accept()[0]
    connection.recv(100)
    time.sleep(0.1)  # the kernel's clock cannot be injected, and longer does no harm
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "gunicorn.socket": connection}
    app(environ, lambda status, headers: print(status[:3]))
    """
    assert output(code) == ("200" if either else "503")
