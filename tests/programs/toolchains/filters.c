// Runs BPF programs that are attached to nothing, one after another, each for 0.15 s of CPU time.
// It loads the first, waits for a byte on stdin, and prints each one's name with when it ran.
#include <assert.h>
#include <linux/bpf.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LENGTH 2000

static long now_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int load(const char *name) {
    static struct bpf_insn code[LENGTH] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1}};
    for (int i = 1; i < LENGTH - 1; i++)
        code[i] = (struct bpf_insn){.code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 12345};
    code[LENGTH - 1].code = BPF_JMP | BPF_EXIT;
    static union bpf_attr attr = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = LENGTH};
    attr.insns = (long)code;
    attr.license = (long)"GPL";
    strncpy(attr.prog_name, name, sizeof attr.prog_name - 1);
    return syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof attr);
}

int main(int count, char **names) {
    static union bpf_attr attr;
    static char packet[64];
    for (int i = 1; i < count; i++) {
        int fd = load(names[i]);
        assert(fd >= 0);
        if (i == 1) {
            assert(write(1, "\n", 1) == 1);
            getchar();
        }
        attr.test.prog_fd = fd;
        attr.test.data_in = (long)packet;
        attr.test.data_size_in = sizeof packet;
        attr.test.repeat = 500;
        long since_ns = now_ns(CLOCK_MONOTONIC);
        for (long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + 150000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;)
            assert(!syscall(SYS_bpf, BPF_PROG_TEST_RUN, &attr, sizeof attr));
        printf("%s %ld %ld\n", names[i], since_ns, now_ns(CLOCK_MONOTONIC));
        close(fd);
        usleep(80000);  // for its memory to be freed, and used again
    }
    return 0;
}
