cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ..base.clock cimport Clock
from .layout cimport Extension, Memory
from .mapping cimport Mapping
from ..base.siphash cimport Secret
from .table cimport Table


cdef enum:
    LIVENESS_CACHE = 256

cdef struct LivenessCheck:
    uint64_t worker_id
    uint64_t at


@cython.final
@cython.no_gc
cdef class Host:
    cdef Mapping mapping
    cdef Memory* memory
    cdef Extension* extension
    cdef Table table
    cdef Secret secret
    cdef LivenessCheck liveness_cache[LIVENESS_CACHE]
    cdef uint32_t* holders  # see `Locks`
    cdef bytes path
    cdef readonly dict logins  # the segments that last until `detach`: see logins.py
    cdef dict wait_queues  # this process's queues of requests that wait for a slot
    cdef Py_ssize_t users  # open attachments
    cdef object __weakref__

    cdef uint64_t join(self) noexcept
    cdef void reap_slots(self) noexcept
    cdef uint64_t decisions(self) noexcept
    cdef bint clear_tickets(self, bint keeps_living) noexcept
    cdef bint is_alive(self, uint64_t worker_id) noexcept


@cython.final
cdef class Attachment:
    cdef readonly Host host
    cdef Secret secret  # for clients' keys
    cdef readonly bytes prefix
    cdef public bytes fleet_secret  # for keys' fingerprints; None on a single host
    cdef Clock clock
    cdef Py_buffer injected
    cdef readonly bint enabled
    cdef readonly bint closed
    cdef public object on_start, on_config_change
    cdef public object first_sync  # set while a new host waits for the live config
    cdef uint64_t started, config_version
    cdef object __weakref__

    cdef int catch_up(self) except -1


cdef inline uint64_t own_worker_id(Host host) noexcept:
    return host.mapping.worker_id if host.mapping.worker_id else host.join()


cdef inline int refresh(Attachment attachment) except -1:
    """Before a decision: start this process's background work, and apply new live config."""
    if (attachment.config_version != attachment.host.memory.control.config_version
            or attachment.started != own_worker_id(attachment.host)):
        return attachment.catch_up()
    return 0
