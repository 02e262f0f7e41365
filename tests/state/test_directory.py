import os
import resource
import stat

import pytest

from pyguard import ConfigError
from pyguard._state import directory

NOBODY = 65534


@pytest.fixture
def default_dir(tmp_path, monkeypatch):
    monkeypatch.delenv("PYGUARD_STATE_DIR")
    monkeypatch.setattr(directory, "scratch_directory", lambda: str(tmp_path))
    return tmp_path / f"pyguard-{os.geteuid()}"


def test_state_is_private_whatever_the_umask(spend, default_dir, workers):
    workers.run(lambda: (os.umask(0), spend()))
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (default_dir, *default_dir.iterdir())]
    assert modes == [0o700, 0o600]


def test_names_and_directories_keep_hosts_apart(spend, state_dir, tmp_path):
    names = ["a b", "a-b", "A b", "../a b", "ü", "x" * 60 + "1", "x" * 60 + "2"]
    assert all(spend(name=name) for name in names)
    assert not any(spend(name=name) for name in names)
    assert len(list(state_dir.iterdir())) == len(names)
    assert spend(name="a b", state_dir=tmp_path / "other")


def test_unwritable_directory_is_explained(spend, state_file, workers):
    def as_ordinary_user():
        os.chdir(state_file.parent)
        os.chmod(".", 0o500)
        if os.geteuid() == 0:  # whom no mode stops
            os.chown(".", NOBODY, NOBODY)
            os.seteuid(NOBODY)
        with pytest.raises(ConfigError, match=r"Permission denied.*this user can write"):
            spend(name="new", state_dir=".")

    workers.run(as_ordinary_user)


@pytest.mark.parametrize("room", [0, 64, 100_000])
def test_full_directory_is_explained_and_works_once_there_is_room(spend, workers, room):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(ConfigError, match=r"too full for [\d.]+ MB.*max_keys"):
            spend()

    workers.run(with_little_room)
    assert [spend(), spend()] == [True, False]


def test_lowering_max_keys_helps_when_the_directory_is_full(spend, workers):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000_000, 60_000_000))  # most is holes
        with pytest.raises(ConfigError, match="too full"):
            spend(max_keys=1_000_000)
        assert spend(max_keys=1000)
        with pytest.raises(ConfigError, match="too full"):
            spend(max_keys=1_000_000)
        assert not spend(max_keys=1000)

    workers.run(with_little_room)


def test_another_users_directory_is_refused(spend, state_file, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match=r"belongs to another user.*PYGUARD_STATE_DIR"):
        spend()


def test_another_users_file_in_a_shared_directory_is_refused(spend, state_file, monkeypatch):
    monkeypatch.setattr("pyguard._state.file.state_directory", lambda _: str(state_file.parent))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="file belongs to another user"):
        spend()


def test_directory_that_all_can_write_must_be_sticky(spend, state_file, state_dir):
    state_dir.chmod(0o777)
    with pytest.raises(ConfigError, match="can be written by every user"):
        spend()
    state_dir.chmod(0o1777)
    assert not spend()


def test_link_is_followed_only_if_it_was_asked_for(spend, default_dir, state_dir):
    state_dir.mkdir()
    default_dir.symlink_to(state_dir)
    with pytest.raises(ConfigError, match="is a link"):
        spend()
    assert [spend(state_dir=default_dir), spend(state_dir=state_dir)] == [True, False]


@pytest.mark.parametrize("make", [lambda path: path.touch(), lambda path: path.symlink_to("gone")])
def test_something_else_in_the_directorys_place_is_explained(spend, state_dir, make):
    make(state_dir)
    with pytest.raises(ConfigError, match="is not a directory"):
        spend()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("../precious")])
def test_something_else_in_the_files_place_is_explained(spend, state_file, tmp_path, make):
    (tmp_path / "precious").write_text("kept")
    state_file.unlink()
    make(state_file)
    with pytest.raises(ConfigError, match=f"not a regular file.*{state_file.name}"):
        spend()
    assert (tmp_path / "precious").read_text() == "kept"
