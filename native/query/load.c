// Adds samples up by step of the wall clock and by series. api.h describes the calls.
#include <errno.h>

#include "base/intern.h"
#include "query/api.h"

struct pm_load {
    int64_t step_ns;
    struct intern keys;
    struct buffer cells;
};

struct pm_load *pm_load_new(int64_t step_ns) {
    struct pm_load *load = malloc(sizeof *load);
    if (load)
        *load = (struct pm_load){.step_ns = step_ns};
    return load;
}

void pm_load_free(struct pm_load *load) {
    pm_load_clear(load);
    free(load);
}

void pm_load_clear(struct pm_load *load) {
    intern_deinit(&load->keys);
    buffer_deinit(&load->cells);
}

const void *pm_load_cells(const struct pm_load *load, size_t *size) {
    *size = load->cells.size;
    return load->cells.bytes;
}

static void add(struct pm_load *load, int64_t step, uint32_t series, uint32_t count,
                double amount) {
    uint64_t key[] = {(uint64_t)step, series};
    uint32_t number = intern_fixed(&load->keys, key, sizeof key);
    if (number >= load->cells.size / sizeof(struct pm_cell))
        buffer_add(&load->cells, &(struct pm_cell){.step = step, .series = series},
                   sizeof(struct pm_cell));
    if (load->cells.failed)
        return;
    struct pm_cell *cell = (struct pm_cell *)load->cells.bytes + number;
    cell->count += count;
    cell->amount += amount;
}

static int outcome(const struct pm_load *load) {
    return load->keys.failed || load->cells.failed ? -ENOMEM : 0;
}

// Shares a wait out among the steps that it crosses. It is counted in the last.
static void add_wait(struct pm_load *load, int64_t end_ns, int64_t length_ns, uint32_t series) {
    int64_t at_ns = length_ns < end_ns ? end_ns - length_ns : 0;
    while (at_ns < end_ns && !outcome(load)) {
        int64_t step = at_ns / load->step_ns;
        int64_t piece_ns = load->step_ns - at_ns % load->step_ns;
        piece_ns = piece_ns < end_ns - at_ns ? piece_ns : end_ns - at_ns;
        at_ns += piece_ns;
        add(load, step, series, at_ns == end_ns, (double)piece_ns);
    }
}

int pm_load_add_samples(struct pm_load *load, const struct pm_stacked *samples, size_t count,
                        const uint32_t *series_of, const bool *is_timed,
                        const struct pm_clock_sync *syncs, size_t sync_count) {
    size_t sync = 0;
    for (const struct pm_stacked *sample = samples; sample < samples + count; sample++) {
        while (sync + 1 < sync_count && syncs[sync + 1].since_ns <= sample->time_ns)
            sync++;
        int64_t wall_ns = (int64_t)(sample->time_ns + (uint64_t)syncs[sync].wall_offset_ns);
        uint32_t series = series_of[sample->thread];
        if (is_timed[sample->thread])
            add_wait(load, wall_ns, (int64_t)(sample->period & INT64_MAX), series);
        else
            add(load, wall_ns / load->step_ns, series, sample->ip != (uint64_t)PM_UNSAMPLED,
                (double)sample->period);
    }
    return outcome(load);
}

int pm_load_add_cells(struct pm_load *load, const struct pm_cell *cells, size_t count,
                      int64_t step_ns, const uint32_t *series_of, const double *scales,
                      size_t series_count) {
    int64_t ratio = load->step_ns / step_ns;
    for (const struct pm_cell *cell = cells; cell < cells + count; cell++)
        if (cell->series < series_count && series_of[cell->series] != PM_SKIP)
            add(load, cell->step / ratio, series_of[cell->series], cell->count,
                cell->amount * scales[cell->series]);
    return outcome(load);
}
