// Makes and names functions as fast as it can, with a write for each, and runs each for a moment.
// Usage: flood map|dump COUNT. Says its pid, when it began and its last function, and waits for EOF.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define SLOT 64

#ifdef __aarch64__
static const uint32_t loop[] = {0xf1000400, 0x54ffffe1, 0xd65f03c0};
#else
static const uint8_t loop[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
#endif

static uint64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ull + t.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    uint64_t count = strtoull(argv[2], NULL, 10), pid = getpid();
    int is_dump = !strcmp(argv[1], "dump");
    char path[64];
    snprintf(path, sizeof path, is_dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    int fd = open(path, O_CREAT | O_TRUNC | O_RDWR, 0644);
    if (is_dump) {
        uint32_t header[10] = {0x4A695444, 1, sizeof header, 62, 0, pid};
        if (write(fd, header, sizeof header) < 0) return 1;
        mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);
    }
    char *code = mmap(NULL, count * SLOT, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t began = now(), at = 0;
    for (uint64_t i = 0; i < count; i++) {
        at = (uintptr_t)memcpy(code + i * SLOT, loop, sizeof loop);
        __builtin___clear_cache((char *)at, (char *)at + SLOT);
        struct { uint64_t fields[7]; char text[128 + SLOT]; } load = {{0, now(), pid << 32 | pid, at, at, SLOT, i}, ""};
        int length = is_dump ? 0 : sprintf(load.text, "%lx %x ", at, SLOT);
        length += sprintf(load.text + length, "JS:*function_%lu /srv/app/lib/module_%lu.js:%lu:1", i, i / 50, i % 999);
        load.text[length++] = is_dump ? 0 : '\n';
        uint64_t size = is_dump ? sizeof load.fields + length + SLOT : (uint64_t)length;
        load.fields[0] = size << 32;
        if (write(fd, is_dump ? (void *)&load : load.text, size) < 0) return 1;
        ((void (*)(long))at)(1000);
    }
    printf("%lu %lu %lu\n", pid, began, at), fflush(stdout);
    while (getchar() != EOF) continue;
}
