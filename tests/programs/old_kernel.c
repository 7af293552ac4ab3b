// Preloaded, it has the kernel refuse what a version of Linux did not have.
// Build with -shared -fPIC -DVERSION=515, for 5.15.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <sys/syscall.h>

static int is_too_new(const struct perf_event_attr *attr) {
    return (VERSION < 600 && attr->read_format >> 4) || (VERSION < 511 && attr->sample_type >> 21);
}

long syscall(long number, ...) {
    static long (*real)(long, ...);
    if (!real) real = dlsym(RTLD_NEXT, "syscall");
    long a[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
    va_end(list);
    if (number == SYS_perf_event_open && is_too_new((void *)a[0])) return errno = EINVAL, -1;
    if (number == SYS_kcmp && VERSION < 512) return errno = ENOSYS, -1;  // it came only with checkpoints
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
