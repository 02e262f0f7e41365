import gc
import os
import shutil
import struct
import weakref
from contextlib import suppress

import pytest

from pyguard import Guard, Overloaded
from pyguard._native.shm.host import HEADER_SIZE
from pyguard._state.file import open_host
from pyguard._state.header import Header


def assert_one_file(directory, max_keys):
    (path,) = directory.iterdir()
    with path.open("rb") as file:
        assert Header.read(file.fileno()).max_keys == max_keys


@pytest.mark.parametrize("found", ["nothing", "damaged", "another-size"])
def test_workers_that_start_together_share_one_file(make_guard, spend, tmp_path, workers, found):
    for attempt in range(5):
        directory = tmp_path / str(attempt)
        if found != "nothing":
            make_guard(state_dir=directory, max_keys=10).close()
        if found == "damaged":
            next(directory.iterdir()).write_bytes(b"junk")
        assert sum(workers.race(12, lambda _, at=directory: spend(state_dir=at))) == 1
        assert_one_file(directory, 1000)


@pytest.mark.parametrize("attempt", range(3))
def test_workers_that_disagree_on_max_keys_share_one_file(spend, state_file, workers, attempt):
    assert not any(workers.race(12, lambda index: spend(max_keys=50_000 + 100 * index)))


@pytest.mark.parametrize("max_keys", [600, 50_000])
def test_new_max_keys_keeps_buckets_breakers_and_counts(make_guard, state_dir, max_keys):
    with make_guard() as guard:
        assert all(map(guard.limiter("daily", "1/day").allow, range(300)))
        breaker = guard.breaker("engine", recovery=3600)
        while breaker.state == "closed":
            with breaker.permit() as permit:
                permit.fail()
    guard = make_guard(max_keys=max_keys)
    assert not any(map(guard.limiter("daily", "1/day").allow, range(300)))
    assert guard.breaker("engine").state == "open"
    assert guard.stats()["limiters"]["daily"] == {"served": 300, "refused": 300}
    assert_one_file(state_dir, max_keys)


def test_max_keys_stays_while_the_file_is_in_use(make_guard, state_file, workers, caplog):
    holder = workers.hold(make_guard)
    with make_guard(max_keys=5000) as guard:
        assert guard.stats()["keys"]["max_keys"] == 1000
    assert "max_keys stays at 1000" in caplog.text
    holder.kill()
    assert make_guard(max_keys=5000).stats()["keys"]["max_keys"] == 5000


@pytest.mark.parametrize("ending", ["closed", "collected"])
def test_second_guard_of_one_name_shares_and_leaves_the_firsts_slots(make_guard, workers, ending):
    def is_full():
        with pytest.raises(Overloaded):
            breaker.permit()

    breaker = make_guard().breaker("engine", concurrency=1)
    with breaker.permit():
        second = Guard("test", max_keys=1000)
        with pytest.raises(Overloaded):
            second.breaker("engine", concurrency=1).permit()
        if ending == "closed":
            second.close()
        del second
        gc.collect()
        make_guard(name="another")  # which sweeps the directory
        workers.run(is_full)


def test_guard_made_while_the_last_is_being_collected_keeps_its_slots(make_guard, workers):
    def is_full():
        with pytest.raises(Overloaded):
            make_guard().breaker("engine", concurrency=1).permit()

    def meanwhile(_):  # as another thread may
        held.append(make_guard().breaker("engine", concurrency=1).permit())

    held, _watch = [], weakref.ref(Guard("test", max_keys=1000)._parts.attachment.host, meanwhile)
    gc.collect()
    assert held
    workers.run(is_full)


def test_guard_made_while_the_last_is_being_closed_still_shares(make_guard, spend, monkeypatch):
    last = make_guard()
    assert spend()

    def open_then_close(*args):
        host = open_host(*args)
        last.close()  # as another thread may
        return host

    monkeypatch.setattr("pyguard._startup.open_host", open_then_close)
    assert not spend()


def test_closing_a_guard_frees_its_slots_and_its_file(make_guard, workers):
    def start_and_close():
        with make_guard() as guard:
            return guard.breaker("engine", concurrency=1).permit()

    workers.hold(start_and_close)
    guard = make_guard(max_keys=5000)
    assert guard.stats()["keys"]["max_keys"] == 5000
    assert guard.breaker("engine", concurrency=1).permit()


def test_guards_leave_no_descriptor_open(spend, state_file, state_dir):
    for size in range(1, 20):
        spend(max_keys=size * 100)
        Guard("dropped", max_keys=10)
    gc.collect()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            assert str(state_dir.resolve()) not in os.readlink(f"/proc/self/fd/{number}")


def _age(path, *, refilled):
    if refilled:
        with path.open("r+b") as file:
            file.seek(HEADER_SIZE)
            file.write(struct.pack("=Q", 1))
    os.utime(path, (0, 0))


@pytest.mark.parametrize("refilled", [True, False])
def test_unused_file_is_swept_once_its_buckets_have_refilled(make_guard, state_file, refilled):
    _age(state_file, refilled=refilled)
    make_guard(name="another")
    assert state_file.exists() != refilled


@pytest.mark.parametrize("user", ["opened-it", "inherited-it"])
def test_file_in_use_is_not_swept(make_guard, state_file, workers, user):
    if user == "opened-it":
        holder = workers.hold(make_guard)
    else:
        with make_guard():
            holder = workers.hold(lambda: None)
    _age(state_file, refilled=True)
    make_guard(name="another")
    assert state_file.exists()
    holder.kill()
    make_guard(name="another")
    assert not state_file.exists()


def test_sweep_takes_abandoned_temporary_files_and_nothing_that_is_not_ours(make_guard, state_file):
    old_draft, new_draft, notes = (
        state_file.with_name(f"{state_file.name}.{end}") for end in ("0" * 16, "1" * 16, "txt")
    )
    for path in (old_draft, new_draft, notes):
        path.touch()
    for path in (old_draft, notes):
        _age(path, refilled=False)
    make_guard()
    assert set(state_file.parent.iterdir()) == {state_file, new_draft, notes}


def test_new_workers_join_those_whose_file_was_deleted(
    make_guard, spend, state_file, state_dir, workers, caplog
):
    first = workers.hold(make_guard)
    shutil.rmtree(state_dir)
    second = workers.hold(make_guard)
    first.kill()
    assert not spend()
    assert "was deleted" in caplog.text
    assert spend(name="another")
    second.kill()
    assert spend()


def test_deleted_file_that_is_damaged_is_not_joined(make_guard, spend, state_file, workers):
    workers.hold(make_guard)
    with state_file.open("r+b") as file:
        file.write(b"junk")
    state_file.unlink()
    assert [spend(), spend()] == [True, False]
