#include "waits/wait_stage.h"

// ---- The threads ----

static struct waiting_thread **link_to(struct wait_stage *stage, uint32_t tid) {
    struct waiting_thread **link = &stage->threads[tid % WAITING_CHAINS];
    while (*link && (*link)->tid != tid)
        link = &(*link)->next;
    return link;
}

struct waiting_thread *waits_find(struct wait_stage *stage, uint32_t tid) {
    return stage->threads ? *link_to(stage, tid) : NULL;
}

struct waiting_thread *waits_find_or_add(struct wait_stage *stage, uint32_t pid, uint32_t tid) {
    if (!stage->threads && !(stage->threads = calloc(WAITING_CHAINS, sizeof *stage->threads)))
        return NULL;
    struct waiting_thread **link = link_to(stage, tid);
    if (!*link && !(*link = calloc(1, sizeof **link)))
        return NULL;
    (*link)->pid = pid;
    (*link)->tid = tid;
    return *link;
}

static void remove_at(struct waiting_thread **link) {
    struct waiting_thread *thread = *link;
    *link = thread->next;
    held_stack_free(thread->held);
    free(thread);
}

void waits_forget(struct wait_stage *stage, uint32_t tid) {
    if (waits_find(stage, tid))
        remove_at(link_to(stage, tid));
}

void waits_deinit(struct wait_stage *stage) {
    for (size_t i = 0; stage->threads && i < WAITING_CHAINS; i++)
        while (stage->threads[i])
            remove_at(&stage->threads[i]);
    free(stage->threads);
    buffer_deinit(&stage->holders);
    buffer_deinit(&stage->callers);
}

// ---- Stacks ----

void waits_add_kernel_frames(struct wait_stage *stage, struct pm_sample *sample,
                             const uint64_t *kernel, uint32_t depth) {
    const struct pm_scheduler *own = &stage->scheduler;
    // Within those, there is only the hook.
    uint32_t first = 0;
    while (first < depth && !(own->text_start < kernel[first] && kernel[first] <= own->text_end) &&
           !(own->waking_start < kernel[first] && kernel[first] <= own->waking_end))
        first++;
    struct buffer *callers = &stage->callers;
    buffer_clear(callers);
    for (uint32_t i = first < depth ? first : 0; i < depth; i++)
        if (kernel[i] <= own->text_start || kernel[i] > own->text_end)
            buffer_add(callers, &kernel[i], sizeof *kernel);
    if (!callers->size)
        return;
    if (sample->ip) {
        buffer_add(callers, (uint64_t[]){PM_CONTEXT_USER, sample->ip}, 2 * sizeof(uint64_t));
        buffer_add(callers, sample->callers, sample->depth * sizeof(uint64_t));
    }
    if (callers->failed)
        return;
    const uint64_t *words = (const uint64_t *)callers->bytes;
    sample->in_kernel = true;
    sample->ip = words[0] - 1;  // within its call
    sample->callers = words + 1;
    sample->depth = (uint32_t)(callers->size / sizeof *words) - 1;
}

uint8_t waits_true_state(const struct wait_stage *stage, uint8_t state, const uint64_t *kernel,
                         uint32_t depth) {
    const struct pm_scheduler *own = &stage->scheduler;
    for (uint32_t i = 0; state == PM_ON_DISK && i < depth; i++)
        for (size_t lock = 0; lock < sizeof own->locks / sizeof *own->locks; lock++)
            if (own->locks[lock][0] < kernel[i] && kernel[i] <= own->locks[lock][1])
                return PM_SLEEPING;
    return state;
}

// ---- Records ----

static void store(struct wait_stage *stage, const struct held_stack *stack, uint16_t kind,
                  uint64_t time_ns, uint64_t period) {
    struct pm_sample record = stack->sample;
    record.is_map_stack = false;
    record.event = PM_WAIT | kind;
    record.time_ns = time_ns;
    record.period = period;
    stage->counts.waits += (kind & PM_WAIT_STATE) != PM_WAKER;
    stage->store(stage->context, record, stack->state, &stack->message);
}

static void store_waker(struct wait_stage *stage, const struct held_stack *waker, uint64_t time_ns,
                        uint32_t pid, uint32_t tid) {
    store(stage, waker, PM_WAKER, time_ns, (uint64_t)pid << 32 | tid);
}

// Stores a part that is recorded whole, less what has been stored of it.
static void store_part(struct wait_stage *stage, const struct waiting_thread *thread,
                       const struct pm_wait *wait, int part, const struct held_stack *stack) {
    uint64_t since_ns = wait->times_ns[part], until_ns = wait->times_ns[part + 1];
    uint16_t kind =
        part == PM_ASLEEP ? wait->state | (wait->flags & PM_WAIT_INTERRUPTED) : PM_RUNNABLE;
    if (since_ns == wait->times_ns[0])
        kind |= wait->flags & PM_WAIT_BEGAN_EARLIER;
    if (until_ns == wait->times_ns[PM_WAIT_PARTS])
        kind |= wait->flags & PM_WAIT_GOES_ON;
    if (thread->since_ns == wait->times_ns[0] && thread->stored_ns > since_ns) {
        since_ns = thread->stored_ns;
        kind |= PM_WAIT_BEGAN_EARLIER;
    }
    if (since_ns < until_ns)
        store(stage, stack, kind, until_ns, until_ns - since_ns);
}

void waits_store_ended(struct wait_stage *stage, struct waiting_thread *thread,
                       const struct pm_wait *wait, const struct held_stack *stack) {
    if (wait->threshold_ns > stage->counts.threshold_ns)
        stage->counts.threshold_ns = wait->threshold_ns;
    for (int part = 0; part < PM_WAIT_PARTS; part++) {
        int64_t weight_ns = wait->weights_ns[part];
        uint16_t state = part == PM_ASLEEP ? wait->state : PM_RUNNABLE;
        if (weight_ns == PM_WHOLE)
            store_part(stage, thread, wait, part, stack);
        else if (weight_ns > 0)
            store(stage, stack, state | PM_WAIT_ESTIMATED, wait->times_ns[part + 1],
                  (uint64_t)weight_ns);
    }
    if (wait->other_pid) {
        struct held_stack waker = {.sample = {.ip = (uint64_t)PM_NO_STACK,
                                              .pid = wait->other_pid,
                                              .tid = wait->other_tid}};
        store_waker(stage, &waker, wait->times_ns[PM_QUEUED], thread->pid, thread->tid);
    }
    thread->since_ns = 0;
}

void waits_store_piece(struct wait_stage *stage, struct waiting_thread *thread,
                       const struct pm_waiter *waiter, uint64_t until_ns,
                       const struct held_stack *stack) {
    if (waiter->since_ns >= until_ns)
        return;
    bool is_woken = waiter->woken_ns && waiter->woken_ns < until_ns;
    uint64_t woken_ns = waiter->woken_ns > waiter->since_ns ? waiter->woken_ns : waiter->since_ns;
    struct pm_wait piece = {
        .times_ns = {waiter->since_ns, is_woken ? woken_ns : until_ns, until_ns},
        .state = waiter->state,
        .flags = (waiter->flags & (is_woken ? 0xff : ~PM_WAIT_INTERRUPTED)) | PM_WAIT_GOES_ON,
    };
    for (int part = 0; part < PM_WAIT_PARTS; part++)
        store_part(stage, thread, &piece, part, stack);
    thread->since_ns = waiter->since_ns;
    thread->stored_ns = until_ns;
}

// ---- What BPF sends ----

bool waits_hold(struct wait_stage *stage, const struct pm_occasion *occasion, struct span rest,
                struct pm_sample sample, struct user_state state) {
    struct pm_wait_report report;
    size_t size = (size_t)(rest.end - rest.at);
    if (size < sizeof report.wait)
        return false;
    memcpy(&report, rest.at, size < sizeof report ? size : sizeof report);
    uint32_t depth = report.wait.kernel_depth;
    if (depth > PM_KERNEL_DEPTH || depth * sizeof(uint64_t) > size - sizeof report.wait ||
        report.wait.state >= PM_WAKER)
        return false;
    if (!report.wait.has_user_stack)
        sample.ip = 0;
    if (!report.wait.has_user_stack || report.wait.is_new_thread) {
        sample.depth = 0;
        state = (struct user_state){0};
    }
    waits_release(stage, sample.tid);
    waits_add_kernel_frames(stage, &sample, report.kernel, depth);
    sample.ip = sample.ip ?: (uint64_t)PM_NO_STACK;
    struct waiting_thread *thread = waits_find_or_add(stage, sample.pid, sample.tid);
    if (!thread || !buffer_reserve(&stage->holders, sizeof sample.tid) ||
        !(thread->held = held_stack_new(occasion, &sample, &state))) {
        stage->counts.lost++;
        return true;
    }
    thread->wait = report.wait;
    thread->wait.state = waits_true_state(stage, report.wait.state, report.kernel, depth);
    buffer_add_u32(&stage->holders, sample.tid);
    return true;
}

void waits_release(struct wait_stage *stage, uint32_t tid) {
    struct waiting_thread *thread = stage->holders.size ? waits_find(stage, tid) : NULL;
    if (!thread || !thread->held)
        return;
    const struct pm_occasion *occasion = &thread->held->occasion;
    const struct pm_wait *wait = &thread->wait;
    if (occasion->call == PM_CALL_WAKING)
        store_waker(stage, thread->held, occasion->time_ns, wait->other_pid, wait->other_tid);
    else
        waits_store_ended(stage, thread, wait, thread->held);
    waits_forget(stage, tid);
}

void waits_release_older(struct wait_stage *stage, uint64_t time_ns) {
    uint32_t *tids = (uint32_t *)stage->holders.bytes;
    size_t kept = 0;
    for (size_t i = 0; i < stage->holders.size / sizeof *tids; i++) {
        const struct waiting_thread *thread = waits_find(stage, tids[i]);
        if (thread && thread->held && thread->held->sample.time_ns >= time_ns)
            tids[kept++] = tids[i];
        else
            waits_release(stage, tids[i]);
    }
    stage->holders.size = kept * sizeof *tids;
}
