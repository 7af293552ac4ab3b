// Linked into an arm64 program, this samples it where there is no perf_event, as under qemu-user.
// Each process appends to NAME.stacks, and leaves its map in NAME.maps. tests/native/walk_test.c reads them.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

extern char *__libc_stack_end;

static int open_own(const char *suffix, int flags) {
    char name[32] = "";
    prctl(PR_GET_NAME, name);
    return open(strcat(name, suffix), O_WRONLY | O_CREAT | flags, 0644);
}

static void take(int number, siginfo_t *info, void *context) {
    const mcontext_t *interrupted = &((ucontext_t *)context)->uc_mcontext;
    uint64_t size = (uint64_t)__libc_stack_end - interrupted->sp;
    int fd = open_own(".stacks", O_APPEND);
    write(fd, interrupted->regs, 33 * 8), write(fd, &size, 8), write(fd, (void *)interrupted->sp, size), close(fd);
    static unsigned count;
    if (count++ % 64) return;
    fd = open_own(".maps", O_TRUNC);
    static char text[1 << 16];
    int maps = open("/proc/self/maps", O_RDONLY);
    for (ssize_t got; (got = read(maps, text, sizeof text)) > 0;) write(fd, text, (size_t)got);
    close(maps), close(fd);
}

static void begin(void) {
    static char own_stack[1 << 17];
    sigaltstack(&(stack_t){.ss_sp = own_stack, .ss_size = sizeof own_stack}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = take, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
}

__attribute__((constructor)) static void prepare(void) { pthread_atfork(NULL, NULL, begin); }

// The emulator's own trampoline is in no file, where a kernel's is in the vDSO.
void trampoline(void);
__asm__(".text; nop; .globl trampoline; .type trampoline, %function; trampoline: mov x8, #139; svc #0; .size trampoline, 8");

sighandler_t signal(int number, sighandler_t handler) {
    uint64_t action[] = {(uint64_t)handler, 0x04000000, (uint64_t)trampoline, 0};  // SA_RESTORER
    syscall(SYS_rt_sigaction, number, action, NULL, 8);
    return NULL;
}
