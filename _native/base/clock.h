/* The monotonic clock, and a cheaper reading of it for limiter.allow().
 *
 * On arm64, clock_gettime waits for the pipeline to drain, which is nearly half of a decision.
 * Reading the counter behind it does not. So while calls come thick and fast, the clock is asked
 * once in 100 microseconds, and the counter says how far it has come since. That runs slow by more
 * than NTP can slew, so the result is never ahead of the clock, and is behind it by under two
 * microseconds.
 *
 * The caller holds the GIL.
 */
#ifndef PYGUARD_CLOCK_H
#define PYGUARD_CLOCK_H

#include <stdint.h>
#include <time.h>

#include "platform.h"

static inline uint64_t pg_monotonic(void) {
    struct timespec now;
    clock_gettime(PG_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

#if defined(__aarch64__) && defined(__linux__)

static inline uint64_t pg_counter(void) {
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}

static struct { uint64_t ticks, time, good_for, scale, latest; } pg_anchor;

static __attribute__((noinline, unused)) uint64_t pg_ask_the_clock(void) {
    uint64_t now = pg_monotonic(), before, frequency;
    pg_anchor.good_for = 0;
    /* Calls that come far apart would each pay for a new anchor, and never use it. */
    if (now - pg_anchor.latest < 10000) {
        __asm__("mrs %0, cntfrq_el0" : "=r"(frequency));
        before = pg_counter();
        now = pg_anchor.time = pg_monotonic();
        __asm__ volatile("isb");
        pg_anchor.ticks = pg_counter() + 1;
        /* If the process was held up in between, the two readings do not belong together. */
        if (frequency != 0 && pg_anchor.ticks - before <= frequency / 1000000) {
            pg_anchor.good_for = frequency / 10000;
            pg_anchor.scale = (999000000ULL << 32) / frequency;
        }
    }
    return now;
}

static inline uint64_t pg_quick_monotonic(void) {
    uint64_t passed = pg_anchor.good_for ? pg_counter() - pg_anchor.ticks : 0;
    uint64_t now = passed < pg_anchor.good_for
        ? pg_anchor.time + (passed * pg_anchor.scale >> 32) : pg_ask_the_clock();
    return pg_anchor.latest = now > pg_anchor.latest ? now : pg_anchor.latest;
}

#else
#define pg_quick_monotonic pg_monotonic
#endif

#endif
