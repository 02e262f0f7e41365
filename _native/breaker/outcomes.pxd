from .state_machine cimport Call, StateMachine


cdef enum Outcome:
    SUCCESS
    FAILURE
    NEITHER
    CANCELLED  # while it waited for the dependency
    CUT_SHORT  # by its request's deadline
    DECLINED  # by a dependency that says that it is busy
    ABANDONED  # by whoever was to read its answer

ctypedef int (*CallEvent)(StateMachine machine, Call* call) except -1


cdef Outcome judge_error(StateMachine machine, object error) except? NEITHER
cdef int note_upload(StateMachine machine, Call* call) except -1
cdef int note_answer(StateMachine machine, Call* call) except -1
cdef int note_abandoned(StateMachine machine, Call* call) except -1
cdef int finish_call(StateMachine machine, Call* call, Outcome outcome) except -1
