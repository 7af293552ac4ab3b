// Reads a block of samples. A recording may come from anywhere, so every size and number is checked.
#include "sample_block.h"

struct span {
    const uint8_t *at, *end;
};

// A table's ends and keys are copied out of the block, to align them.
struct table {
    uint32_t count, *ends;
    uint8_t *keys;
};

struct pm_samples {
    struct table tables[TABLE_COUNT];
    struct span columns[COLUMN_COUNT];
    uint8_t *column_bytes;
    struct prediction *predictions;
    uint64_t previous_ns;
};

static bool take_u32(struct span *from, uint32_t *value) {
    if ((size_t)(from->end - from->at) < sizeof *value) return false;
    memcpy(value, from->at, sizeof *value);
    from->at += sizeof *value;
    return true;
}

static void *take_copy(struct span *from, size_t size) {
    void *copy = size <= (size_t)(from->end - from->at) ? malloc(size + 1) : NULL;
    if (!copy) return NULL;
    memcpy(copy, from->at, size);
    from->at += size;
    return copy;
}

static bool take_varint(struct span *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && from->at < from->end; shift += 7) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

// Each key is one `unit` long or, if `repeats`, any number of units.
static bool take_table(struct span *from, struct table *table, size_t unit, bool repeats) {
    if (!take_u32(from, &table->count)) return false;
    if (!(table->ends = take_copy(from, table->count * sizeof(uint32_t)))) return false;
    uint32_t start = 0;
    for (uint32_t i = 0; i < table->count; start = table->ends[i++]) {
        uint32_t size = table->ends[i] - start;
        if (table->ends[i] < start || (repeats ? size % unit != 0 : size != unit)) return false;
    }
    return (table->keys = take_copy(from, start));
}

static bool take_columns(struct span *from, struct pm_samples *samples) {
    size_t total = (size_t)(from->end - from->at);
    if (!(samples->column_bytes = take_copy(from, total))) return false;
    struct span rest = {samples->column_bytes, samples->column_bytes + total};
    for (int i = 0; i < COLUMN_COUNT; i++) {
        uint32_t size;
        if (!take_u32(&rest, &size) || size > (size_t)(rest.end - rest.at)) return false;
        samples->columns[i] = (struct span){rest.at, rest.at + size};
        rest.at += size;
    }
    return true;
}

struct pm_samples *pm_samples_open(const uint8_t *plain, size_t size) {
    struct pm_samples *samples = calloc(1, sizeof *samples);
    struct span from = {plain, plain + size};
    if (samples && take_table(&from, &samples->tables[CONTEXTS], sizeof(struct context), false) &&
        take_table(&from, &samples->tables[IPS], sizeof(struct place), false) &&
        take_table(&from, &samples->tables[CALLERS], sizeof(uint64_t), true) && take_columns(&from, samples) &&
        (samples->predictions = calloc(samples->tables[CONTEXTS].count + 1ull, sizeof(struct prediction))))
        return samples;
    pm_samples_free(samples);
    return NULL;
}

void pm_samples_free(struct pm_samples *samples) {
    if (!samples) return;
    for (int i = 0; i < TABLE_COUNT; i++) {
        free(samples->tables[i].ends);
        free(samples->tables[i].keys);
    }
    free(samples->column_bytes);
    free(samples->predictions);
    free(samples);
}

bool pm_samples_next(struct pm_samples *samples, struct pm_sample *sample) {
    uint64_t values[COLUMN_COUNT];
    for (int i = 0; i < ADDRESS_COLUMN; i++)
        if (!take_varint(&samples->columns[i], &values[i])) return false;
    const struct table *contexts = &samples->tables[CONTEXTS], *ips = &samples->tables[IPS],
                       *callers = &samples->tables[CALLERS];
    uint64_t stack = values[CALLERS_COLUMN];
    if (values[CONTEXT_COLUMN] >= contexts->count || values[IP_COLUMN] >= ips->count || stack >= callers->count)
        return false;

    const struct context *context = (const struct context *)contexts->keys + values[CONTEXT_COLUMN];
    for (int i = ADDRESS_COLUMN; i < columns_of(context); i++)
        if (!take_varint(&samples->columns[i], &values[i])) return false;
    const struct place *place = (const struct place *)ips->keys + values[IP_COLUMN];
    struct prediction *prediction = &samples->predictions[values[CONTEXT_COLUMN]];
    uint32_t start = stack ? callers->ends[stack - 1] : 0;
    *sample = (struct pm_sample){
        .time_ns = predicted_time(prediction, samples->previous_ns) + unzigzag(values[TIME_COLUMN]),
        .period = prediction->period + unzigzag(values[PERIOD_COLUMN]),
        .ip = place->ip,
        .callers = (const uint64_t *)(callers->keys + start),
        .depth = (callers->ends[stack] - start) / sizeof(uint64_t),
        .pid = context->pid,
        .tid = context->tid,
        .cpu = context->cpu,
        .event = context->event,
        .in_kernel = place->in_kernel != 0,
    };
    if (context->is_data) {
        uint64_t frame = prediction->frame + unzigzag(values[FRAME_COLUMN]);
        sample->is_data = true;
        sample->is_major = context->is_major != 0;
        sample->address = prediction->address + unzigzag(values[ADDRESS_COLUMN]);
        sample->physical = frame ? frame << FRAME_BITS | sample->address % (1 << FRAME_BITS) : 0;
        sample->page_bits = values[PAGE_BITS_COLUMN] % 64;
        sample->latency = values[LATENCY_COLUMN];
        sample->data_source = values[SOURCE_COLUMN];
    }
    predict_after(prediction, sample);
    samples->previous_ns = sample->time_ns;
    return true;
}

size_t pm_samples_touches(struct pm_samples *samples, struct pm_touch *to, size_t room) {
    size_t count = 0;
    for (struct pm_sample s; count < room && pm_samples_next(samples, &s);)
        if (s.is_data)
            to[count++] = (struct pm_touch){s.time_ns, s.address, s.physical, s.ip, s.period, s.pid, s.tid,
                                            s.event, s.page_bits, s.in_kernel, (uint32_t)s.latency};
    return count;
}
