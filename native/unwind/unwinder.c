#include "unwind/unwinder.h"

#include <malloc.h>

#include "base/clock.h"
#include "format/frames.h"
#include "unwind/host.h"

#define BATCH_BYTES (1 << 20)
#define BATCH_NS (800 * MS)
#define URGENT_BATCH_NS (20 * MS)
#define YOUNG_CODE_NS (10000 * MS)
#define MAX_TRIES 256

struct job {
    struct code_map *map;
    struct runtime_stack *runtime_stack;  // or NULL
    struct user_state state;
    uint8_t stack[];
};

struct waiter {
    struct waiter *next;
    struct job *job;  // NULL once it has its callers
    struct pm_sample sample;
};

struct search {
    struct unwinder *unwinder;
    const struct pm_sample *sample;
    const struct code_map *map;
    struct pm_code *latest;
    struct crossing crossing;
};

void unwinder_start(struct unwinder *unwinder) {
    unwinder->is_on = true;
    unwinder->machine = host_machine();
}

static struct pm_code *code_for(struct search *search, uint64_t address) {
    if (!search->latest || address < search->latest->start || address >= search->latest->end)
        search->latest = code_at(search->map, address);
    return search->latest;
}

static bool is_code(void *context, uint64_t address) {
    return code_for(context, address);
}

static bool is_young(const struct search *search, const struct pm_code *code) {
    return search->sample->time_ns - code->mapped_ns < YOUNG_CODE_NS;
}

static const struct rule *find_rule(void *context, uint64_t pc, bool is_return) {
    static const struct rule no_frame = {.kind = RULE_NO_FRAME};
    struct search *search = context;
    struct pm_code *code = code_for(search, pc - is_return);
    if (!code)
        return &no_frame;
    const struct rule *rule = rule_cache_find(&search->unwinder->cache, code, pc, is_return);
    if (!rule || rule->kind != RULE_GENERATED || !search->unwinder->java.sites.is_on)
        return rule;
    rule = java_rule(&search->crossing, pc, is_return);
    search->unwinder->is_urgent |= java_is_awaited(&search->crossing) && is_young(search, code);
    return rule;
}

static int cross(void *context, struct walk *w, struct buffer *callers) {
    return java_cross(&((struct search *)context)->crossing, w, callers);
}

static const struct rule *read_rule(void *context, uint64_t pc, bool is_return) {
    struct search *search = context;
    const struct pm_code *code = code_for(search, pc - is_return);
    const struct pm_sample *sample = search->sample;
    const struct rule *rule = rule_cache_read(&search->unwinder->cache, code, sample->pid,
                                              sample->time_ns, pc, is_return);
    search->unwinder->is_urgent |= !rule && is_young(search, code);
    return rule;
}

static void count_ending(struct pm_stack_counts *counts, int ending) {
    if (ending == PM_ENDS_AT_ENTRY)
        counts->complete++;
    else if (ending == PM_ENDS_FALLBACK)
        counts->fallback++;
    else
        counts->truncated++;
    counts->too_deep += ending == PM_ENDS_DEEPER;
}

static void name_if_generated(struct search *search, uint64_t pc, bool is_return) {
    const struct pm_code *code = code_for(search, pc - is_return);
    if (code && code->binary == PM_NO_FILE)
        java_name(&search->crossing, pc, is_return, &search->unwinder->callers);
}

static void note_awaited_jvm(struct unwinder *unwinder, const struct crossing *crossing) {
    if (!java_is_awaited(crossing))
        return;
    uint64_t due_ns = java_due_ns(crossing);
    if (!unwinder->jvm_due_ns || due_ns < unwinder->jvm_due_ns)
        unwinder->jvm_due_ns = due_ns;
}

// Does as `unwind` does where stacks are not walked: it only adds a JVM's names to the chain.
static bool name_chain(struct search *search, struct pm_sample *sample,
                       const struct runtime_stack *stack) {
    struct unwinder *unwinder = search->unwinder;
    struct buffer *callers = &unwinder->callers;
    buffer_clear(callers);
    if (search->map && !sample->in_kernel)
        name_if_generated(search, sample->ip, false);
    struct frame_reader reader = frames_of(sample);
    const uint64_t *copied = reader.at;
    for (struct stack_frame frame; next_frame(&reader, &frame); copied = reader.at) {
        buffer_add(callers, copied, (size_t)(reader.at - copied) * sizeof *copied);
        if (search->map && frame.kind == FRAME_USER)
            name_if_generated(search, frame.address, frame.is_return);
    }
    note_awaited_jvm(unwinder, &search->crossing);
    if (callers->failed || java_is_awaited(&search->crossing))
        return false;
    java_count(&search->crossing, PM_ENDS_FALLBACK);
    sample->callers = (const uint64_t *)callers->bytes;
    sample->depth = (uint32_t)(callers->size / sizeof(uint64_t));
    if (stack)
        weave(&unwinder->weaver, sample, stack, (struct frame_bounds){0}, search->map);
    return true;
}

// Gives a sample its callers, which last until the next call, unless a rule is awaited. With no
// `map`, its native frames are the kernel's alone.
static bool unwind(struct unwinder *unwinder, struct pm_sample *sample, struct user_state *state,
                   const struct runtime_stack *stack, const struct code_map *map,
                   bool is_last_try) {
    struct search search = {unwinder, sample, map, NULL, {0}};
    java_begin(&search.crossing, &unwinder->java, sample, state, map, is_last_try);
    if (!unwinder->is_on)
        return name_chain(&search, sample, stack);
    struct buffer *callers = &unwinder->callers;
    uint32_t kernels = 0;
    while (sample->in_kernel && kernels < sample->depth &&
           sample->callers[kernels] != (uint64_t)PM_CONTEXT_USER)
        kernels++;
    // The user's return addresses follow the kernel's frames, a marker and the user's pc.
    uint32_t users = sample->in_kernel ? kernels + 2 : 0;
    if (users > sample->depth)
        users = sample->depth;
    state->chain = sample->callers + users;
    state->chain_size = sample->depth - users;
    buffer_clear(callers);
    buffer_add(callers, sample->callers, kernels * sizeof(uint64_t));
    // During an exec, the registers are still those of the program that has gone.
    if (sample->in_kernel && (!map || code_at(map, state->registers[PC])))
        buffer_add(callers, (uint64_t[]){PM_CONTEXT_USER, state->registers[PC]},
                   2 * sizeof(uint64_t));

    rule_cache_make_room(&unwinder->cache);
    struct buffer *bounds = &unwinder->bounds;
    buffer_clear(bounds);
    struct guide guide = {.find = find_rule,
                          .read = read_rule,
                          .is_code = is_code,
                          .context = &search,
                          .machine = unwinder->machine,
                          .is_last_try = is_last_try,
                          .bounds = stack ? bounds : NULL,
                          .cross = cross};
    int ending = map ? walk(&guide, state, callers) : PM_ENDS_FALLBACK;
    buffer_add_u64(callers, (uint64_t)ending);
    if (!ending && state->has_stamp)  // the JVM may not wait for what else is awaited
        java_ask_ahead(&search.crossing);
    note_awaited_jvm(unwinder, &search.crossing);
    if (!ending || callers->failed || java_is_awaited(&search.crossing))
        return false;
    java_count(&search.crossing, ending);
    if (!sample->is_map_stack)
        count_ending(&unwinder->counts, ending);
    sample->callers = (const uint64_t *)callers->bytes;
    sample->depth = (uint32_t)(callers->size / sizeof(uint64_t));
    if (stack) {
        size_t count = bounds->failed ? 0 : bounds->size / sizeof(uint64_t);
        weave(&unwinder->weaver, sample, stack,
              (struct frame_bounds){(const uint64_t *)bounds->bytes, count}, map);
    }
    return true;
}

// Whether it is among those that a recording's count of samples has.
static bool is_counted(const struct pm_sample *sample) {
    return !sample->is_map_stack && !(sample->event & PM_WAIT);
}

static size_t size_of(const struct waiter *waiter) {
    const struct job *job = waiter->job;
    size_t size = sizeof *waiter + waiter->sample.depth * sizeof(uint64_t);
    if (job)
        size += sizeof *job + job->state.stack_size;
    if (job && job->runtime_stack)
        size += runtime_stack_size(job->runtime_stack->count);
    return size;
}

static void end_job(struct waiter *waiter) {
    struct job *job = waiter->job;
    if (!job)
        return;
    code_map_release(job->map);
    free(job->runtime_stack);
    explicit_bzero(job, sizeof *job + job->state.stack_size);  // a stack can hold secrets
    free(job);
    waiter->job = NULL;
}

static void free_waiter(struct waiter *waiter) {
    if (!waiter)
        return;
    end_job(waiter);
    free((void *)waiter->sample.callers);
    free(waiter);
}

static void *copy_of(const void *bytes, size_t size) {
    void *copy = malloc(size + 1);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

// Holds a copy of a sample. `map` is NULL for one that has its callers.
static bool enqueue(struct unwinder *unwinder, const struct pm_sample *sample,
                    const struct user_state *state, const struct runtime_stack *stack,
                    struct code_map *map) {
    struct waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return false;
    *waiter = (struct waiter){.sample = *sample};
    waiter->sample.callers = copy_of(sample->callers, sample->depth * sizeof(uint64_t));
    if (map && (waiter->job = malloc(sizeof(struct job) + state->stack_size))) {
        *waiter->job = (struct job){
            map, stack ? copy_of(stack, runtime_stack_size(stack->count)) : NULL, *state};
        map->holders++;
        waiter->job->state.stack = waiter->job->stack;
        if (state->stack_size)
            memcpy(waiter->job->stack, state->stack, state->stack_size);
    }
    if (!waiter->sample.callers || (map && !waiter->job)) {
        free_waiter(waiter);
        return false;
    }
    if (unwinder->first)
        unwinder->last->next = waiter;
    else
        unwinder->first = waiter;
    unwinder->last = waiter;
    unwinder->waiting += is_counted(sample);
    unwinder->waiting_data += sample->is_data;
    unwinder->waiting_bytes += size_of(waiter);
    if (unwinder->waiting_bytes > unwinder->peak_bytes)
        unwinder->peak_bytes = unwinder->waiting_bytes;
    return true;
}

bool unwinder_take(struct unwinder *unwinder, struct pm_sample *sample, struct user_state *state,
                   const struct runtime_stack *stack) {
    if (state->is_present || !unwinder->is_on) {
        struct code_map *map =
            unwinder->must_hurry ? NULL : code_maps_find(&unwinder->maps, sample->pid);
        if (!unwind(unwinder, sample, state, stack, map, false)) {
            if (map && enqueue(unwinder, sample, state, stack, map))
                return false;
            if (!unwind(unwinder, sample, state, stack, map, true))
                sample->depth = 0;
        }
    }
    return !unwinder->first || !enqueue(unwinder, sample, state, NULL, NULL);
}

// Gives a waiting sample its callers, if the rules are known or this is the last try.
static bool finish(struct unwinder *unwinder, struct waiter *waiter, bool is_last_try) {
    struct pm_sample sample = waiter->sample;
    struct job *job = waiter->job;
    bool is_unwound =
        unwind(unwinder, &sample, &job->state, job->runtime_stack, job->map, is_last_try);
    if (!is_unwound && !is_last_try)
        return false;
    unwinder->waiting_bytes -= size_of(waiter);
    end_job(waiter);
    free((void *)waiter->sample.callers);
    waiter->sample.callers =
        is_unwound ? copy_of(sample.callers, sample.depth * sizeof(uint64_t)) : NULL;
    waiter->sample.depth = waiter->sample.callers ? sample.depth : 0;
    unwinder->waiting_bytes += size_of(waiter);
    return true;
}

const struct pm_sample *unwinder_next(struct unwinder *unwinder, uint64_t overdue_ns) {
    free_waiter(unwinder->spent);
    unwinder->spent = NULL;
    struct waiter *waiter = unwinder->first;
    if (!waiter) {
        if (unwinder->peak_bytes > 4 * BATCH_BYTES)
            malloc_trim(0);
        unwinder->peak_bytes = 0;
        unwinder->is_due = unwinder->is_urgent = false;
        unwinder->jvm_due_ns = 0;
        return NULL;
    }
    if (waiter->job && waiter->sample.time_ns >= overdue_ns &&
        unwinder->waiting_bytes <= PM_MAX_WAITING_BYTES)
        return NULL;
    if (waiter->job)
        finish(unwinder, waiter, true);
    unwinder->first = waiter->next;
    unwinder->waiting -= is_counted(&waiter->sample);
    unwinder->waiting_data -= waiter->sample.is_data;
    unwinder->waiting_bytes -= size_of(waiter);
    unwinder->spent = waiter;
    return &waiter->sample;
}

bool unwinder_retry(struct unwinder *unwinder) {
    unsigned tries = 0, finished = 0;
    for (struct waiter *waiter = unwinder->first; waiter && tries < MAX_TRIES;
         waiter = waiter->next) {
        if (!waiter->job)
            continue;
        tries++;
        finished += finish(unwinder, waiter, false);
    }
    return finished;
}

uint64_t unwinder_batch_due_ns(const struct unwinder *unwinder) {
    if (!unwinder->first)
        return UINT64_MAX;
    if (unwinder->waiting_bytes >= BATCH_BYTES || unwinder->is_due)
        return 0;
    uint64_t delay_ns = unwinder->is_urgent ? URGENT_BATCH_NS : BATCH_NS;
    uint64_t due_ns = unwinder->first->sample.time_ns + delay_ns;
    return unwinder->jvm_due_ns && unwinder->jvm_due_ns < due_ns ? unwinder->jvm_due_ns : due_ns;
}

void unwinder_deinit(struct unwinder *unwinder) {
    while (unwinder_next(unwinder, UINT64_MAX))
        continue;
    code_maps_deinit(&unwinder->maps);
    rule_cache_deinit(&unwinder->cache);
    weaver_deinit(&unwinder->weaver);
    java_sites_deinit(&unwinder->java.sites);
    buffer_deinit(&unwinder->callers);
    buffer_deinit(&unwinder->bounds);
}
