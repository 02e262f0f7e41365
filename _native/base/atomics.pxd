from libc.stdint cimport uint64_t


cdef extern from "atomics.h" nogil:
    ctypedef unsigned long long Wide "pg_wide"  # 128 bits

    ctypedef struct Pair "pg_pair":
        uint64_t head
        uint64_t tail

    void prefetch "pg_prefetch"(const void* address)
    uint64_t load "pg_load"(const uint64_t* word)
    uint64_t load_relaxed "pg_load_relaxed"(const uint64_t* word)
    void store "pg_store"(uint64_t* word, uint64_t value)
    uint64_t add "pg_add"(uint64_t* word, uint64_t amount)
    bint swap "pg_swap"(uint64_t* word, uint64_t old, uint64_t value)
    Pair load_pair "pg_load_pair"(const Pair* pair)
    bint swap_pair "pg_swap_pair"(Pair* pair, Pair old, uint64_t head, uint64_t tail)
