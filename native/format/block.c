#include "format/block.h"

#include <errno.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd_errors.h>

#define MAGIC 0x4b424d50  // "PMBK"
#define LEVEL 1
#define LARGEST (1u << 30)

struct __attribute__((packed)) header {
    uint32_t magic, count, plain_size, stored_size;
    uint64_t first_ns, last_ns;
    uint32_t checksum;  // of the fields above; zstd checks the rest
};
_Static_assert(sizeof(struct header) == PM_BLOCK_HEADER_SIZE,
               "the header's size is part of the format");

static uint32_t checksum(const struct header *header) {
    return (uint32_t)crc32(0, (const Bytef *)header, offsetof(struct header, checksum));
}

bool pm_block_parse(const uint8_t *bytes, struct pm_block *block) {
    struct header header;
    memcpy(&header, bytes, sizeof header);
    *block = (struct pm_block){header.count, header.plain_size, header.stored_size, header.first_ns,
                               header.last_ns};
    return header.magic == MAGIC && header.checksum == checksum(&header) &&
           header.plain_size <= LARGEST;
}

static int64_t compress_with(ZSTD_CCtx *zstd, const uint8_t *from, size_t size, uint8_t *to,
                             size_t room) {
    if (!zstd)
        return -ENOMEM;
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, LEVEL);
    // In columns of small numbers, shorter matches are chance.
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_checksumFlag, 1);
    size_t written = ZSTD_compress2(zstd, to, room, from, size);
    return ZSTD_isError(written) ? -ENOMEM : (int64_t)written;
}

int64_t pm_compress(const uint8_t *from, size_t size, uint8_t *to, size_t room) {
    static ZSTD_CCtx *spare;  // making one costs more than a small blob does
    ZSTD_CCtx *zstd = __atomic_exchange_n(&spare, NULL, __ATOMIC_ACQ_REL) ?: ZSTD_createCCtx();
    int64_t written = compress_with(zstd, from, size, to, room);
    ZSTD_freeCCtx(__atomic_exchange_n(&spare, zstd, __ATOMIC_ACQ_REL));
    return written;
}

int64_t pm_decompress(const uint8_t *from, size_t size, uint8_t *to, size_t room) {
    size_t written = ZSTD_decompress(to, room, from, size);
    if (!ZSTD_isError(written))
        return (int64_t)written;
    return ZSTD_getErrorCode(written) == ZSTD_error_memory_allocation ? -ENOMEM : -EBADMSG;
}

static int write_at_end(struct block_file *file, const uint8_t *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file->fd, bytes + done, size - done, (off_t)(file->size + done));
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0) {
            int error = written ? errno : ENOSPC;
            // Should the stub stay, the next block overwrites it.
            while (ftruncate(file->fd, (off_t)file->size) && errno == EINTR)
                continue;
            return -error;
        }
        done += (size_t)written;
    }
    file->size += size;
    return 0;
}

int block_file_append(struct block_file *file, const struct pm_block *block,
                      const struct buffer *plain) {
    size_t room = ZSTD_compressBound(plain->size);
    if (!file->zstd)
        file->zstd = ZSTD_createCCtx();
    if (plain->failed || plain->size > LARGEST ||
        !buffer_reserve(&file->stored, sizeof(struct header) + room))
        return -ENOMEM;
    uint8_t *bytes = file->stored.bytes;
    int64_t stored =
        compress_with(file->zstd, plain->bytes, plain->size, bytes + sizeof(struct header), room);
    if (stored < 0)
        return (int)stored;
    struct header header = {
        MAGIC,
        block->count,
        (uint32_t)plain->size,
        (uint32_t)stored,
        block->first_ns,
        block->last_ns,
        0,
    };
    header.checksum = checksum(&header);
    memcpy(bytes, &header, sizeof header);
    return write_at_end(file, bytes, sizeof header + (size_t)stored);
}

void block_file_deinit(struct block_file *file) {
    ZSTD_freeCCtx(file->zstd);
    buffer_deinit(&file->stored);
}
