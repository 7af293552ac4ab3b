// Makes the system call on each line of its input from one of eight functions, and prints the result.
// A line is map, unmap, remap, protect, pid or fork; the function's number; and the arguments.
// After a fork the child takes over.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile long result;

#define SITE(n)                                                           \
    __attribute__((noipa)) void site_##n(const long *a) {                 \
        result = syscall(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);       \
    }

SITE(0) SITE(1) SITE(2) SITE(3) SITE(4) SITE(5) SITE(6) SITE(7)

static void (*const sites[])(const long *) = {site_0, site_1, site_2, site_3,
                                              site_4, site_5, site_6, site_7};

int main(void) {
    for (char line[256]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        long site = 0, a[7] = {0};
        char name[16];
        sscanf(line, "%15s %ld %ld %ld %ld %ld %ld %ld", name, &site, a + 1, a + 2, a + 3, a + 4, a + 5, a + 6);
        if (name[0] == 'f' && fork()) return wait(NULL), 0;
        a[0] = name[0] == 'm' ? SYS_mmap : name[0] == 'u' ? SYS_munmap
             : name[0] == 'r' ? SYS_mremap : name[1] == 'r' ? SYS_mprotect : SYS_getpid;
        sites[site](a);
        printf("%ld\n", result);
    }
}
