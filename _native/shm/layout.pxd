"""The state file, byte for byte:  Memory | key sets | regions (control.pyx) | Extension

Workers of every release share one file, so an upgrade copies nothing and no limit is counted
twice. A field that has been released keeps its place and its meaning. New fields go at the end of
`Extension`, which a worker of an earlier release never reads.

All zeros is a valid empty state. Each field's comment says who writes it, and how. A "swapped"
field changes by one compare-and-swap, as does everything that decides a request. A "stored" field
may be stale or half of a record, so readers check what they read: junk can cost a bucket or a
count, never a crash or a lock-out.
"""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from ..base.atomics cimport Pair, load, swap
from ..base.clock cimport SECOND


cdef enum:
    HEADER_BYTES = 128
    WAYS = 8
    RECORDS = 2048  # two releases side by side, each with all the names that it may have
    STRIPES = 16
    SLICES = 10
    RECENT = 128
    SLOT_CELLS = 32768
    TIMER_CELLS = 8192
    LABEL_BYTES = 216
    AGE_BUCKETS = 12
    LEASES = 2048
    LEASE_WAYS = 4
    BATCHES = 4
    WORKER_ID_MASK = 0xFFFFF
    NEW_RELEASE_BIT = 0x80000  # set in every worker id; release 0.1 counts its own from 1
    REGIONS_BYTES = 8 * ((1 << 12) + 2 * (1 << 21))  # mostly holes
    EXTENSION_ROOM = 1 << 24  # the most that `Extension` may ever grow to
    INTERVALS = 16384
    PLANS = 2048
    PLAN_WORDS = 16
    PLAN_SETS = 32768
    PLAN_WAYS = 4
    WORKERS = 1024
    RANKS = 9
    INTAKES = 256
    CLIENT_SETS = 12288
    CLIENT_WAYS = 4
    DEBIT_SETS = 2048
    DEBIT_WAYS = 8
    DEBITS = DEBIT_SETS * DEBIT_WAYS
    TICKETS = 8192
    TOP_SETS = 640
    TOP_WAYS = 8
    TOP_KEYS = TOP_SETS * TOP_WAYS
    TOP_TEXT = 50

cdef enum Counter:
    SERVED
    REFUSED
    SHADOWED
    FAILED
    COUNTERS

cdef enum RequestOutcome:
    WAS_SERVED
    WAS_REFUSED
    WAS_SHED
    WAS_EXEMPT
    WAS_REFUSED_BY_VIEW  # served, and then refused by its view
    WAS_ABANDONED  # its client left while it waited
    WAS_BLOCKED  # refused, since its address is blocked
    WAS_NO_REQUEST  # a call of a rule's buckets: counted only to show that the host is busy

cdef enum Tally:  # a record's rarer counts, after one for each of refusals.CAUSES
    SHED = 6
    REFUSED_ELSEWHERE
    REFUSED_BY_VIEW
    TRANSITIONS  # to each of a breaker's three states
    ERRORS = TRANSITIONS + 3  # of a rule's callables
    BANS
    TALLIES = 16

cdef enum:  # the head of `Circuit.state`:  epoch:32 successes:27 flags:5
    CLOSED = 0
    OPEN = 1
    HALF_OPEN = 2
    STATE_MASK = 3
    VOTING = 4  # this host's own calls opened the breaker. Only such a host votes.
    FOLLOWING = 8  # a quorum opened it, and this host has no evidence of its own yet
    FORCED = 16  # an operator holds it in its state
    FLAGS_MASK = 31  # includes the state
    EPOCH_SHIFT = 32  # each transition starts a new epoch, in which earlier calls do not count


cdef struct KeySet:
    # Swapped by any worker: see entry.pxd for the bits, and table.pyx for inserts.
    Pair entries[WAYS]
    # The 24 bits of each hash that the entry has no room for, and when it was last refused.
    # Stored by any worker. A stale one misleads eviction or a resize about one key.
    uint32_t hints[WAYS]


cdef struct History:
    # Written by whoever records a result. Each pair names the epoch that it belongs to, so
    # nothing needs clearing. A crash between them loses that one result: see window.pxd.
    Pair run
    Pair slices[SLICES]
    uint64_t last_failure
    uint32_t recent[RECENT]


cdef struct Circuit:
    Pair state  # swapped by the worker that makes a transition: see state_machine.pyx
    uint64_t next_check  # a hint from the last worker to look for overdue calls
    uint64_t vote_until  # stored before each transition to open: when this host's vote lapses
    uint64_t votes  # stored by the elected worker: how many other hosts vote to open it
    uint64_t overruled  # how many of those this host's probes have disproved: see voting.pxd
    History history
    Pair budget  # swapped by any worker: the retries that are left, see budget.pyx


cdef struct Lease:
    Pair batches[BATCHES]  # swapped by any worker: see leases.pyx
    uint64_t renewing  # swapped by the worker that renews: until when the others leave that to it
    # Stored by any worker. They only size the next batch, so a lost one costs little.
    uint64_t digest
    uint64_t since, demand, previous_demand  # demand in this window and in the one before
    uint64_t allowance  # the most that the lease may hold, in fractions of a token
    uint64_t ahead  # how far ahead the bucket was last seen to be reserved
    uint64_t _aligned


cdef struct Debit:
    # Stored by the worker that adds to its cell, and valid only if they give the cell's tag.
    uint16_t record, kind
    uint32_t divisor
    uint64_t key, count, period, burst
    uint64_t added_at, refilled_at
    uint64_t flying, sent_at  # stored by the worker that claims the cell, before its swap


cdef struct RedisState:
    uint64_t reporter  # swapped: the id of the worker that reported a total outage, or 0
    uint64_t hosts  # stored by the worker that last counted them
    uint64_t _apart[6]
    uint64_t heartbeat  # swapped: when a worker last took its turn to count them
    uint64_t calls, outages
    uint64_t last_responder  # stored: the id of the worker that last heard from Redis, or 0
    uint64_t _fallback_until  # used only by release 0.1
    uint64_t _aligned[3]


cdef struct SemaphoreState:  # used only with Redis: see tickets.pyx
    Pair sent  # swapped by any worker: the version and the digest of the latest snapshot
    uint64_t sent_at  # swapped by the worker that takes the turn to send one
    uint64_t limit, per_key  # stored by each waiter, for whichever worker sends one
    uint64_t answered  # raised by any worker: the latest version that Redis has answered
    uint64_t answered_at, in_use, waiting, hosts  # stored with it: the fleet, as it was then


cdef struct Control:
    # Read on every request, and seldom written.
    uint64_t config_version  # swapped by any worker: where the live config is, see control.pyx
    uint64_t _apart[7]
    Pair leader  # swapped: the elected worker's guard number and id, and its last heartbeat
    uint64_t changes  # the change counter: added to by any worker, and polled by the elected one
    uint64_t sequence  # the last sequence number given to a live config or a manifest
    # Stored by the elected worker. Its report of the fleet is valid until `connected_until`.
    uint64_t hosts, connected_until, unavailable
    uint64_t manifest  # swapped by a guard that starts: where the manifest is, see control.pyx
    uint64_t announced  # swapped by the worker that logs new rules: their checksum
    uint64_t source[5]  # stored by the elected worker: the live config's origin, see reconciler.py
    uint64_t _aligned[2]


cdef struct Load:
    # Stored by the elected worker, in millionths. The scale is valid until `scaled_until`.
    uint64_t scaled_until, capacity, refill, cpu, memory
    uint64_t _skew  # used only by release 0.1
    uint64_t resets  # added to by any worker, which makes shedding and adaptive limits start afresh
    uint64_t _aligned
    uint64_t _proxy_skews[64]  # used only by release 0.1


cdef struct Queueing:
    # Added to by the workers of one stripe.
    uint64_t shed[3]  # by priority
    uint64_t total_age  # microseconds
    uint64_t ages[AGE_BUCKETS]


cdef struct Demand:  # recent requests by rank: see demand.pxd
    uint64_t decayed_at
    double asked[RANKS]
    double shed[RANKS]


cdef struct Intake:  # of the processes that share a listening socket: see server_queue.pyx
    uint64_t taken  # added to by each, for each request
    uint64_t found_empty  # stored by each: when it last found no request waiting
    Demand demand  # stored by each; a race loses a count
    uint64_t _aligned[3]


cdef struct KeyLabel:
    # Stored by any worker, and valid only if the checksum matches its entry.
    uint32_t checksum
    uint8_t is_address
    uint8_t size  # one more than `TOP_TEXT` if the text was cut
    char text[TOP_TEXT]  # UTF-8: an address, or a key of a rule that has `show_keys`
    uint64_t digest, fingerprint


cdef struct TopKeys:  # half an hour's: see top_keys.pxd
    # Swapped by the worker that then clears the rest. A crash between keeps the old counts.
    uint64_t period
    uint64_t _apart[7]
    Pair entries[TOP_KEYS]  # swapped, and added to, by any worker; a race misplaces one count
    uint64_t totals[2 * RECORDS + 8]  # added to by any worker: the requests of each list
    KeyLabel labels[TOP_KEYS]


cdef struct Memory:
    # These two keep their place in every layout, so that any release can tidy up after any other.
    char header[HEADER_BYTES]  # written once, before the file has its name
    uint64_t keep_until  # raised by any worker: after this, nothing in the file matters

    uint64_t _apart[7]
    uint64_t last_worker_id  # the last id given to a process
    uint64_t last_insert  # the last number given to an insert into the key table
    uint64_t evictions
    uint64_t _aligned[5]

    # The directory of rules, limiters and breakers: see records.pyx.
    uint64_t names[RECORDS]
    uint64_t last_used[RECORDS]  # stored by any worker: when a process was last seen using it
    char labels[RECORDS][LABEL_BYTES]  # "kind:name"; valid only if it hashes to the name
    Circuit circuits[RECORDS]
    # Added to by the workers of one stripe, so that workers seldom share a cache line.
    uint64_t counters[STRIPES][RECORDS][<int>COUNTERS]
    uint64_t requests[STRIPES][8]  # by RequestOutcome
    uint64_t tallies[RECORDS][<int>TALLIES]  # added to by any worker
    uint64_t generations[RECORDS]  # added to by an operator, which starts new buckets
    # Stored by any worker. A rule's is  requests in 1,000 s:32 microseconds each:32.
    uint64_t latencies[RECORDS]  # a breaker's: see latency.pxd
    uint64_t reported[RECORDS]  # the name again, while it is reported to all workers

    # Each cell belongs to the worker whose id is in it. Others may clear it once that one is dead.
    uint64_t slots[SLOT_CELLS]  # tag:28 count:16 worker id:20, see slots.pyx
    uint64_t reach[SLOT_CELLS >> 3]  # raised by any worker: the probe length from 8 home cells
    # record:11 open-ended:1 epoch:32 worker id:20  and a deadline or a start, see timers.pxd
    Pair timers[TIMER_CELLS]

    Queueing queueing[STRIPES]
    Load load
    Control control
    RedisState redis
    Lease leases[LEASES]

    # The key sets follow.


cdef struct Extension:
    Pair intervals[INTERVALS]  # swapped by any worker: see intervals.pxd
    # Stored by any worker, and valid only if they match their hash: see plans.pyx.
    uint64_t plans[PLANS][PLAN_WORDS]
    uint64_t last_plans[PLAN_SETS][PLAN_WAYS]
    uint64_t lowest_plans[RECORDS]
    Pair minutes[RECORDS][SLICES]  # swapped by any worker: a breaker's results, see window.pxd
    # When the host stops waiting for the live config. Swapped by the first worker to wait. The
    # elected one clears it, or renews it in an outage.
    uint64_t first_sync_until
    uint64_t has_no_signal  # stored by any worker: its latest request had no signal of delay
    Pair workers[WORKERS]  # swapped by a process that takes a worker id: see liveness.pyx
    uint64_t _aligned[6]
    Intake intakes[INTAKES]
    Pair clients[CLIENT_SETS][CLIENT_WAYS]  # swapped by any worker: see clients.pyx
    uint64_t partial_reporter  # swapped: as `RedisState.reporter`, for some primaries
    uint64_t redis_timeouts  # added to by any worker
    uint64_t _apart[6]
    # Swapped by any worker: see debits.pyx. A bit marks each set that may have unsent ones.
    uint64_t has_debits[2][DEBIT_SETS >> 6]
    Pair debit_cells[DEBITS]
    Debit debits[DEBITS]
    uint64_t _before_blocks[8]
    uint64_t blocks_version  # swapped by any worker: where the blocks are, see control.pyx
    uint64_t _after_blocks[7]
    # Stored by the worker that swaps `looked_at`: the sum of the counters, and when it changed.
    uint64_t looked_at, decisions, active_at
    uint64_t last_ticket  # the last number given to a ticket
    uint64_t ticket_reach  # raised by any worker: no cell past this has been used
    uint64_t _before_tickets[3]
    # Each belongs to the worker whose id is in it. Any worker may grant it, or clear a dead one's.
    Pair tickets[TICKETS]
    SemaphoreState semaphores[RECORDS]
    # Stored by any worker, for each breaker. A stale one misjudges one window, or one recovery.
    uint64_t declined_since[RECORDS]  # milliseconds:48 epoch:16, see state_machine.pyx
    uint64_t failed_probes[RECORDS]  # in a row, since it was last closed
    TopKeys top_keys[2]


cdef inline size_t extension_at(size_t size) noexcept nogil:
    """The offset of `Extension`, in a file whose key sets end at `size`."""
    return (size + REGIONS_BYTES + 4095) // 4096 * 4096


cdef inline void raise_to(uint64_t* word, uint64_t value) noexcept nogil:
    cdef uint64_t seen = load(word)
    while seen < value and not swap(word, seen, value):
        seen = load(word)


cdef inline void keep_file(Memory* memory, uint64_t until) noexcept nogil:
    """Keep the file from being swept before `until`. The minute of slack makes writes rare."""
    if until > memory.keep_until:
        raise_to(&memory.keep_until, until + 60 * SECOND)
