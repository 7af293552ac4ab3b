// An append-only file of compressed, checksummed blocks.
#pragma once

#include <zstd.h>

#include "buffer.h"
#include "perfmapd.h"

struct block_file {
    int fd;  // borrowed
    uint64_t size;
    ZSTD_CCtx *zstd;
    struct buffer stored;
};

// Counts one more item, of this time, into a block that is being filled.
static inline void block_include(struct pm_block *block, uint64_t time_ns) {
    if (!block->count++) block->first_ns = block->last_ns = time_ns;
    if (time_ns < block->first_ns) block->first_ns = time_ns;
    if (time_ns > block->last_ns) block->last_ns = time_ns;
}

// Takes the count and times from `block`. After a failure the file is as it was before.
int block_file_append(struct block_file *file, const struct pm_block *block, const struct buffer *plain);
void block_file_deinit(struct block_file *file);
