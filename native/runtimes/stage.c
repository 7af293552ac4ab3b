#include "runtimes/stage.h"

#include "base/clock.h"
#include "format/frames.h"
#include "java/stack_messages.h"
#include "perf/parse.h"
#include "unwind/host.h"

#define SHORTEST_EPOCH_NS (100 * MS)

bool runtime_stage_take(struct runtime_stage *stage, struct ring *ring) {
    struct message message = parse_message(ring->record);
    const struct pm_java_stack *java = java_message_in(message.bytes, message.size);
    if (!java || ring->message_tid != message.tid)
        buffer_clear(&ring->message);
    ring->message_tid = message.tid;
    if (java) {
        java_hold_message(&ring->message, java);
        return true;
    }
    return python_take_message(&stage->python, message.bytes, message.size, &ring->message);
}

static void begin_epoch_if_wanted(struct runtime_stage *stage, uint64_t time_ns) {
    struct functions *functions = &stage->functions;
    if (!functions->wants_new_epoch || time_ns < stage->epoch_ns + SHORTEST_EPOCH_NS)
        return;
    stage->epoch_ns = time_ns;
    functions->wants_new_epoch = pm_bpf_set(stage->settings_fd, PM_PYTHON_EPOCH, ++stage->epoch);
}

const struct runtime_stack *runtime_stage_stack(struct runtime_stage *stage,
                                                const struct buffer *message,
                                                const struct pm_sample *sample,
                                                struct user_state *state) {
    if (!message || !message->size)
        return NULL;
    const struct pm_java_stack *java = java_message_in(message->bytes, message->size);
    if (java)
        java_complete_state(state, state->registers[host_machine().sp], java, &stage->deep_stack);
    if (message->bytes[offsetof(struct pm_java_stack, message)] == PM_JAVA_STACK)
        return NULL;
    struct pm_runtime_counts uncounted = {0};  // the counts are of samples
    struct pm_runtime_counts *counts = sample->is_map_stack ? &uncounted : &stage->python.counts;
    const struct runtime_stack *stack = python_stack_in(&stage->python, message, counts);
    begin_epoch_if_wanted(stage, sample->time_ns);
    return stack;
}

void runtime_stage_deinit(struct runtime_stage *stage) {
    functions_deinit(&stage->functions);
    python_stacks_deinit(&stage->python);
    buffer_wipe(&stage->deep_stack);
}

void cut_at_forged_marker(struct pm_sample *sample) {
    for (uint32_t i = 0; i < sample->depth; i++)
        if (is_of_runtime(sample->callers[i]))
            sample->depth = i;
}
