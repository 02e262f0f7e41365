"""Gives each process a worker id, and tells whether the process with a given id is alive.

The usual proof is a lock that no `close` can drop: see `lock_worker_id` in locks.pyx. A process
that cannot reopen the file, as after it has changed user, has a weaker lock or none. Then its pid
is checked, with its start time, since pids are reused. Another container's pids mean nothing here,
so such a process counts as alive while its *family* is: the process that mapped the file, and its
forks.

Each process registers in a cell of `Extension.workers`, and chooses an id whose cell is free:

    head  pid:22 start:21 pinned:1 worker id:20        tail  family:32 pid namespace:32
"""

from libc.stdint cimport int64_t
from posix.stat cimport stat, struct_stat
from posix.unistd cimport getpid

from ..base.atomics cimport Pair, add, load_pair, swap_pair
from .layout cimport NEW_RELEASE_BIT, WORKER_ID_MASK, WORKERS, Extension, extension_at
from .locks cimport FREE, HELD, UNKNOWN, Lock, lock_worker_id, test_mark, test_worker_ids
from ..base.platform cimport process_start, uses_linux


cdef enum:
    PINNED = WORKER_ID_MASK + 1
    START_SHIFT = 21
    START_MASK = (1 << 21) - 1
    PID_SHIFT = 42
    ATTEMPTS = 64  # to find a free cell; after that, a process does not register


cdef Pair* _cell(Mapping* mapping, uint64_t worker_id) noexcept:
    cdef Extension* extension = <Extension*>(<char*>mapping.memory + extension_at(mapping.size))
    return &extension.workers[worker_id % WORKERS]


cdef uint64_t _pid_namespace() noexcept:
    cdef struct_stat status
    if uses_linux() and stat(b"/proc/self/ns/pid", &status) == 0:
        return status.st_ino & 0xFFFFFFFFU
    return 0


cdef bint _is_running(uint64_t head) noexcept:
    cdef int64_t start = process_start(head >> PID_SHIFT), noted = head >> START_SHIFT & START_MASK
    return start == 0 or start > 0 and noted in (0, start & START_MASK)


cdef bint worker_lives(Mapping* mapping, uint64_t worker_id) noexcept:
    """Whether another process has this id. True if in doubt, so that no limit is exceeded."""
    cdef Lock lock = test_worker_ids(&mapping.locks, worker_id, 1)
    if lock == HELD:
        return True
    cdef Pair worker = load_pair(_cell(mapping, worker_id))
    if worker.head & WORKER_ID_MASK != worker_id or lock == FREE and worker.head & PINNED:
        return lock == UNKNOWN and worker_id != 0
    if worker.head >> PID_SHIFT == 0 or test_mark(&mapping.locks, worker.tail >> 32) == FREE:
        return False
    return worker.tail & 0xFFFFFFFFU != _pid_namespace() or _is_running(worker.head)


cdef uint64_t take_worker_id(Mapping* mapping) noexcept:
    cdef uint64_t worker_id, attempt = 0, head
    cdef Pair seen
    cdef bint is_free
    while True:
        attempt += 1
        worker_id = add(&mapping.memory.last_worker_id, 1) & WORKER_ID_MASK | NEW_RELEASE_BIT
        seen = load_pair(_cell(mapping, worker_id))
        is_free = seen.head == 0 or not worker_lives(mapping, seen.head & WORKER_ID_MASK)
        if (is_free or attempt > ATTEMPTS) and lock_worker_id(&mapping.locks, worker_id):
            break
    if is_free:
        head = worker_id | (0 if mapping.locks.pin == NULL else PINNED)
        head |= <uint64_t>getpid() << PID_SHIFT
        head |= <uint64_t>(process_start(getpid()) & START_MASK) << START_SHIFT
        swap_pair(_cell(mapping, worker_id), seen, head, mapping.family << 32 | _pid_namespace())
    return worker_id


cdef void release_worker_id(Mapping* mapping) noexcept:
    """Unregister before detaching, or our pid would still prove that the worker is alive."""
    cdef Pair seen
    if mapping.worker_id and mapping.is_attached:
        seen = load_pair(_cell(mapping, mapping.worker_id))
        if seen.head & WORKER_ID_MASK == mapping.worker_id:
            swap_pair(_cell(mapping, mapping.worker_id), seen, mapping.worker_id, 0)
