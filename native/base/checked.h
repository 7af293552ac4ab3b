// Turns a system call's failure into a negative errno.
#pragma once

#include <errno.h>

static inline int checked(long result) {
    return result < 0 ? -errno : (int)result;
}
