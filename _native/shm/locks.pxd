from libc.stdint cimport uint32_t, uint64_t

from .descriptor cimport File
from .layout cimport RECORDS


cdef enum Lock:  # whether another process holds it
    FREE
    HELD
    UNKNOWN

cdef struct Locks:
    File file
    bint is_user  # this process locks the file as in use; the command does not
    uint64_t worker_id  # the id that this process has locked or tried to, or 0
    void* pin  # the mapped page that keeps that lock alive, or NULL
    uint32_t holders[RECORDS]  # how many of this process's `Record` objects use each index


cdef int descriptor(Locks* locks) noexcept nogil
cdef void use_file(Locks* locks) noexcept nogil
cdef void forget_parent(Locks* locks) noexcept nogil
cdef void drop_locks(Locks* locks) noexcept nogil
cdef bint lock_worker_id(Locks* locks, uint64_t worker_id) noexcept nogil
cdef Lock test_worker_ids(Locks* locks, uint64_t first, uint64_t count) noexcept nogil
cdef bint lock_record(Locks* locks, size_t index, short kind) noexcept nogil
cdef Lock test_record(Locks* locks, size_t index) noexcept nogil
cdef bint lock_region(Locks* locks, size_t number, short kind) noexcept nogil
cdef void set_mark(Locks* locks, uint64_t mark) noexcept nogil
cdef Lock test_mark(Locks* locks, uint64_t mark) noexcept nogil
