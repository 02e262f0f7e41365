from .state_machine cimport Call, Machine


cdef enum Outcome:
    SUCCESS
    FAILURE
    NEITHER
    CANCELLED  # while it waited for the dependency
    ABANDONED  # by whoever was to read its answer


cdef Outcome judge_error(Machine machine, object error) except? NEITHER
cdef int note_answer(Machine machine, Call* call) except -1
cdef int note_abandoned(Machine machine, Call* call) except -1
cdef int finish_call(Machine machine, Call* call, Outcome outcome) except -1
