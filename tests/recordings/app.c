// What the kept recordings are of: a function, generated code, shared memory, a storm of unmaps, a child.
// It is for x86_64, and has no libc, so that a recording of it holds nobody else's code.
#include <sys/syscall.h>

static long call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

__attribute__((noipa)) void compiled(volatile char *shared) {
    for (volatile long i = 0; i < 20000000; i++) shared[i % 2 * 4096] = 1;
}

static void generate(void) {
    static const char line[] = "10000000 6 generated\n";
    volatile long *code = (long *)call(SYS_mmap, 0x10000000, 4096, 7, 0x32, -1);
    *code = 0xc3fb75cfff48;  // dec %rdi; jnz back; ret
    call(SYS_write, 3, (long)line, sizeof line - 1, 0, 0);
    ((void (*)(long))code)(100000000);
    call(SYS_munmap, (long)code, 4096, 0, 0, 0);
}

void _start(void) {
    char *shared = (char *)call(SYS_mmap, 0, 8192, 3, 0x21, -1), path[] = "/tmp/perf-00.map";
    long pid = call(SYS_getpid, 0, 0, 0, 0, 0);
    path[10] += pid / 10, path[11] += pid % 10;
    call(SYS_dup2, call(SYS_open, (long)path, 01101, 0600, 0, 0), 3, 0, 0, 0);
    generate();
    for (int i = 0; i < 40; i++) call(SYS_munmap, call(SYS_mmap, 0, 4096, 3, 0x22, -1), 4096, 0, 0, 0);
    if (call(SYS_fork, 0, 0, 0, 0, 0)) call(SYS_wait4, -1, 0, 0, 0, 0);
    compiled(shared);
    call(SYS_exit, 0, 0, 0, 0, 0);
}
