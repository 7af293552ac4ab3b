// An append-only file of compressed, checksummed blocks.
#pragma once

#include <zstd.h>

#include "base/buffer.h"
#include "format/api.h"

struct block_file {
    int fd;  // borrowed
    uint64_t size;
    ZSTD_CCtx *zstd;
    struct buffer stored;
};

// Counts one more item, of this time, into a block that is being filled.
static inline void block_include(struct pm_block *block, uint64_t time_ns) {
    if (!block->count++)
        block->first_ns = block->last_ns = time_ns;
    if (time_ns < block->first_ns)
        block->first_ns = time_ns;
    if (time_ns > block->last_ns)
        block->last_ns = time_ns;
}

// Compresses and appends a block, with the count and times of `block`. After a failure the file is
// as it was before.
int block_file_append(struct block_file *file, const struct pm_block *block,
                      const struct buffer *plain);
void block_file_deinit(struct block_file *file);
