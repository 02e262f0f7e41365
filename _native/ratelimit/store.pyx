"""The interface through which limiters and the gate take tokens."""

from .charges cimport give_back, look_all, overwrite, take_all, take_anyway, undo_all


cdef class PendingCall:
    """A call to a remote store. Callers only hand it back to the store that made it."""


cdef class Store:
    """Buckets in host memory; `FleetStore` keeps them in Redis. Only `call` blocks."""

    def __init__(self, Attachment attachment not None):
        self.attachment = attachment

    def connect(self):
        """Start connecting to Redis, if there is one, without waiting."""

    def call(self, script_call):
        """Send a call, and block until it is answered or times out."""

    def await_reply(self, script_call, wake):
        """Like `call`, but yield the seconds to sleep. `wake` is called to cut a sleep short."""
        return ()

    def stats(self):
        return {}

    def close(self):
        pass

    cdef int take(self, Charge* charges, size_t count) except -1:
        """Take every charge or none, and return a Result. NEEDS_REDIS may leave some to `undo`."""
        return take_all(&self.attachment.host.table, self.attachment.clock, charges, count)

    cdef int overdraw(self, Charge* charges, size_t count) except -1:
        """Take every charge, into debt if need be. Return TAKEN, or NEEDS_REDIS for a CHARGE."""
        cdef size_t i
        for i in range(count):
            if charges[i].price:
                take_anyway(&self.attachment.host.table, self.attachment.clock, &charges[i])
        return TAKEN

    cdef int impose(self, const Charge* ban) except -1:
        """Ban a key for as long as this charge's debt. It does not wait for Redis."""
        overwrite(&self.attachment.host.table, self.attachment.clock, ban, ban.debt)
        return 0

    cdef PendingCall script_call(self, Operation operation, Charge* charges, size_t count):
        """Build the call to send to Redis; None if no call is needed."""
        return None

    cdef int settle(self, PendingCall call, Charge* charges, size_t count) except -1:
        """Apply a call's reply, or its lack of one, to the charges. Return a Result."""
        return TAKEN

    cdef int abandon(self, PendingCall call) except -1:
        """Give back whatever a call takes, because its caller will never `settle` it."""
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
