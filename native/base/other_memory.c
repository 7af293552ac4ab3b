#include "base/other_memory.h"

#include <string.h>
#include <unistd.h>

#include "base/hash.h"

#define IS_PRESENT (1ull << 63)
#define ADDRESS_LIMIT (1ull << 56)

void other_memory_turn(struct other_memory *memory, int memory_fd, int pagemap_fd) {
    memory->memory_fd = memory_fd;
    memory->pagemap_fd = pagemap_fd;
    memory->turn++;
}

static bool fetch(const struct other_memory *memory, uint8_t *to, uint64_t address) {
    uint64_t entry, page = address / (uint64_t)getpagesize();
    return address < ADDRESS_LIMIT &&
           pread(memory->pagemap_fd, &entry, sizeof entry, (off_t)(page * sizeof entry)) ==
               sizeof entry &&
           entry & IS_PRESENT &&
           pread(memory->memory_fd, to, MEMORY_CHUNK, (off_t)address) == MEMORY_CHUNK;
}

static const uint8_t *chunk_at(struct other_memory *memory, uint64_t address) {
    uint64_t number = address / MEMORY_CHUNK;
    size_t slot = (fibonacci_hash(number) >> 32) % MEMORY_CHUNKS;
    if (memory->tags[slot].turn != memory->turn || memory->tags[slot].number != number) {
        memory->tags[slot].turn = memory->turn;
        memory->tags[slot].number = number;
        memory->tags[slot].is_present = fetch(memory, memory->chunks[slot], number * MEMORY_CHUNK);
    }
    return memory->tags[slot].is_present ? memory->chunks[slot] : NULL;
}

size_t other_memory_read(struct other_memory *memory, void *to, size_t size, uint64_t address) {
    size_t done = 0;
    for (const uint8_t *chunk; done < size && (chunk = chunk_at(memory, address + done));) {
        size_t within = (address + done) % MEMORY_CHUNK, rest = MEMORY_CHUNK - within;
        size_t count = rest < size - done ? rest : size - done;
        memcpy((uint8_t *)to + done, chunk + within, count);
        done += count;
    }
    return done;
}
