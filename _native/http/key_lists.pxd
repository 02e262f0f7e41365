cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ..base.siphash cimport Secret
from ..shm.host cimport Attachment
from ..shm.layout cimport KeyLabel
from ..shm.records cimport Record
from ..shm.top_keys cimport KeyList
from .keys cimport RequestKey
from .request cimport Request


@cython.final
cdef class KeyLists:
    cdef Attachment attachment
    cdef Record record  # None for shedding
    cdef tuple parts
    cdef bint is_keyed, shows_keys, has_fleet_secret
    cdef Secret fleet_secret
    cdef uint64_t draws
    cdef uint32_t unsent[2]  # this process's requests that are not in the lists' totals yet

    cdef int note(self, KeyList which, Request request, RequestKey key) except -1
    cdef int note_refused(self, Request request, RequestKey key, object refusal) except -1
    cdef int describe(self, KeyLabel* label, Request request, RequestKey key) except -1
