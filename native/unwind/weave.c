#include "unwind/weave.h"

#include "base/hash.h"
#include "format/frames.h"

// A frame in user space.
struct native {
    uint64_t pc;
    uint32_t words;  // of the sample's callers, up to and with its own
    bool is_evaluator, is_stub;
    uint32_t run_end;  // if it runs any of the runtime's frames, the index after the last
};

struct natives {
    struct native *at;
    uint32_t count;
};

static bool is_generated(const struct code_map *map, uint64_t address) {
    const struct pm_code *code = map ? code_at(map, address) : NULL;
    return code && code->binary == PM_NO_FILE;
}

// Lists them up to the first that is in no code, since frame pointers may lead anywhere.
static struct natives list_natives(struct weaver *weaver, const struct pm_sample *sample,
                                   const struct code_map *map) {
    struct buffer *list = &weaver->natives;
    buffer_clear(list);
    if (!sample->in_kernel)
        buffer_add(list, &(struct native){.pc = sample->ip}, sizeof(struct native));
    struct frame_reader reader = frames_of(sample);
    for (struct stack_frame frame; next_frame(&reader, &frame);) {
        if (frame.kind != FRAME_USER)
            continue;
        struct native native = {.pc = frame.address - frame.is_return,
                                .words = (uint32_t)(reader.at - sample->callers)};
        if (list->size && map && !code_at(map, native.pc))
            break;
        buffer_add(list, &native, sizeof native);
    }
    size_t count = list->failed ? 0 : list->size / sizeof(struct native);
    return (struct natives){(struct native *)list->bytes, (uint32_t)count};
}

// Marks the evaluator's frames, and counts them.
static uint32_t find_evaluators(struct weaver *weaver, struct natives natives,
                                const struct runtime_stack *stack, const struct code_map *map) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < natives.count; i++) {
        struct native *native = &natives.at[i];
        native->is_evaluator = native->pc - stack->evaluator < stack->evaluator_size;
        if (i + 1 < natives.count) {
            struct native *caller = native + 1;
            uint64_t call = fibonacci_hash(caller->pc ^ stack->evaluator << 20);
            uint64_t *known = &weaver->evaluator_calls[call >> (64 - EVALUATOR_CALL_BITS)];
            if (native->is_evaluator)
                *known = call;
            native->is_evaluator = *known == call;
            caller->is_stub =
                stack->has_stubs && native->is_evaluator && is_generated(map, caller->pc);
        }
        count += native->is_evaluator;
    }
    return count;
}

static uint32_t end_of_run(const struct runtime_stack *stack, uint32_t start) {
    while (!stack->frames[start].ends_run)
        start++;
    return start + 1;
}

static uint32_t count_runs(const struct runtime_stack *stack) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < stack->count; i++)
        count += stack->frames[i].ends_run;
    return count;
}

static uint64_t bound(struct frame_bounds bounds, size_t index) {
    return index < bounds.count ? bounds.at[index] : 0;
}

// Gives runs to native frames, from the innermost out. Returns how many frames it has placed.
//
// An evaluator that is beginning or ending has no run. An anchor shows that. Without one, only the
// count of a whole stack's evaluators does.
static uint32_t place_runs(struct natives natives, const struct runtime_stack *stack,
                           struct frame_bounds bounds, bool has_spare_evaluator) {
    uint32_t placed = 0;
    for (uint32_t i = 0; i < natives.count && placed < stack->count; i++) {
        struct native *native = &natives.at[i];
        uint32_t end = end_of_run(stack, placed);
        uint64_t anchor = stack->frames[end - 1].anchor;
        uint64_t low = bound(bounds, i), high = bound(bounds, i + 1);
        bool runs_it;
        if (anchor && low && high)
            runs_it = low <= anchor && anchor < high;
        else
            runs_it = native->is_evaluator && !(has_spare_evaluator && i < 2);
        has_spare_evaluator &= !native->is_evaluator;
        if (runs_it)
            placed = native->run_end = end;
    }
    return placed;
}

static void add_frames(struct buffer *to, const struct runtime_stack *stack, uint32_t start,
                       uint32_t end) {
    buffer_add_u64(to, stack->context);
    for (uint32_t i = start; i < end; i++)
        buffer_add_u64(to, stack->frames[i].word);
}

// Adds the native frames with their runs, but none beyond the last of a stack that is cut.
static void add_natives(struct buffer *to, const struct pm_sample *sample, struct natives natives,
                        const struct runtime_stack *stack) {
    uint32_t words = 0, frames = 0;
    for (uint32_t i = 0; i < natives.count && !(stack->is_cut && frames == stack->count); i++) {
        const struct native *native = &natives.at[i];
        for (; words < native->words; words++)
            if (!native->is_stub)
                buffer_add_u64(to, sample->callers[words]);
        if (!native->run_end)
            continue;
        add_frames(to, stack, frames, native->run_end);
        buffer_add_u64(to, (uint64_t)PM_CONTEXT_CALLERS);
        frames = native->run_end;
    }
}

void weave(struct weaver *weaver, struct pm_sample *sample, const struct runtime_stack *stack,
           struct frame_bounds bounds, const struct code_map *map) {
    struct natives natives = list_natives(weaver, sample, map);
    if (!natives.count)
        return;
    uint64_t last = sample->depth ? sample->callers[sample->depth - 1] : 0;
    uint64_t ending = is_ending(last) ? last : 0;
    bool is_whole = ending == (uint64_t)PM_ENDS_AT_ENTRY && !stack->is_cut;
    uint32_t evaluators = find_evaluators(weaver, natives, stack, map);
    uint32_t placed =
        place_runs(natives, stack, bounds, is_whole && evaluators == count_runs(stack) + 1);
    // A whole native stack has a place for every run, or else the two do not belong together.
    if (is_whole && placed < stack->count) {
        natives.count = 1;
        placed = natives.at[0].run_end;
        ending = (uint64_t)PM_ENDS_UNKNOWN;
    }

    struct buffer *to = &weaver->callers;
    buffer_clear(to);
    add_natives(to, sample, natives, stack);
    if (placed < stack->count) {
        buffer_add_u64(to, (uint64_t)PM_GAP);
        add_frames(to, stack, placed, stack->count);
    }
    if (stack->is_cut) {
        buffer_add_u64(to, (uint64_t)PM_RUNTIME_CUT);
        ending = (uint64_t)PM_ENDS_DEEPER;
    }
    if (ending)
        buffer_add_u64(to, ending);
    if (to->failed)
        return;
    sample->callers = (const uint64_t *)to->bytes;
    sample->depth = (uint32_t)(to->size / sizeof(uint64_t));
}

void weaver_deinit(struct weaver *weaver) {
    buffer_deinit(&weaver->natives);
    buffer_deinit(&weaver->callers);
}
