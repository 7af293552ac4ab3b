#include "runtimes/python_stacks.h"

#define FIRST_WITH_STUBS 12  // those of -X perf

bool python_take_message(struct python_stacks *python, const void *message, size_t size,
                         struct buffer *held) {
    const struct pm_python_stack *stack = message;
    size_t header_size = offsetof(struct pm_python_stack, frames);
    if (size <= offsetof(struct pm_python_stack, message))
        return false;
    if (stack->message == PM_DESCRIPTION)
        return functions_describe(python->functions, message, size);
    if (stack->message != PM_PYTHON_STACK || size < header_size ||
        stack->shortfall >= PM_SHORTFALLS || stack->count > PM_MAX_PYTHON_FRAMES ||
        stack->count * sizeof *stack->frames > size - header_size)
        return false;
    buffer_add(held, message, size);
    return true;
}

// Whether each run lies further out on the native stack than the one before.
static bool is_in_order(const struct pm_python_stack *message) {
    uint64_t latest = 0;
    for (uint32_t i = 0; i < message->count; i++) {
        uint64_t anchor = message->frames[i].anchor;
        if (anchor && anchor < latest)
            return false;
        latest = anchor ?: latest;
    }
    return true;
}

// Fills the stack with as many frames as have names. Returns any shortfall.
static enum pm_shortfall fill(struct python_stacks *python, const struct pm_python_stack *message,
                              struct runtime_stack *stack) {
    // Interpreters are read newest first, but the newer may have called the older.
    if (message->is_joined && !is_in_order(message))
        return PM_HALF_BUILT;
    functions_note_sample(python->functions, message->uid);
    for (; stack->count < message->count; stack->count++) {
        const struct pm_python_frame *frame = &message->frames[stack->count];
        uint64_t word = functions_word(python->functions, message->uid, frame->key, frame->offset);
        if (!word)
            return PM_NO_ROOM;
        uint64_t anchor = message->lacks_anchors ? 0 : frame->anchor;
        stack->frames[stack->count] = (struct runtime_frame){word, anchor, frame->ends_run != 0};
    }
    return message->shortfall;
}

const struct runtime_stack *python_stack_in(struct python_stacks *python, const struct buffer *held,
                                            struct pm_runtime_counts *counts) {
    const struct pm_python_stack *message = (const void *)held->bytes;
    buffer_clear(&python->stack);
    if (held->failed || !buffer_reserve(&python->stack, runtime_stack_size(message->count))) {
        counts->shortfalls[PM_NO_ROOM]++;
        return NULL;
    }
    struct runtime_stack *stack = (void *)python->stack.bytes;
    *stack = (struct runtime_stack){
        .context = (uint64_t)PM_CONTEXT_RUNTIME,
        .evaluator = message->evaluator,
        .evaluator_size = message->evaluator_size,
        .has_stubs = message->minor >= FIRST_WITH_STUBS,
    };
    enum pm_shortfall shortfall = fill(python, message, stack);
    counts->shortfalls[shortfall]++;
    counts->shortfalls[PM_MET_LATE] += message->missed;
    if (!stack->count)
        return NULL;
    counts->stacks++;
    stack->is_cut = shortfall != PM_NO_SHORTFALL;
    stack->frames[stack->count - 1].ends_run = true;
    return stack;
}

void python_stacks_deinit(struct python_stacks *python) {
    buffer_deinit(&python->stack);
}
