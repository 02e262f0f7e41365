/* The monotonic clock, and a cheaper reading of it for limiter.allow().
 *
 * On arm64, clock_gettime waits for the pipeline to drain, which is nearly half of a decision.
 * Reading the counter behind it does not. So the clock is asked once in 100 microseconds, and the
 * counter says how far it has come since. That runs slow by more than NTP can slew, so the result
 * is never ahead of the clock, and is behind it by under two microseconds.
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

static inline uint64_t pg_quick_monotonic(void) {
    static uint64_t ticks_then, then, good_for, scale, latest;
    uint64_t ticks = pg_counter(), now, frequency;
    if (ticks - ticks_then < good_for) {
        now = then + ((ticks - ticks_then) * scale >> 32);
    } else {
        __asm__("mrs %0, cntfrq_el0" : "=r"(frequency));
        now = then = pg_monotonic();
        __asm__ volatile("isb");
        ticks_then = pg_counter() + 1;
        /* If the process was held up in between, the two readings do not belong together. */
        good_for = ticks_then - ticks <= frequency / 1000000 ? frequency / 10000 : 0;
        scale = good_for ? (999000000ULL << 32) / frequency : 0;
    }
    return latest = now > latest ? now : latest;
}

#else
#define pg_quick_monotonic pg_monotonic
#endif

#endif
