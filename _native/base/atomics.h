/* Atomic operations on memory that several processes map.
 *
 * All of them must be real instructions. libatomic's fall-back takes a lock that is private to
 * one process, so the 16-byte swap uses the __sync builtin, which never calls libatomic.
 */
#ifndef PYGUARD_ATOMICS_H
#define PYGUARD_ATOMICS_H

#include <stdint.h>

#if !defined(__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16) && !defined(__aarch64__)
#error "pyguard needs a 16-byte compare-and-swap: x86-64 (with -mcx16) or arm64"
#endif

typedef unsigned __int128 __attribute__((may_alias)) pg_wide;
typedef struct __attribute__((aligned(16))) { uint64_t head, tail; } pg_pair;
typedef union { pg_pair pair; pg_wide wide; } pg_both;

static inline uint64_t pg_load(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

/* An unordered load, for scans. Read the word again with pg_load before acting on it. */
static inline uint64_t pg_load_relaxed(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* Start to load a line that will be written. GCC drops a function that only prefetches. */
static inline void pg_prefetch(const void *address) {
    __builtin_prefetch(address, 1);
    __asm__ volatile("");
}

static inline void pg_store(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

static inline uint64_t pg_add(uint64_t *word, uint64_t amount) {
    return __atomic_add_fetch(word, amount, __ATOMIC_RELAXED);
}

static inline int pg_swap(uint64_t *word, uint64_t old, uint64_t value) {
    return __atomic_compare_exchange_n(word, &old, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

/* The tail is read between two equal readings of the head, so the two belong together. */
static inline pg_pair pg_load_pair(const pg_pair *pair) {
    pg_pair seen;
    do {
        seen.head = pg_load(&pair->head);
        seen.tail = pg_load(&pair->tail);
    } while (seen.head != pg_load(&pair->head));
    return seen;
}

static inline int pg_swap_pair(pg_pair *pair, pg_pair old, uint64_t head, uint64_t tail) {
    pg_both before = {old}, after = {{head, tail}};
    return __sync_bool_compare_and_swap((pg_wide *)pair, before.wide, after.wide);
}

#endif
