#include "waits/switches.h"

#include "base/bpf_types.h"
#include "bpf/waits/choice.h"

static u32 random_number(void) {
    return (u32)mrand48();
}

static void drop_stack(struct waiting_thread *thread) {
    held_stack_free(thread->held);
    thread->held = NULL;
}

void switches_take_stack(struct wait_stage *stage, struct pm_sample sample,
                         const struct user_state *state) {
    struct waiting_thread *thread = waits_find_or_add(stage, sample.pid, sample.tid);
    if (!thread)
        return;
    const uint64_t *kernel = sample.callers;
    uint32_t depth = 0;
    while (depth < sample.depth && kernel[depth] != (uint64_t)PM_CONTEXT_USER)
        depth++;
    uint32_t before_callers = depth + 2 <= sample.depth ? depth + 2 : sample.depth;
    sample.in_kernel = false;
    sample.ip = before_callers == depth + 2 ? kernel[depth + 1] : 0;
    sample.callers += before_callers;
    sample.depth -= before_callers;
    waits_add_kernel_frames(stage, &sample, kernel, depth);
    drop_stack(thread);
    if (sample.ip)
        thread->held = held_stack_new(&(struct pm_occasion){0}, &sample, state);
}

void switches_take_out(struct wait_stage *stage, struct on_cpu on_cpu, bool is_preempted) {
    struct waiting_thread *thread = waits_find_or_add(stage, on_cpu.pid, on_cpu.tid);
    if (!thread) {
        stage->counts.lost++;
        return;
    }
    thread->switched_ns = on_cpu.time_ns;
    thread->cpu = on_cpu.cpu;
    begin_wait(&thread->waiter, is_preempted ? PM_RUNNABLE : PM_SLEEPING, on_cpu.time_ns);
}

// Returns the thread's stack or, having made `none` of it, that.
static const struct held_stack *stack_of(const struct waiting_thread *thread,
                                         struct held_stack *none) {
    *none = (struct held_stack){.sample = {.ip = (uint64_t)PM_NO_STACK,
                                           .pid = thread->pid,
                                           .tid = thread->tid,
                                           .cpu = thread->cpu}};
    return thread->held ?: none;
}

void switches_take_in(struct switches *switches, struct wait_stage *stage, struct on_cpu on_cpu) {
    struct waiting_thread *thread = waits_find_or_add(stage, on_cpu.pid, on_cpu.tid);
    if (!thread)
        return;
    struct pm_waiter *waiter = &thread->waiter;
    uint64_t now_ns = thread->switched_ns = on_cpu.time_ns;
    if (waiter->since_ns && waiter->since_ns < now_ns && !end_if_trifling(waiter, now_ns)) {
        struct wait_account *account = (struct wait_account *)switches->account;
        uint64_t threshold_ns = threshold_of(switches->paid_ns, account, now_ns);
        if (!waiter->woken_ns) {
            waiter->woken_ns = now_ns;
            waiter->is_long = is_long(waiter, now_ns - waiter->since_ns, threshold_ns, now_ns);
        }
        struct pm_wait wait;
        struct held_stack none;
        if (end_wait(waiter, threshold_ns, now_ns, &wait)) {
            charge(&switches->paid_ns, switches->price_ns, account, now_ns);
            waits_store_ended(stage, thread, &wait, stack_of(thread, &none));
        }
    }
    waiter->since_ns = 0;
    drop_stack(thread);
}

void switches_assume_wait(struct wait_stage *stage, struct on_cpu on_cpu, uint8_t state) {
    struct waiting_thread *thread = waits_find_or_add(stage, on_cpu.pid, on_cpu.tid);
    if (!thread || thread->waiter.since_ns || thread->switched_ns >= on_cpu.time_ns)
        return;
    begin_wait(&thread->waiter, state, on_cpu.time_ns);
    thread->waiter.flags = PM_WAIT_BEGAN_EARLIER;
}

void switches_store_pieces(struct wait_stage *stage, uint64_t shortest_ns, uint64_t until_ns) {
    for (size_t i = 0; stage->threads && i < WAITING_CHAINS; i++) {
        for (struct waiting_thread *thread = stage->threads[i]; thread; thread = thread->next) {
            struct pm_waiter *waiter = &thread->waiter;
            if (!waiter->since_ns || debt_of(until_ns, waiter->since_ns) < shortest_ns)
                continue;
            struct held_stack none;
            waiter->is_listed = true;
            waits_store_piece(stage, thread, waiter, until_ns, stack_of(thread, &none));
        }
    }
}

void switches_forget_waits(struct wait_stage *stage) {
    for (size_t i = 0; stage->threads && i < WAITING_CHAINS; i++) {
        for (struct waiting_thread *thread = stage->threads[i]; thread; thread = thread->next) {
            stage->counts.lost += thread->waiter.since_ns != 0;
            thread->waiter.since_ns = 0;
            drop_stack(thread);
        }
    }
}
