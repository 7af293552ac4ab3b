// Reads another process's memory, but only pages that are present, so that reading makes none and
// waits for no disk. It remembers what it has read.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MEMORY_CHUNK = 4096, MEMORY_CHUNKS = 1024 };

struct other_memory {
    int memory_fd, pagemap_fd;
    uint64_t turn;
    struct {
        uint64_t turn, number;
        bool is_present;
    } tags[MEMORY_CHUNKS];
    uint8_t chunks[MEMORY_CHUNKS][MEMORY_CHUNK];
};

// Forgets all, and turns to a process's /proc/PID/mem and pagemap. It may begin as all zeros.
void other_memory_turn(struct other_memory *memory, int memory_fd, int pagemap_fd);
// Reads up to the first page that is not there, and returns how many bytes that is.
size_t other_memory_read(struct other_memory *memory, void *to, size_t size, uint64_t address);
