// Stores samples that come from somewhere other than a ring.
#include <errno.h>

#include "format/sample_block.h"

struct pm_sample_store {
    struct block_file file;
    struct sample_writer writer;
    struct buffer plain;
};

struct pm_sample_store *pm_sample_store_new(int fd) {
    struct pm_sample_store *store = malloc(sizeof *store);
    if (store)
        *store = (struct pm_sample_store){.file.fd = fd};
    return store;
}

void pm_sample_store_free(struct pm_sample_store *store) {
    if (!store)
        return;
    block_file_deinit(&store->file);
    sample_writer_deinit(&store->writer);
    buffer_deinit(&store->plain);
    free(store);
}

int pm_sample_store_flush(struct pm_sample_store *store) {
    struct pm_block block = store->writer.block;
    if (!block.count)
        return 0;
    sample_writer_finish(&store->writer, &store->plain);
    return block_file_append(&store->file, &block, &store->plain);
}

static int add(struct pm_sample_store *store, const struct pm_sample *sample) {
    sample_writer_add(&store->writer, sample);
    return sample_writer_is_full(&store->writer) ? pm_sample_store_flush(store) : 0;
}

int pm_sample_store_add(struct pm_sample_store *store, uint64_t time_ns, uint32_t pid, uint32_t tid,
                        uint32_t cpu, uint16_t event, uint64_t period, bool in_kernel, uint64_t ip,
                        const char *callers, uint32_t depth, const struct pm_sample *access) {
    buffer_clear(&store->plain);
    buffer_add(&store->plain, callers, depth * sizeof(uint64_t));  // to align them
    if (store->plain.failed)
        return -ENOMEM;
    struct pm_sample sample = access ? *access : (struct pm_sample){0};
    sample.time_ns = time_ns;
    sample.period = period;
    sample.ip = ip;
    sample.callers = (const uint64_t *)store->plain.bytes;
    sample.depth = depth;
    sample.pid = pid;
    sample.tid = tid;
    sample.cpu = cpu;
    sample.event = event;
    sample.in_kernel = in_kernel;
    sample.is_data = access;
    return add(store, &sample);
}

static int compare_pids(const void *one, const void *other) {
    uint32_t a = *(const uint32_t *)one, b = *(const uint32_t *)other;
    return (a > b) - (a < b);
}

int pm_sample_store_copy(struct pm_sample_store *store, struct pm_samples *samples,
                         const uint32_t *pids, size_t count) {
    int error = 0;
    for (struct pm_sample sample; count && !error && pm_samples_next(samples, &sample);)
        if (bsearch(&sample.pid, pids, count, sizeof *pids, compare_pids))
            error = add(store, &sample);
    return error;
}
