// Turns samples into a tree of labelled stacks, so that Python names a place once for each stretch
// of time in which its meaning holds. api.h gives the order of the calls.
#include <errno.h>

#include "base/intern.h"
#include "format/frames.h"
#include "query/api.h"

#define MAX_SAMPLES (1 << 19)
#define MAX_STEPS (1 << 19)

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
    bool seeks;
    uint64_t frameless;
    struct intern nodes;  // of the tables, it alone outlasts a round
    struct intern threads, steps, sites, piece_numbers, pairs, leaf_pairs, stacks_in_block;
    struct buffer samples, states, routes, pieces, totals, leaves, tops, scratch;
    struct buffer path;  // the numbers of the steps of the last stack, from the root
};

#define ITEMS(buffer, type) ((type *)(buffer).bytes)
#define COUNT(buffer, type) ((buffer).size / sizeof(type))
#define TABLES(tree)                                                                    \
    {                                                                                   \
        &tree->threads, &tree->steps, &tree->sites, &tree->piece_numbers, &tree->pairs, \
            &tree->leaf_pairs, &tree->stacks_in_block                                   \
    }
#define BUFFERS(tree)                                                                              \
    {                                                                                              \
        &tree->samples, &tree->states, &tree->routes, &tree->pieces, &tree->totals, &tree->leaves, \
            &tree->tops, &tree->scratch, &tree->path                                               \
    }
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static int outcome(struct pm_call_tree *tree) {
    struct intern *tables[] = TABLES(tree);
    struct buffer *buffers[] = BUFFERS(tree);
    bool failed = tree->nodes.failed;
    for (size_t i = 0; i < LENGTH(tables); i++)
        failed |= tables[i]->failed;
    for (size_t i = 0; i < LENGTH(buffers); i++)
        failed |= buffers[i]->failed;
    return failed ? -ENOMEM : 0;
}

struct pm_call_tree *pm_call_tree_new(uint32_t depth, bool seeks) {
    struct pm_call_tree *tree = malloc(sizeof *tree);
    if (tree)
        *tree = (struct pm_call_tree){.depth = depth, .seeks = seeks};
    return tree;
}

void pm_call_tree_clear(struct pm_call_tree *tree) {
    struct intern *tables[] = TABLES(tree);
    struct buffer *buffers[] = BUFFERS(tree);
    for (size_t i = 0; i < LENGTH(tables); i++)
        intern_deinit(tables[i]);
    for (size_t i = 0; i < LENGTH(buffers); i++)
        buffer_deinit(buffers[i]);
}

void pm_call_tree_free(struct pm_call_tree *tree) {
    if (!tree)
        return;
    pm_call_tree_clear(tree);
    intern_deinit(&tree->nodes);
    free(tree);
}

const void *pm_call_tree_view(const struct pm_call_tree *tree, enum pm_view view, size_t *size) {
    const struct buffer *views[] = {
        [PM_THREADS] = &tree->threads.keys, [PM_SITES] = &tree->sites.keys,
        [PM_PIECES] = &tree->pieces,        [PM_NODES] = &tree->nodes.keys,
        [PM_TOTALS] = &tree->totals,        [PM_LEAVES] = &tree->leaves,
        [PM_STACKED] = &tree->samples,
    };
    *size = views[view]->size;
    return views[view]->bytes;
}

static struct pm_site site_in(const struct pm_sample *sample, uint64_t address, bool in_kernel,
                              bool is_caller) {
    return in_kernel ? (struct pm_site){address, 0, PM_KERNEL_SITE, is_caller}
                     : (struct pm_site){address, sample->pid, PM_USER_SITE, is_caller};
}

static struct pm_site marker_site(int64_t marker) {
    return (struct pm_site){(uint64_t)marker, 0, PM_MARKER_SITE, true};
}

// Writes at most `max` of a sample's sites, leaf first, and returns how many. An address whose
// owner is not known is left out, and a stack that ends in one is truncated.
static uint32_t list_sites(const struct pm_sample *sample, uint32_t max, struct pm_site *sites) {
    uint32_t count = 0;
    sites[count++] = site_in(sample, sample->ip, sample->in_kernel, false);
    int64_t ending = 0;
    struct frame_reader reader = frames_of(sample);
    struct stack_frame frame;
    while (next_frame(&reader, &frame) && count - frame.replaces < max) {
        switch (frame.kind) {
        case FRAME_USER:
        case FRAME_KERNEL:
            // A return address may lie past the end of the caller. Its call does not.
            sites[count++] =
                site_in(sample, frame.address - frame.is_return, frame.kind == FRAME_KERNEL, true);
            ending = 0;
            break;
        case FRAME_NAMED:
            count -= frame.replaces;
            sites[count] = (struct pm_site){frame.address, 0, PM_FUNCTION_SITE, count > 0};
            count++;
            break;
        case FRAME_UNKNOWN:
            ending = PM_ENDS_UNKNOWN;
            break;
        case FRAME_MARKER:
            if (frame.address == (uint64_t)PM_GAP)
                sites[count++] = marker_site(PM_GAP);
            if (frame.address == (uint64_t)PM_RUNTIME_CUT)
                ending = PM_RUNTIME_CUT;
            else if (!ending && frame.address != (uint64_t)PM_ENDS_AT_ENTRY)
                ending = PM_ENDS_UNKNOWN;
            break;
        }
    }
    if (ending && count < max)
        sites[count++] = marker_site(ending);
    return count;
}

static uint32_t add_steps(struct pm_call_tree *tree, const struct pm_sample *sample) {
    buffer_clear(&tree->scratch);
    if (!buffer_reserve(&tree->scratch, (sample->depth + 2ull) * sizeof(struct pm_site)))
        return 0;
    struct pm_site *sites = ITEMS(tree->scratch, struct pm_site);
    uint32_t count = list_sites(sample, tree->depth, sites);
    // It mostly begins as the last one did, and comparing is cheaper than looking up.
    uint32_t top = 0, shared = 0;
    for (const uint32_t *path = ITEMS(tree->path, uint32_t);
         count && shared < COUNT(tree->path, uint32_t); count--) {
        if (memcmp(&ITEMS(tree->steps.keys, struct step)[path[shared] - 1].site, &sites[count - 1],
                   sizeof *sites))
            break;
        top = path[shared++];
    }
    tree->path.size = shared * sizeof top;
    while (count--) {
        top =
            1 + intern_fixed(&tree->steps, &(struct step){sites[count], top}, sizeof(struct step));
        if (tree->steps.failed)
            return 0;
        buffer_add_u32(&tree->path, top);
    }
    return top;
}

// A block holds each list of callers once, so its address stands for it.
static uint32_t top_step(struct pm_call_tree *tree, const struct pm_sample *sample) {
    uint64_t key[] = {(uintptr_t)sample->callers, sample->ip, sample->pid,
                      sample->depth << 1 | sample->in_kernel};
    uint32_t number = intern_fixed(&tree->stacks_in_block, key, sizeof key);
    if (number >= COUNT(tree->tops, uint32_t))
        buffer_add_u32(&tree->tops, add_steps(tree, sample));
    return tree->tops.failed ? 0 : ITEMS(tree->tops, uint32_t)[number];
}

int pm_call_tree_add(struct pm_call_tree *tree, struct pm_samples *samples, uint64_t since_ns,
                     uint64_t until_ns, bool with_data) {
    intern_clear(&tree->stacks_in_block);
    buffer_clear(&tree->tops);
    for (struct pm_sample sample; pm_samples_next(samples, &sample);) {
        if (sample.time_ns < since_ns || sample.time_ns > until_ns ||
            (sample.is_data && !with_data))
            continue;
        struct pm_thread thread = {sample.pid, sample.tid, sample.event};
        struct pm_stacked stacked = {
            .time_ns = sample.time_ns,
            .period = sample.period,
            .ip = sample.ip,
            .address = sample.address,
            .thread = intern_fixed(&tree->threads, &thread, sizeof thread),
            .node = tree->depth ? top_step(tree, &sample) : 0,
            .cpu = sample.cpu,
        };
        buffer_add(&tree->samples, &stacked, sizeof stacked);
        if (tree->scratch.failed || tree->path.failed)
            return -ENOMEM;
    }
    bool is_full =
        COUNT(tree->samples, struct pm_stacked) >= MAX_SAMPLES || tree->steps.count >= MAX_STEPS;
    return outcome(tree) ?: is_full;
}

// Returns the piece of a key that holds a time, and narrows `state` to that piece.
static uint32_t piece_at(struct pm_call_tree *tree, const struct pm_span *spans,
                         const uint64_t *cuts, uint32_t key, uint64_t time_ns,
                         struct step_state *state) {
    uint32_t low = spans[key].start, high = spans[key].end;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (cuts[middle] <= time_ns)
            low = middle + 1;
        else
            high = middle;
    }
    if (low > spans[key].start && cuts[low - 1] > state->since_ns)
        state->since_ns = cuts[low - 1];
    if (low < spans[key].end && cuts[low] < state->until_ns)
        state->until_ns = cuts[low];
    uint32_t number =
        intern_fixed(&tree->piece_numbers, (uint32_t[]){key, low}, 2 * sizeof(uint32_t));
    if (number >= COUNT(tree->pieces, struct pm_piece))
        buffer_add(&tree->pieces, &(struct pm_piece){time_ns, key}, sizeof(struct pm_piece));
    return number;
}

static int by_time(const void *one, const void *other) {
    uint64_t a = ((const struct pm_stacked *)one)->time_ns;
    uint64_t b = ((const struct pm_stacked *)other)->time_ns;
    return (a > b) - (a < b);
}

int pm_call_tree_cut_threads(struct pm_call_tree *tree, const struct pm_span *spans,
                             const uint64_t *cuts) {
    struct pm_stacked *samples = ITEMS(tree->samples, struct pm_stacked);
    size_t count = COUNT(tree->samples, struct pm_stacked);
    size_t sorted = 1;
    while (sorted < count && samples[sorted - 1].time_ns <= samples[sorted].time_ns)
        sorted++;
    if (sorted < count)
        qsort(samples, count, sizeof *samples, by_time);
    for (size_t i = 0; i < count; i++)
        samples[i].thread = piece_at(tree, spans, cuts, samples[i].thread, samples[i].time_ns,
                                     &(struct step_state){0});
    return outcome(tree);
}

int pm_call_tree_label_threads(struct pm_call_tree *tree, const uint32_t *labels) {
    size_t size = (tree->steps.count + 1ull) * sizeof(struct step_state);
    size_t kept = 0;
    if (!buffer_reserve(&tree->states, size))
        return -ENOMEM;
    struct step_state *states = memset(tree->states.bytes, 0, size);
    states[0].until_ns = UINT64_MAX;
    const struct step *steps = ITEMS(tree->steps.keys, struct step);
    struct pm_stacked *samples = ITEMS(tree->samples, struct pm_stacked);
    for (size_t i = 0; i < COUNT(tree->samples, struct pm_stacked); i++) {
        samples[i].thread = labels[samples[i].thread];
        if (samples[i].thread == PM_SKIP)
            continue;
        for (uint64_t at = samples[i].node; at && !states[at].site_plus_one;
             at = steps[at - 1].parent)
            states[at].site_plus_one =
                1 + intern_fixed(&tree->sites, &steps[at - 1].site, sizeof(struct pm_site));
        samples[kept++] = samples[i];
    }
    tree->samples.size = kept * sizeof *samples;
    intern_clear(&tree->piece_numbers);
    buffer_clear(&tree->pieces);
    return outcome(tree);
}

int pm_call_tree_cut_sites(struct pm_call_tree *tree, const struct pm_span *spans,
                           const uint64_t *cuts) {
    struct step_state *states = ITEMS(tree->states, struct step_state);
    const struct step *steps = ITEMS(tree->steps.keys, struct step);
    struct pm_stacked *samples = ITEMS(tree->samples, struct pm_stacked);
    for (size_t i = 0; i < COUNT(tree->samples, struct pm_stacked); i++) {
        uint64_t time_ns = samples[i].time_ns;
        uint32_t at = samples[i].node;
        buffer_clear(&tree->scratch);
        for (; at && (time_ns < states[at].since_ns || time_ns >= states[at].until_ns);
             at = steps[at - 1].parent)
            buffer_add_u32(&tree->scratch, at);
        if (tree->scratch.failed)
            return -ENOMEM;
        for (size_t left = COUNT(tree->scratch, uint32_t); left--;) {
            struct step_state state = states[at];
            at = ITEMS(tree->scratch, uint32_t)[left];
            state.site_plus_one = states[at].site_plus_one;
            struct pm_node route = {
                state.route, piece_at(tree, spans, cuts, state.site_plus_one - 1, time_ns, &state)};
            buffer_add(&tree->routes, &route, sizeof route);  // time only rises, so it is new
            state.route = (uint32_t)COUNT(tree->routes, struct pm_node);
            states[at] = state;
        }
        samples[i].node = states[at].route;
    }
    return outcome(tree);
}

static void count_in(struct intern *keys, struct buffer *totals, const struct pm_stacked *sample,
                     uint32_t node) {
    struct pm_total total = {.thread = sample->thread, .node = node};
    uint32_t number = intern_fixed(keys, &total, offsetof(struct pm_total, count));
    if (number >= COUNT(*totals, struct pm_total))
        buffer_add(totals, &total, sizeof total);
    if (totals->failed)
        return;
    ITEMS(*totals, struct pm_total)[number].count += sample->ip != (uint64_t)PM_UNSAMPLED;
    ITEMS(*totals, struct pm_total)[number].period += sample->period;
}

// Where a route has led in the tree of labels: `node` for its callees, and `leaf` for its samples.
struct destination {
    uint32_t node, leaf;
    bool has_sought;
};

static struct destination follow(struct pm_call_tree *tree, struct destination from,
                                 uint32_t label) {
    from.has_sought |= (label & PM_SOUGHT) != 0;
    label &= ~PM_SOUGHT;
    bool needs_callee = label & PM_UNLESS_INNERMOST;
    if (label == PM_SKIP || (!from.node && label & PM_UNLESS_OUTERMOST) ||
        (needs_callee && from.node != from.leaf))
        return from;
    struct pm_node node = {from.node, label & ~(PM_UNLESS_OUTERMOST | PM_UNLESS_INNERMOST)};
    uint32_t number = 1 + intern_fixed(&tree->nodes, &node, sizeof node);
    return (struct destination){number, needs_callee ? from.leaf : number, from.has_sought};
}

int pm_call_tree_label_sites(struct pm_call_tree *tree, const uint32_t *bounds,
                             const uint32_t *labels) {
    size_t route_count = COUNT(tree->routes, struct pm_node);
    buffer_clear(&tree->scratch);
    if (!buffer_reserve(&tree->scratch, (route_count + 1) * sizeof(struct destination)))
        return -ENOMEM;
    struct destination *destinations = ITEMS(tree->scratch, struct destination);  // by route
    destinations[0] = (struct destination){0};
    for (size_t i = 0; i < route_count; i++) {
        struct pm_node route = ITEMS(tree->routes, struct pm_node)[i];
        destinations[i + 1] = destinations[route.parent];
        for (uint32_t at = bounds[route.label]; at < bounds[route.label + 1]; at++)
            destinations[i + 1] = follow(tree, destinations[i + 1], labels[at]);
    }
    struct pm_stacked *samples = ITEMS(tree->samples, struct pm_stacked);
    size_t kept = 0;
    for (size_t i = 0; i < COUNT(tree->samples, struct pm_stacked) && !tree->nodes.failed; i++) {
        uint32_t node = destinations[samples[i].node].leaf;
        if (tree->seeks && !destinations[samples[i].node].has_sought)
            continue;
        if (tree->depth && !node) {
            tree->frameless += samples[i].ip != (uint64_t)PM_UNSAMPLED;
            continue;
        }
        struct pm_stacked *sample = &samples[kept++];
        *sample = samples[i];
        sample->node = node;
        count_in(&tree->pairs, &tree->totals, sample, node);
        if (node)
            count_in(&tree->leaf_pairs, &tree->leaves, sample,
                     ITEMS(tree->nodes.keys, struct pm_node)[node - 1].label);
    }
    tree->samples.size = kept * sizeof *samples;
    return outcome(tree);
}

uint64_t pm_call_tree_frameless(const struct pm_call_tree *tree) {
    return tree->frameless;
}
