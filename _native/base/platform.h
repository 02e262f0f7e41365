/* Every C call that only Linux has, each with a path for other POSIX systems.
 *
 * platform.py does the same for Python. PYGUARD_POSIX=1 takes the POSIX paths on Linux too.
 */
#ifndef PYGUARD_PLATFORM_H
#define PYGUARD_PLATFORM_H

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

/* The clock of Python's time.monotonic(), whose readings are compared with ours. */
#ifdef __APPLE__
#define PG_MONOTONIC CLOCK_UPTIME_RAW
#else
#define PG_MONOTONIC CLOCK_MONOTONIC
#endif

/* The same clock as of its last tick, which is several times cheaper to read. */
#ifdef __linux__
#define PG_COARSE CLOCK_MONOTONIC_COARSE
#else
#define PG_COARSE PG_MONOTONIC
#endif

/* Whether to use Linux's calls. Safe in a signal handler after the module's first call. */
static inline int pg_uses_linux(void) {
#ifdef __linux__
    static int answer = -1;
    if (answer < 0) {
        const char *posix = getenv("PYGUARD_POSIX");
        answer = !(posix && posix[0] == '1');
    }
    return answer;
#else
    return 0;
#endif
}

/* Allocate `size` bytes of the file from `start`, extending it if need be. Returns 0 or an errno.
 *
 * Other processes may be using the file, so the only byte that may be written is `spare`, an unused
 * one past the range. That rules out ftruncate, which would cut off what another has just appended,
 * and posix_fallocate, which glibc imitates by writing zeros where the file system lacks it.
 * The POSIX path checks that the space is free, but cannot reserve it.
 */
static inline int pg_reserve(int fd, off_t start, off_t size, off_t spare) {
    struct stat file;
    struct statvfs disk;
#ifdef __linux__
    if (pg_uses_linux()) {
        int error;
        do {
            error = fallocate(fd, 0, start, size) == 0 ? 0 : errno;
        } while (error == EINTR);
        if (error != EOPNOTSUPP && error != ENOSYS) return error;
    }
#endif
    if (fstat(fd, &file) != 0) return errno;
    /* A file system with no size limit reports zero blocks. */
    if (fstatvfs(fd, &disk) == 0 && disk.f_blocks != 0
            && (uint64_t)disk.f_bavail * disk.f_frsize + (uint64_t)file.st_blocks * 512
               < (uint64_t)size)
        return ENOSPC;
    return pwrite(fd, "", 1, spare) < 0 ? errno : 0;
}

/* Take an open file description (OFD) lock. Returns 0 on failure, or where there are none. */
static inline int pg_lock_description(int fd, struct flock *lock) {
#ifdef __linux__
    if (pg_uses_linux()) return fcntl(fd, F_OFD_SETLK, lock) == 0;
#endif
    return 0;
}

/* Allocate the pages of a mapped range. Returns 0 if a store to it is known to raise SIGBUS. */
static inline int pg_make_writable(char *start, size_t size) {
#ifdef __linux__
    enum { POPULATE_WRITE = 23 }; /* since Linux 5.14, which the headers may predate */
    size_t before = (uintptr_t)start % sysconf(_SC_PAGESIZE);
    if (pg_uses_linux() && madvise(start - before, size + before, POPULATE_WRITE) != 0)
        return errno != EFAULT && errno != ENOMEM;
#endif
    return 1;
}

/* A process's start time, in ticks since the boot: 0 if that is not known, and -1 if it has ended.
 * A zombie counts as ended. kill() finds zombies, but macOS's getpgid() does not.
 */
static inline int64_t pg_process_start(pid_t pid) {
    if (getpgid(pid) < 0 && errno == ESRCH) return -1;
#ifdef __linux__
    char path[32], self[16] = "", text[1024] = "", *fields, state;
    long long threads, start;
    /* /proc may be that of another pid namespace. */
    if (!pg_uses_linux() || readlink("/proc/self", self, sizeof self - 1) < 0
            || atoi(self) != getpid())
        return 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    fields = read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(fd);
    /* Fields 3, 20 and 22. The state is also Z if the main thread has ended and others run on. */
    if (fields && sscanf(fields, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s "
                                 "%*s %lld %*s %lld", &state, &threads, &start) == 3)
        return state == 'Z' && threads == 1 ? -1 : start;
#endif
    return 0;
}

/* Whether this process sent itself the signal with raise(). POSIX cannot tell that from kill(). */
static inline int pg_was_raised(const siginfo_t *info) {
#ifdef __linux__
    if (pg_uses_linux()) return info->si_code == SI_TKILL && info->si_pid == getpid();
#endif
    return 0;
}

#endif
