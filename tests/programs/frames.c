// Spends its time under stacks of known shapes. Build it with -O2 -fomit-frame-pointer.
// Usage: frames SHAPE SECONDS [LIBRARY ...]
#define _GNU_SOURCE
#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
#define NO_TAIL_CALL __asm__ volatile("")

static char **libraries;
static volatile long sink;

KEPT void spin(void) {
    for (int i = 0; i < 200000; i++) sink += i;
}

KEPT void sort(long depth);

KEPT int compare(const void *a, const void *b) {
    sort(*(const long *)a);
    return *(const long *)a > *(const long *)b;
}

KEPT void sort(long depth) {
    long items[] = {depth - 1, depth - 1, depth - 1};
    if (depth) qsort(items, 3, sizeof *items, compare);
    NO_TAIL_CALL;
}

KEPT void in_qsort(void) { sort(6), sink++; }

KEPT void handler(int number) { spin(), sink += number; }

KEPT void in_signal(void) { signal(SIGUSR1, handler), raise(SIGUSR1), sink++; }

KEPT void in_other_stack(void) {
    static char other[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = other, .ss_size = sizeof other}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1), sink++;
}

KEPT void in_vdso(void) {
    struct timespec now;
    for (int i = 0; i < 10000; i++) clock_gettime(CLOCK_MONOTONIC, &now);
}

// Some processors take an interrupt at the entry's one instruction only if they must wait for it.
KEPT void in_plt(void) {
    for (int i = 0; i < 10000; i++) {
#ifdef __x86_64__
        __asm__ volatile("clflush pthread_getspecific@PLT(%rip); mfence");
#endif
        sink = (long)pthread_getspecific(0);
    }
}

KEPT void in_kernel(void) {
    for (int i = 0; i < 3000; i++) getppid();
}

KEPT void realigned(long size) {
    _Alignas(64) volatile char aligned[64];
    volatile char *more = alloca((size_t)size);
    aligned[0] = more[0] = 1, spin(), sink += aligned[0];
}

KEPT void in_realigned(void) { realigned(100), sink++; }

KEPT void descend(int depth) {
    volatile char room[500];
    room[0] = 1;
    depth ? descend(depth - 1) : spin();
    sink += room[0];
}

KEPT void in_depths(void) { descend(99), sink++; }

KEPT void in_secret(void) {
    volatile char secret[64];
    for (int i = 0; i < 64; i++) secret[i] = (char)('A' + i * 7 % 26);
    spin(), sink += secret[0];
}

KEPT void in_library(void) {
    for (char **path = libraries; *path; path++) {
        void *library = dlopen(*path, RTLD_NOW);
        ((void (*)(void (*)(void)))dlsym(library, "enter"))(spin);
        dlclose(library);
    }
}

// A child that ran for less than a period would never be sampled.
KEPT void in_child(void) {
    if (!fork()) {
        while (clock() < CLOCKS_PER_SEC / 500) spin();
        _exit(0);
    }
    wait(NULL), sink++;
}

// As programs do to put their text on huge pages.
KEPT void in_copied_text(void) {
    extern char _init[], etext[];
    static char *copy;
    size_t page = (size_t)getpagesize(), start = (size_t)_init & -page, size = ((size_t)etext - start + page - 1) & -page;
    if (!copy) {
        copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(memcpy(copy, (char *)start, size), size, PROT_READ | PROT_EXEC);
        mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start);
    }
    spin(), sink++;
}

KEPT __attribute__((noreturn)) void leave(void) {
    for (int i = 0; i < 300; i++) spin();
    exit(0);
}

KEPT void in_last_call(void) { leave(); }

#if defined(__i386__)
#define COUNT_DOWN ""
#define FRAMED ""
#define STUB ""
#define UNTABLED ""
#define UNREADABLE ""
#elif defined(__x86_64__)
#define COUNT_DOWN "mov $200000, %eax; 1: dec %eax; jnz 1b;"
#define FRAMED "push %rbp; mov %rsp, %rbp; push %rbx; push %r12; call *%rdi; pop %r12; pop %rbx; pop %rbp;"
#define STUB "sub $8, %rsp; call *%rdi; add $8, %rsp;"
#define UNTABLED "sub $24, %rsp; call *%rdi; add $24, %rsp;"
#define UNREADABLE "mov $24, %ecx; sub %rcx, %rsp; call *%rdi; mov $24, %ecx; add %rcx, %rsp;"
#else
#define COUNT_DOWN "mov x9, #0x30000; 1: subs x9, x9, #1; b.ne 1b;"
#define FRAMED "stp x29, x30, [sp, #-48]!; mov x29, sp; blr x0; ldp x29, x30, [sp], #48;"
#define STUB FRAMED
#define UNTABLED "str x30, [sp, #-32]!; blr x0; ldr x30, [sp], #32;"
#define UNREADABLE "mov x9, #32; sub sp, sp, x9; str x30, [sp]; blr x0; ldr x30, [sp]; mov x9, #32; add sp, sp, x9;"
#endif
#define BARE(name, code)                                                                                 \
    void name(void (*)(void));                                                                           \
    __asm__(".text; .p2align 4; .globl " #name "; .type " #name ", %function; " #name ":" code "ret; .size " #name ", .-" #name)
BARE(leaf_code, COUNT_DOWN);
BARE(framed_code, FRAMED);
BARE(stub_code, STUB);
BARE(untabled_code, UNTABLED);
BARE(unreadable_code, UNREADABLE);

static void (*generated(void (*code)(void (*)(void))))(void (*)(void)) {
    static char *page;
    if (!page) {
        page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        __builtin___clear_cache(memcpy(page, code, 64), page + 64);
    }
    return (void (*)(void (*)(void)))page;
}

KEPT void in_jit_leaf(void) { generated(leaf_code)(spin), sink++; }
KEPT void in_jit_frame(void) { generated(framed_code)(spin), sink++; }
KEPT void in_jit_stub(void) { generated(stub_code)(spin), sink++; }
KEPT void in_bare_frame(void) { framed_code(spin), sink++; }
KEPT void in_untabled(void) { untabled_code(spin), sink++; }
KEPT void in_unreadable(void) { unreadable_code(spin), sink++; }

#define SHAPE(name) {#name, in_##name}
static const struct shape {
    const char *name;
    void (*enter)(void);
} shapes[] = {SHAPE(qsort),    SHAPE(signal),    SHAPE(other_stack), SHAPE(vdso),       SHAPE(plt),     SHAPE(kernel),
              SHAPE(realigned), SHAPE(depths),   SHAPE(secret),      SHAPE(library),    SHAPE(child),   SHAPE(last_call),
              SHAPE(jit_leaf), SHAPE(jit_frame), SHAPE(jit_stub),    SHAPE(bare_frame), SHAPE(untabled), SHAPE(copied_text),
              SHAPE(unreadable)};

static double seconds;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

KEPT void *repeat(void *shape) {
    // A pause of the machine counts for little.
    for (double left = seconds, before = now(), after; left > 0; before = after) {
        ((const struct shape *)shape)->enter();
        after = now();
        left -= after - before < 0.02 ? after - before : 0.02;
    }
    return NULL;
}

// Each shape, of those that are named with commas between, gets a process that bears its name.
int main(int argc, char **argv) {
    seconds = argc > 2 ? atof(argv[2]) : 0;
    libraries = argv + 3;
    for (char *name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
        if (fork()) {
            wait(NULL);
            continue;
        }
        pthread_setname_np(pthread_self(), name);
        pthread_t thread;
        if (!strcmp(name, "thread")) pthread_create(&thread, NULL, repeat, (void *)shapes), pthread_join(thread, NULL);
        for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
            if (!strcmp(name, shapes[i].name)) repeat((void *)&shapes[i]);
        break;
    }
    return 0;
}
