"""Where limiters and the gate get their tokens. This one is the host's; see also fleet_store.pyx."""

from .charges cimport give_back, look_all, take_all, undo_all


cdef class Store:
    """None of its methods ever waits."""

    def __init__(self, Attachment attachment not None):
        self.attachment = attachment

    def await_reply(self, script_call, wake):
        """Send a question, and yield the seconds to sleep until it is answered or given up."""
        return ()

    def stats(self):
        return {}

    def close(self):
        pass

    cdef int take(self, Charge* charges, size_t count) except -1:
        """All of the charges or none. Return a Result; after NEEDS_REDIS, `undo` what is held."""
        return take_all(&self.attachment.host.table, self.attachment.clock, charges, count)

    cdef ScriptCall script_call(self, Operation operation, Charge* charges, size_t count):
        """What to ask Redis, or None if the answer is at hand."""
        return None

    cdef int settle(self, ScriptCall script_call, Charge* charges, size_t count) except -1:
        """Finish what a question was about, whether or not it was answered. Return a Result."""
        return TAKEN

    cdef int abandon(self, ScriptCall script_call) except -1:
        """Nobody will settle the question, so give back whatever it takes."""
        return 0

    cdef int look(self, Charge* charges, size_t count) except -1:
        look_all(&self.attachment.host.table, self.attachment.clock, charges, count)
        return 0

    cdef int undo(self, Charge* charges, size_t count) except -1:
        """Give back what a request took and never used."""
        undo_all(&self.attachment.host.table, self.attachment.clock, charges, count)
        return 0

    cdef int refund(self, Charge* charges, size_t count) except -1:
        """Give back the whole price of each charge that is marked as taken."""
        cdef size_t i
        for i in range(count):
            if charges[i].taken:
                give_back(&self.attachment.host.table, self.attachment.clock, &charges[i])
        return 0
