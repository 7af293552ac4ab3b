// Encodes samples into a block.
#include "format/callers.h"
#include "format/sample_block.h"

#define MAX_SAMPLES 65536
#define MAX_STACK_BYTES (1 << 20)

bool sample_writer_add(struct sample_writer *writer, const struct pm_sample *sample) {
    block_include(&writer->block, sample->time_ns);
    struct context context = {sample->pid,   sample->tid,     sample->cpu,
                              sample->event, sample->is_data, sample->is_major};
    uint32_t number = intern_fixed(&writer->tables[CONTEXTS], &context, sizeof context);
    bool is_new = number * sizeof(struct prediction) >= writer->predictions.size;
    if (is_new)
        buffer_add(&writer->predictions, &(struct prediction){0}, sizeof(struct prediction));
    if (writer->predictions.failed)
        return false;
    struct prediction *prediction = (struct prediction *)writer->predictions.bytes + number;

    struct place place = {sample->ip, sample->in_kernel};
    uint32_t known = writer->tables[CALLERS].count;
    uint32_t stack =
        intern(&writer->tables[CALLERS], sample->callers, sample->depth * sizeof(uint64_t));
    uint64_t values[COLUMN_COUNT] = {
        [CONTEXT_COLUMN] = number,
        [IP_COLUMN] = intern_fixed(&writer->tables[IPS], &place, sizeof place),
        [CALLERS_COLUMN] = stack < known ? stack + 1 : 0,
        [TIME_COLUMN] = zigzag(sample->time_ns - predicted_time(prediction, writer->previous_ns)),
        [PERIOD_COLUMN] = zigzag(sample->period - prediction->period),
        [ADDRESS_COLUMN] = zigzag(sample->address - prediction->address),
        [PFN_COLUMN] = zigzag((sample->physical >> PFN_SHIFT) - prediction->pfn),
        [PAGE_BITS_COLUMN] = sample->page_bits,
        [LATENCY_COLUMN] = sample->latency,
        [SOURCE_COLUMN] = sample->data_source,
    };
    for (int i = 0; i < columns_of(&context); i++)
        buffer_add_varint(&writer->columns[i], values[i]);
    predict_after(prediction, sample);
    writer->previous_ns = sample->time_ns;
    return is_new;
}

bool sample_writer_is_full(const struct sample_writer *writer) {
    return writer->block.count >= MAX_SAMPLES ||
           writer->tables[CALLERS].keys.size >= MAX_STACK_BYTES;
}

void sample_writer_finish(struct sample_writer *writer, struct buffer *plain) {
    buffer_clear(plain);
    for (int i = 0; i < TABLE_COUNT; i++) {
        if (i == CALLERS)
            callers_write(&writer->tables[i], &writer->frames, plain);
        else
            intern_write(&writer->tables[i], plain);
        intern_clear(&writer->tables[i]);
    }
    for (int i = 0; i < COLUMN_COUNT; i++) {
        struct buffer *column = &writer->columns[i];
        buffer_add_u32(plain, (uint32_t)column->size);
        buffer_add(plain, column->bytes, column->size);
        plain->failed |= column->failed;
        buffer_clear(column);
    }
    plain->failed |= writer->predictions.failed;
    buffer_clear(&writer->predictions);
    writer->block = (struct pm_block){0};
    writer->previous_ns = 0;
}

void sample_writer_deinit(struct sample_writer *writer) {
    for (int i = 0; i < TABLE_COUNT; i++)
        intern_deinit(&writer->tables[i]);
    for (int i = 0; i < COLUMN_COUNT; i++)
        buffer_deinit(&writer->columns[i]);
    intern_deinit(&writer->frames);
    buffer_deinit(&writer->predictions);
}
