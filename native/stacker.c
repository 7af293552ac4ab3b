// Turns samples into a tree of labelled stacks, so that Python names a place once for each stretch of
// time in which its meaning holds. perfmapd.h gives the order of the calls.
#include <errno.h>

#include "intern.h"
#include "perfmapd.h"

#define MAX_SAMPLES (1 << 19)
#define MAX_STEPS (1 << 19)
#define LOWEST_MARKER ((uint64_t)-4095)
#define USER_MARKER ((uint64_t)-512)

// There are three trees. In each, a node's number is its index plus one, and 0 is the root.
// Steps are stacks of sites, routes are stacks of pieces, and the result has stacks of labels.
struct step {
    struct pm_site site;
    uint64_t parent;
};

struct step_state {
    uint64_t since_ns, until_ns;  // for when `route` holds; the second is excluded
    uint32_t site_plus_one, route;
};

struct pm_call_tree {
    uint32_t depth;
    bool hides_kernel;
    struct intern nodes;  // it alone outlasts a round
    struct intern threads, steps, sites, piece_numbers, pairs, leaf_pairs, stacks_in_block;
    struct buffer samples, states, routes, pieces, totals, leaves, tops, scratch;
    struct buffer path;  // the numbers of the steps of the last stack, from the root
};

#define ITEMS(buffer, type) ((type *)(buffer).bytes)
#define COUNT(buffer, type) ((buffer).size / sizeof(type))
#define TABLES(s) \
    {&s->threads, &s->steps, &s->sites, &s->piece_numbers, &s->pairs, &s->leaf_pairs, &s->stacks_in_block}
#define BUFFERS(s) {&s->samples, &s->states, &s->routes, &s->pieces, &s->totals, &s->leaves, &s->tops, &s->scratch, &s->path}
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static int outcome(struct pm_call_tree *s) {
    struct intern *tables[] = TABLES(s);
    struct buffer *buffers[] = BUFFERS(s);
    bool failed = s->nodes.failed;
    for (size_t i = 0; i < LENGTH(tables); i++) failed |= tables[i]->failed;
    for (size_t i = 0; i < LENGTH(buffers); i++) failed |= buffers[i]->failed;
    return failed ? -ENOMEM : 0;
}

struct pm_call_tree *pm_call_tree_new(uint32_t depth, bool hides_kernel) {
    struct pm_call_tree *s = malloc(sizeof *s);
    if (s) *s = (struct pm_call_tree){.depth = depth, .hides_kernel = hides_kernel};
    return s;
}

void pm_call_tree_clear(struct pm_call_tree *s) {
    struct intern *tables[] = TABLES(s);
    struct buffer *buffers[] = BUFFERS(s);
    for (size_t i = 0; i < LENGTH(tables); i++) intern_deinit(tables[i]);
    for (size_t i = 0; i < LENGTH(buffers); i++) buffer_deinit(buffers[i]);
}

void pm_call_tree_free(struct pm_call_tree *s) {
    if (!s) return;
    pm_call_tree_clear(s);
    intern_deinit(&s->nodes);
    free(s);
}

const void *pm_call_tree_view(const struct pm_call_tree *s, enum pm_view view, size_t *size) {
    const struct buffer *views[] = {
        [PM_THREADS] = &s->threads.keys, [PM_SITES] = &s->sites.keys, [PM_PIECES] = &s->pieces,
        [PM_NODES] = &s->nodes.keys,     [PM_TOTALS] = &s->totals,    [PM_LEAVES] = &s->leaves,
        [PM_STACKED] = &s->samples,
    };
    *size = views[view]->size;
    return views[view]->bytes;
}

static uint32_t add_steps(struct pm_call_tree *s, const struct pm_sample *sample) {
    buffer_clear(&s->scratch);
    if (!buffer_reserve(&s->scratch, (sample->depth + 1ull) * sizeof(struct pm_site))) return 0;
    struct pm_site *sites = ITEMS(s->scratch, struct pm_site);
    bool in_kernel = sample->in_kernel, is_return = true;
    uint32_t count = 0;
    sites[count++] = (struct pm_site){sample->ip, in_kernel ? 0 : sample->pid, in_kernel, false};
    for (uint32_t i = 0; i < sample->depth && count < s->depth; i++) {
        uint64_t address = sample->callers[i];
        if (address >= (uint64_t)PM_ENDS_FALLBACK && address <= (uint64_t)PM_ENDS_DEEPER)
            sites[count++] = (struct pm_site){(uint64_t)PM_ENDS_UNKNOWN, 0, false, true};
        else if (address >= LOWEST_MARKER) in_kernel = address != USER_MARKER;
        // A return address may lie past the end of the caller. Its call does not.
        else sites[count++] = (struct pm_site){address - is_return, in_kernel ? 0 : sample->pid, in_kernel, true};
        is_return = address < LOWEST_MARKER;
    }
    // It mostly begins as the last one did, and comparing is cheaper than looking up.
    uint32_t top = 0, shared = 0;
    for (const uint32_t *path = ITEMS(s->path, uint32_t); count && shared < COUNT(s->path, uint32_t); count--) {
        if (memcmp(&ITEMS(s->steps.keys, struct step)[path[shared] - 1].site, &sites[count - 1], sizeof *sites)) break;
        top = path[shared++];
    }
    s->path.size = shared * sizeof top;
    while (count--) {
        top = 1 + intern_fixed(&s->steps, &(struct step){sites[count], top}, sizeof(struct step));
        if (s->steps.failed) return 0;
        buffer_add_u32(&s->path, top);
    }
    return top;
}

// A block holds each list of callers once, so its address stands for it.
static uint32_t top_step(struct pm_call_tree *s, const struct pm_sample *sample) {
    uint64_t key[] = {(uintptr_t)sample->callers, sample->ip, sample->pid, sample->depth << 1 | sample->in_kernel};
    uint32_t number = intern_fixed(&s->stacks_in_block, key, sizeof key);
    if (number >= COUNT(s->tops, uint32_t)) buffer_add_u32(&s->tops, add_steps(s, sample));
    return s->tops.failed ? 0 : ITEMS(s->tops, uint32_t)[number];
}

static bool is_kernels(const struct pm_sample *sample) {
    return sample->in_kernel || (sample->ip >> 63 && sample->ip != (uint64_t)PM_UNSAMPLED);
}

int pm_call_tree_add(struct pm_call_tree *s, struct pm_samples *samples, uint64_t since_ns, uint64_t until_ns,
                   bool with_data) {
    intern_clear(&s->stacks_in_block);
    buffer_clear(&s->tops);
    for (struct pm_sample sample; pm_samples_next(samples, &sample);) {
        if (sample.time_ns < since_ns || sample.time_ns > until_ns || (sample.is_data && !with_data)) continue;
        struct pm_thread thread = {sample.pid, sample.tid, sample.event};
        struct pm_stacked stacked = {
            .time_ns = sample.time_ns,
            .period = sample.period,
            .ip = s->hides_kernel && is_kernels(&sample) ? 0 : sample.ip,
            .address = s->hides_kernel && sample.address >> 63 ? 0 : sample.address,
            .thread = intern_fixed(&s->threads, &thread, sizeof thread),
            .node = s->depth ? top_step(s, &sample) : 0,
            .cpu = sample.cpu,
        };
        buffer_add(&s->samples, &stacked, sizeof stacked);
        if (s->scratch.failed || s->path.failed) return -ENOMEM;
    }
    return outcome(s) ?: COUNT(s->samples, struct pm_stacked) >= MAX_SAMPLES || s->steps.count >= MAX_STEPS;
}

// The piece of a key that holds a time. It narrows `state` to that piece.
static uint32_t piece_at(struct pm_call_tree *s, const struct pm_span *spans, const uint64_t *cuts, uint32_t key,
                         uint64_t time_ns, struct step_state *state) {
    uint32_t low = spans[key].start, high = spans[key].end;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (cuts[middle] <= time_ns) low = middle + 1;
        else high = middle;
    }
    if (low > spans[key].start && cuts[low - 1] > state->since_ns) state->since_ns = cuts[low - 1];
    if (low < spans[key].end && cuts[low] < state->until_ns) state->until_ns = cuts[low];
    uint32_t number = intern_fixed(&s->piece_numbers, (uint32_t[]){key, low}, 2 * sizeof(uint32_t));
    if (number >= COUNT(s->pieces, struct pm_piece))
        buffer_add(&s->pieces, &(struct pm_piece){time_ns, key}, sizeof(struct pm_piece));
    return number;
}

static int by_time(const void *one, const void *other) {
    uint64_t a = ((const struct pm_stacked *)one)->time_ns, b = ((const struct pm_stacked *)other)->time_ns;
    return (a > b) - (a < b);
}

int pm_call_tree_cut_threads(struct pm_call_tree *s, const struct pm_span *spans, const uint64_t *cuts) {
    struct pm_stacked *samples = ITEMS(s->samples, struct pm_stacked);
    size_t count = COUNT(s->samples, struct pm_stacked), sorted = 1;
    while (sorted < count && samples[sorted - 1].time_ns <= samples[sorted].time_ns) sorted++;
    if (sorted < count) qsort(samples, count, sizeof *samples, by_time);
    for (size_t i = 0; i < count; i++)
        samples[i].thread = piece_at(s, spans, cuts, samples[i].thread, samples[i].time_ns, &(struct step_state){0});
    return outcome(s);
}

int pm_call_tree_label_threads(struct pm_call_tree *s, const uint32_t *labels) {
    size_t size = (s->steps.count + 1ull) * sizeof(struct step_state), kept = 0;
    if (!buffer_reserve(&s->states, size)) return -ENOMEM;
    struct step_state *states = memset(s->states.bytes, 0, size);
    states[0].until_ns = UINT64_MAX;
    const struct step *steps = ITEMS(s->steps.keys, struct step);
    struct pm_stacked *samples = ITEMS(s->samples, struct pm_stacked);
    for (size_t i = 0; i < COUNT(s->samples, struct pm_stacked); i++) {
        if ((samples[i].thread = labels[samples[i].thread]) == PM_SKIP) continue;
        for (uint64_t at = samples[i].node; at && !states[at].site_plus_one; at = steps[at - 1].parent)
            states[at].site_plus_one = 1 + intern_fixed(&s->sites, &steps[at - 1].site, sizeof(struct pm_site));
        samples[kept++] = samples[i];
    }
    s->samples.size = kept * sizeof *samples;
    intern_clear(&s->piece_numbers);
    buffer_clear(&s->pieces);
    return outcome(s);
}

int pm_call_tree_cut_sites(struct pm_call_tree *s, const struct pm_span *spans, const uint64_t *cuts) {
    struct step_state *states = ITEMS(s->states, struct step_state);
    const struct step *steps = ITEMS(s->steps.keys, struct step);
    struct pm_stacked *samples = ITEMS(s->samples, struct pm_stacked);
    for (size_t i = 0; i < COUNT(s->samples, struct pm_stacked); i++) {
        uint64_t time_ns = samples[i].time_ns;
        uint32_t at = samples[i].node;
        buffer_clear(&s->scratch);
        for (; at && (time_ns < states[at].since_ns || time_ns >= states[at].until_ns); at = steps[at - 1].parent)
            buffer_add_u32(&s->scratch, at);
        if (s->scratch.failed) return -ENOMEM;
        for (size_t left = COUNT(s->scratch, uint32_t); left--;) {
            struct step_state state = states[at];
            at = ITEMS(s->scratch, uint32_t)[left];
            state.site_plus_one = states[at].site_plus_one;
            struct pm_node route = {state.route, piece_at(s, spans, cuts, state.site_plus_one - 1, time_ns, &state)};
            buffer_add(&s->routes, &route, sizeof route);  // time only rises, so it is new
            state.route = (uint32_t)COUNT(s->routes, struct pm_node);
            states[at] = state;
        }
        samples[i].node = states[at].route;
    }
    return outcome(s);
}

static void count_in(struct intern *keys, struct buffer *totals, const struct pm_stacked *sample, uint32_t node) {
    struct pm_total total = {.thread = sample->thread, .node = node};
    uint32_t number = intern_fixed(keys, &total, offsetof(struct pm_total, count));
    if (number >= COUNT(*totals, struct pm_total)) buffer_add(totals, &total, sizeof total);
    if (totals->failed) return;
    ITEMS(*totals, struct pm_total)[number].count += sample->ip != (uint64_t)PM_UNSAMPLED;
    ITEMS(*totals, struct pm_total)[number].period += sample->period;
}

int pm_call_tree_label_sites(struct pm_call_tree *s, const uint32_t *labels) {
    buffer_clear(&s->scratch);
    if (!buffer_reserve(&s->scratch, (COUNT(s->routes, struct pm_node) + 1) * sizeof(uint32_t))) return -ENOMEM;
    uint32_t *nodes = ITEMS(s->scratch, uint32_t);  // by route
    nodes[0] = 0;
    for (uint32_t i = 0; i < COUNT(s->routes, struct pm_node); i++) {
        struct pm_node route = ITEMS(s->routes, struct pm_node)[i];
        uint32_t parent = nodes[route.parent], label = labels[route.label];
        struct pm_node node = {parent, label & ~PM_UNLESS_OUTERMOST};
        bool is_skipped = label == PM_SKIP || (!parent && label & PM_UNLESS_OUTERMOST);
        nodes[i + 1] = is_skipped ? parent : 1 + intern_fixed(&s->nodes, &node, sizeof node);
    }
    struct pm_stacked *samples = ITEMS(s->samples, struct pm_stacked);
    for (size_t i = 0; i < COUNT(s->samples, struct pm_stacked); i++) {
        uint32_t node = samples[i].node = nodes[samples[i].node];
        if (s->nodes.failed) break;
        count_in(&s->pairs, &s->totals, &samples[i], node);
        if (node) count_in(&s->leaf_pairs, &s->leaves, &samples[i], ITEMS(s->nodes.keys, struct pm_node)[node - 1].label);
    }
    return outcome(s);
}
