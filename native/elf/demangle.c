// Demangles C++ and Rust names, with libiberty.
#include <stdlib.h>
#if __has_include(<libiberty/demangle.h>)
#include <libiberty/demangle.h>
#else  // as Red Hat ships it
#include <demangle.h>
#endif

#include "elf/api.h"

const char *pm_demangle(const char *name, enum pm_detail detail) {
    static const int options[] = {
        [PM_BARE] = 0,
        [PM_PARAMETERS] = DMGL_PARAMS | DMGL_ANSI | DMGL_RET_DROP,
        [PM_EVERYTHING] = DMGL_PARAMS | DMGL_ANSI | DMGL_VERBOSE,
    };
    static char *latest;
    free(latest);
    latest = cplus_demangle(name, DMGL_AUTO | options[detail]);
    return latest;
}

bool pm_is_deleting_destructor(const char *name) {
    return is_gnu_v3_mangled_dtor(name) == gnu_v3_deleting_dtor;
}
