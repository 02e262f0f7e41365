/* The functions that conda-forge's OpenSSL, zlib and libffi call, and that only glibc has.
 *
 * With these the three load on musl, so the tests' CPython need not compile them. The audit makes
 * sure that no wheel calls one.
 */
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

long __fdelt_chk(long fd) { return fd / (8 * sizeof(long)); }
unsigned long __getauxval(unsigned long kind) { return getauxval(kind); }
char *__strdup(const char *text) { return strdup(text); }
char *__strcat_chk(char *to, const char *from) { return strcat(to, from); }
void *__memcpy_chk(void *to, const void *from, size_t size) { return memcpy(to, from, size); }
void *__memset_chk(void *to, int byte, size_t size) { return memset(to, byte, size); }
int __poll_chk(struct pollfd *fds, nfds_t count, int wait) { return poll(fds, count, wait); }
void __syslog_chk(void) {}

size_t __fread_chk(void *to, size_t room, size_t size, size_t count, FILE *file) {
    return fread(to, size, count, file);
}

int __vfprintf_chk(FILE *file, int flag, const char *format, va_list values) {
    return vfprintf(file, format, values);
}

int __fprintf_chk(FILE *file, int flag, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int written = vfprintf(file, format, values);
    va_end(values);
    return written;
}

/* OpenSSL does without its asynchronous jobs if these fail. */
int getcontext(void) { return -1; }
int setcontext(void) { return -1; }
void makecontext(void) {}
