// Demangles C++ and Rust names, with libiberty.
#include <stdlib.h>
#include <string.h>
#if __has_include(<libiberty/demangle.h>)
#include <libiberty/demangle.h>
#else  // as Red Hat ships it
#include <demangle.h>
#endif

#include "elf/api.h"

// libiberty keeps a name's tree on the stack, and left to itself refuses one of over 1,024 bytes.
#define LONGEST_NAME 16384

const char *pm_demangle(const char *name, enum pm_detail detail) {
    static const int options[] = {
        [PM_BARE] = 0,
        [PM_PARAMETERS] = DMGL_PARAMS | DMGL_ANSI | DMGL_RET_DROP,
        [PM_EVERYTHING] = DMGL_PARAMS | DMGL_ANSI | DMGL_VERBOSE,
    };
    static char *latest;
    free(latest);
    int unlimited = strlen(name) <= LONGEST_NAME ? DMGL_NO_RECURSE_LIMIT : 0;
    latest = cplus_demangle(name, DMGL_AUTO | unlimited | options[detail]);
    return latest;
}

bool pm_is_deleting_destructor(const char *name) {
    return strlen(name) <= LONGEST_NAME && is_gnu_v3_mangled_dtor(name) == gnu_v3_deleting_dtor;
}
