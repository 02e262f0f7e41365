"""A server that starts as root, and whose workers become another user.

Run as root, these tests change user. Otherwise the same user is told at first that it is root.
"""

import os
import tempfile
from pathlib import Path

import pytest

from pyguard import ConfigError
from pyguard._native.shm.mapping import USES_LINUX
from pyguard._state import directory
from pyguard._state.logins import with_login

IS_ROOT = os.geteuid() == 0
USER = 65534 if IS_ROOT else os.geteuid()


@pytest.fixture
def home(monkeypatch):
    """Root's directory, which the service's user can enter."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # TMPDIR may be private to root
        os.chmod(path, 0o755)
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        yield Path(path)


@pytest.fixture
def users_dir(home, monkeypatch):
    (path := home / "state").mkdir(0o700)
    os.chown(path, USER, -1)
    if not IS_ROOT:  # then nothing on the way to it is root's
        monkeypatch.setattr(directory, "_anyone_could_make", lambda _: False)
    return path


@pytest.fixture
def as_user(workers):
    def drop_and_call(function):
        os.setuid(USER)
        os.geteuid = os.getuid
        return function()

    return lambda function: workers.run(drop_and_call, function)


def test_root_and_the_directorys_owner_are_one_host(spend, users_dir, as_user):
    assert spend(state_dir=users_dir)
    assert not as_user(lambda: spend(state_dir=users_dir))
    assert not spend(state_dir=users_dir, max_keys=50)  # which makes a new file
    assert not as_user(lambda: spend(state_dir=users_dir, max_keys=50))
    assert [path.stat().st_uid for path in users_dir.iterdir()] == [USER]


@pytest.mark.parametrize("way", ["directly", "by-a-link"])
def test_root_refuses_a_directory_that_anyone_could_have_made(spend, home, way):
    (shared := home / "shared").mkdir()
    shared.chmod(0o1777)
    planted = (shared if way == "directly" else home) / "state"
    planted.mkdir()
    os.chown(planted, USER, -1)
    if way == "by-a-link":
        (shared / "state").symlink_to(planted)
        os.lchown(shared / "state", USER, -1)
    with pytest.raises(ConfigError, match="belongs to another user"):
        spend(state_dir=shared / "state")


def test_worker_finds_the_guard_that_was_loaded_as_root(
    make_guard, spend, users_dir, as_user, monkeypatch
):
    monkeypatch.delenv("PYGUARD_STATE_DIR")
    monkeypatch.setattr(directory, "default_directory", lambda: str(users_dir / f"{os.geteuid()}"))
    if not IS_ROOT:  # root's directory cannot be made
        monkeypatch.setattr(
            "pyguard._state.file.state_directory",
            lambda _: str(users_dir) if os.geteuid() == 0 else directory.state_directory(""),
        )
    assert make_guard().limiter("daily", "1/day").allow()
    assert not as_user(spend)


def test_login_that_root_loaded_is_for_the_directorys_owner_alone(make_guard, users_dir, workers):
    def password(user):
        os.setuid(user)
        return with_login(manifest["redis"], manifest["logins"])["options"]["password"]

    guard = make_guard(state_dir=users_dir, redis="redis://:s3cret@127.0.0.1:1")
    manifest = guard._parts.manifest.read()
    assert (workers.run(password, USER) == "s3cret") == USES_LINUX
    assert not IS_ROOT or workers.run(password, USER - 1) != "s3cret"
