// Reads a block of samples. A recording may come from anywhere, so every size and number is
// checked.
#include "format/callers.h"
#include "format/sample_block.h"

// Keys are copied out of the block, to align them.
struct pm_samples {
    struct buffer keys[TABLE_COUNT], stack_ends, column_bytes;
    uint32_t counts[TABLE_COUNT], stacks_met;
    struct span columns[COLUMN_COUNT];
    struct prediction *predictions;
    uint64_t previous_ns;
    bool has_window, cuts;
    uint64_t since_ns, until_ns;
    double scale;
    struct intern active;
};

static bool take_table(struct span *from, struct pm_samples *samples, int table, size_t size) {
    struct span keys;
    if (!take_u32(from, &samples->counts[table]) ||
        !take_span(from, samples->counts[table] * size, &keys))
        return false;
    buffer_add(&samples->keys[table], keys.at, samples->counts[table] * size);
    return !samples->keys[table].failed;
}

static bool take_columns(struct span *from, struct pm_samples *samples) {
    struct buffer *bytes = &samples->column_bytes;
    buffer_add(bytes, from->at, (size_t)(from->end - from->at));
    if (!bytes->size)
        return false;
    struct span rest = {bytes->bytes, bytes->bytes + bytes->size};
    for (uint32_t i = 0, size; i < COLUMN_COUNT; i++)
        if (!take_u32(&rest, &size) || !take_span(&rest, size, &samples->columns[i]))
            return false;
    return true;
}

struct pm_samples *pm_samples_open(const uint8_t *plain, size_t size) {
    struct pm_samples *samples = calloc(1, sizeof *samples);
    struct span from = {plain, plain + size};
    if (samples && take_table(&from, samples, CONTEXTS, sizeof(struct context)) &&
        take_table(&from, samples, IPS, sizeof(struct place)) &&
        callers_read(&from, &samples->stack_ends, &samples->keys[CALLERS]) &&
        take_columns(&from, samples) &&
        (samples->predictions =
             calloc(samples->counts[CONTEXTS] + 1ull, sizeof(struct prediction)))) {
        samples->counts[CALLERS] = (uint32_t)(samples->stack_ends.size / sizeof(uint32_t));
        return samples;
    }
    pm_samples_free(samples);
    return NULL;
}

void pm_samples_free(struct pm_samples *samples) {
    if (!samples)
        return;
    for (int i = 0; i < TABLE_COUNT; i++)
        buffer_deinit(&samples->keys[i]);
    buffer_deinit(&samples->stack_ends);
    buffer_deinit(&samples->column_bytes);
    intern_deinit(&samples->active);
    free(samples->predictions);
    free(samples);
}

static bool read_next(struct pm_samples *samples, struct pm_sample *sample) {
    uint64_t values[COLUMN_COUNT];
    for (int i = 0; i < ADDRESS_COLUMN; i++)
        if (!take_varint(&samples->columns[i], &values[i]))
            return false;
    const uint32_t *counts = samples->counts;
    const uint32_t *ends = (const uint32_t *)samples->stack_ends.bytes;
    uint64_t stack = values[CALLERS_COLUMN] ? values[CALLERS_COLUMN] - 1 : samples->stacks_met++;
    if (values[CONTEXT_COLUMN] >= counts[CONTEXTS] || values[IP_COLUMN] >= counts[IPS] ||
        stack >= counts[CALLERS])
        return false;

    const struct context *context =
        (const struct context *)samples->keys[CONTEXTS].bytes + values[CONTEXT_COLUMN];
    for (int i = ADDRESS_COLUMN; i < columns_of(context); i++)
        if (!take_varint(&samples->columns[i], &values[i]))
            return false;
    const struct place *place = (const struct place *)samples->keys[IPS].bytes + values[IP_COLUMN];
    struct prediction *prediction = &samples->predictions[values[CONTEXT_COLUMN]];
    uint32_t start = stack ? ends[stack - 1] : 0;
    *sample = (struct pm_sample){
        .time_ns = predicted_time(prediction, samples->previous_ns) + unzigzag(values[TIME_COLUMN]),
        .period = prediction->period + unzigzag(values[PERIOD_COLUMN]),
        .ip = place->ip,
        .callers = (const uint64_t *)(samples->keys[CALLERS].bytes + start),
        .depth = (ends[stack] - start) / sizeof(uint64_t),
        .pid = context->pid,
        .tid = context->tid,
        .cpu = context->cpu,
        .event = context->event,
        .in_kernel = place->in_kernel != 0,
    };
    if (context->is_data) {
        uint64_t pfn = prediction->pfn + unzigzag(values[PFN_COLUMN]);
        sample->is_data = true;
        sample->is_major = context->is_major != 0;
        sample->address = prediction->address + unzigzag(values[ADDRESS_COLUMN]);
        sample->physical = pfn ? pfn << PFN_SHIFT | sample->address % (1 << PFN_SHIFT) : 0;
        sample->page_bits = values[PAGE_BITS_COLUMN] % 64;
        sample->latency = values[LATENCY_COLUMN];
        sample->data_source = values[SOURCE_COLUMN];
    }
    predict_after(prediction, sample);
    samples->previous_ns = sample->time_ns;
    return true;
}

void pm_samples_keep_to(struct pm_samples *samples, uint64_t since_ns, uint64_t until_ns,
                        double scale, bool cuts) {
    samples->has_window = true;
    samples->cuts = cuts;
    samples->since_ns = since_ns;
    samples->until_ns = until_ns;
    samples->scale = scale;
}

// Returns whether any of a record is within the window, having cut it to that part.
static bool fit_to_window(const struct pm_samples *samples, struct pm_sample *sample) {
    if (!samples->cuts || !is_interval(sample)) {
        bool is_waker = sample->event == (PM_WAIT | PM_WAKER);
        if (samples->scale != 1)
            sample->period = (uint64_t)((double)sample->period * samples->scale);
        return !is_waker && samples->since_ns <= sample->time_ns &&
               sample->time_ns <= samples->until_ns;
    }
    uint64_t since_ns = sample->time_ns - sample->period;
    if (since_ns < samples->since_ns) {
        since_ns = samples->since_ns;
        sample->event |= PM_WAIT_BEGAN_EARLIER;
    }
    if (sample->time_ns > samples->until_ns) {
        sample->time_ns = samples->until_ns;
        sample->event = (uint16_t)((sample->event | PM_WAIT_GOES_ON) & ~PM_WAIT_INTERRUPTED);
    }
    sample->period = sample->time_ns - since_ns;
    return since_ns < sample->time_ns;
}

bool pm_samples_next(struct pm_samples *samples, struct pm_sample *sample) {
    while (read_next(samples, sample))
        if (!samples->has_window || fit_to_window(samples, sample))
            return true;
    return false;
}

bool pm_samples_next_waker(struct pm_samples *samples, struct pm_sample *sample) {
    while (pm_samples_next(samples, sample))
        if (sample->event == (PM_WAIT | PM_WAKER))
            return true;
    return false;
}

bool pm_samples_next_long(struct pm_samples *samples, uint64_t least_ns, struct pm_sample *sample) {
    while (pm_samples_next(samples, sample))
        if (is_interval(sample) && (sample->period >= least_ns ||
                                    sample->event & (PM_WAIT_BEGAN_EARLIER | PM_WAIT_GOES_ON)))
            return true;
    return false;
}

bool pm_samples_next_active(struct pm_samples *samples, struct pm_sample *sample) {
    const uint16_t idle = PM_WAIT | PM_SLEEPING | PM_WAIT_BEGAN_EARLIER | PM_WAIT_GOES_ON;
    while (pm_samples_next(samples, sample)) {
        uint32_t thread[] = {sample->pid, sample->tid}, known = samples->active.count;
        if (sample->event != idle && intern_fixed(&samples->active, thread, sizeof thread) == known)
            return true;
    }
    return false;
}

bool pm_samples_next_of(struct pm_samples *samples, uint32_t pid, uint64_t since_ns,
                        uint64_t until_ns, struct pm_sample *sample) {
    while (pm_samples_next(samples, sample))
        if (sample->pid == pid && since_ns <= sample->time_ns && sample->time_ns <= until_ns)
            return true;
    return false;
}

size_t pm_samples_read_data(struct pm_samples *samples, struct pm_data_sample *to, size_t room) {
    size_t count = 0;
    struct pm_sample sample;
    while (count < room && pm_samples_next(samples, &sample)) {
        if (!sample.is_data)
            continue;
        to[count++] = (struct pm_data_sample){
            .time_ns = sample.time_ns,
            .address = sample.address,
            .physical = sample.physical,
            .ip = sample.ip,
            .period = sample.period,
            .pid = sample.pid,
            .tid = sample.tid,
            .event = sample.event,
            .page_bits = sample.page_bits,
            .in_kernel = sample.in_kernel,
            .latency = (uint32_t)sample.latency,
        };
    }
    return count;
}
