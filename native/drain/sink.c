#include "drain/sink.h"

#include <sys/mman.h>

#include "java/stack_messages.h"
#include "perf/parse.h"

#define ECHO_NS (5 * MS)

// The idle task and tasks outside our pid namespace have pid 0; one already reaped has -1.
static bool has_pid(uint32_t pid) {
    return pid && pid != UINT32_MAX;
}

// ---- Time that is not sampled ----

static void take_unsampled_records(struct sink *sink) {
    struct buffer *buffer = &sink->unsampled.records;
    const struct pm_sample *records = (const struct pm_sample *)buffer->bytes;
    for (size_t i = 0; i < buffer->size / sizeof *records; i++)
        output_add_unsampled(&sink->output, &records[i]);
    buffer_clear(buffer);
}

void sink_flush_unsampled(struct sink *sink, uint64_t time_ns, bool is_last) {
    unsampled_flush(&sink->unsampled, time_ns, is_last);
    take_unsampled_records(sink);
}

static void take_switch(struct sink *sink, const struct ring *ring) {
    const struct perf_event_header *record = ring->record;
    const struct sampling_event *event = event_table_find(&sink->events, trailer_event_id(record));
    struct on_cpu thread = {ring->cpu, trailer_pid(record), trailer_tid(record), ring->time_ns};
    bool is_out = record->misc & PERF_RECORD_MISC_SWITCH_OUT;
    if (!event || !has_pid(thread.pid))
        return;
    if (event->fields & PM_SWITCHES && is_out)
        unsampled_see_switch_out(&sink->unsampled, thread);
    else if (event->fields & PM_SWITCHES)
        unsampled_see_running(&sink->unsampled, thread);
    else if (event->fields & PM_OF_WAITS && is_out)
        switches_take_out(&sink->waits, thread, record->misc & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT);
    else if (event->fields & PM_OF_WAITS)
        switches_take_in(&sink->switches, &sink->waits, thread);
}

// An exec that enables the events follows no switch, and none follows an exit.
static void take_exec_or_exit(struct sink *sink, const struct ring *ring,
                              const struct pm_entry *entry) {
    struct on_cpu thread = {ring->cpu, entry->pid, entry->tid, entry->time_ns};
    if (entry->kind == PM_EXEC)
        unsampled_see_running(&sink->unsampled, thread);
    if (entry->kind == PM_EXIT)
        unsampled_see_exit(&sink->unsampled, thread);
    take_unsampled_records(sink);
}

// ---- Samples ----

static void take_untold_functions(struct sink *sink, uint64_t time_ns) {
    struct buffer *buffer = &sink->runtimes.functions.untold;
    const struct untold *untold = (const struct untold *)buffer->bytes;
    for (size_t i = 0; i < buffer->size / sizeof *untold; i++) {
        struct pm_entry entry = untold[i].entry;
        entry.time_ns = time_ns;
        output_add_entry(&sink->output, entry, untold[i].text, untold[i].size);
    }
    buffer_clear(buffer);
}

void sink_take_unwound(struct sink *sink, uint64_t overdue_ns) {
    const struct pm_sample *sample;
    while ((sample = unwinder_next(&sink->unwinder, overdue_ns))) {
        if (sample->is_rehearsal)
            continue;
        if (sample->is_map_stack)
            output_add_map_stack(&sink->output, sample);
        else if (sample->event & PM_WAIT)
            output_add_wait(&sink->output, sample);
        else
            output_add_held(&sink->output, sample);
    }
    take_untold_functions(sink, sink->time_ns);
}

// Returns whether the sample has its callers, and is not held.
static bool give_callers(struct sink *sink, struct pm_sample *sample, struct user_state *state,
                         const struct buffer *message, uint64_t now_ns) {
    struct unwinder *unwinder = &sink->unwinder;
    bool reads_java = unwinder->java.sites.is_on;
    if (!unwinder->is_on && (sink->runtimes.is_on || reads_java)) {
        *state = (struct user_state){0};
        cut_at_forged_marker(sample);
    }
    const struct runtime_stack *stack =
        runtime_stage_stack(&sink->runtimes, message, sample, state);
    bool has_callers = true;
    if (unwinder->is_on || reads_java)
        has_callers = unwinder_take(unwinder, sample, state, stack);
    else if (stack)
        weave(&unwinder->weaver, sample, stack, (struct frame_bounds){0},
              code_maps_so_far(&unwinder->maps, sample->pid));
    take_untold_functions(sink, now_ns);
    if (unwinder->jvm_due_ns)  // so that the next samples are not left to lie in their rings
        sink->active_ns = now_ns;
    return has_callers;
}

static void take_sample(struct sink *sink, const struct ring *ring,
                        const struct sampling_event *event) {
    const struct perf_event_header *record = ring->record;
    struct pm_sample sample;
    struct user_state state;
    if (!event || !parse_sample(record, event->period, event->fields, &sample, &state)) {
        sink->counts.malformed++;
        return;
    }
    if (!has_pid(sample.pid) || !is_of_the_host(record)) {
        sink->counts.skipped++;
        return;
    }
    if (thread_table_is_duplicate(&sink->threads, sample.tid, event->round))
        return;
    // AMD's IBS samples every kind of instruction, and gives an address for those that have one.
    if ((event->fields & PM_COST) && !sample.address) {
        sink->counts.skipped++;
        return;
    }
    sample.cpu = ring->cpu;
    sample.event = event->number;
    if (event->scale != 1)
        sample.period = (uint64_t)((double)sample.period * event->scale);

    if (event->fields & PM_SWITCHES)
        unsampled_see_sample(&sink->unsampled, &sample);
    const struct buffer *message = ring->message_tid == sample.tid ? &ring->message : NULL;
    bool is_of_jvm = message && java_message_in(message->bytes, message->size);
    if (notices_take_sample(&sink->notices, &sample, is_of_jvm))
        sink->active_ns = sample.time_ns;
    if (sample.is_data && (event->fields & PM_PHYSICAL))
        hot_pages_add(&sink->hot_pages, &sample);
    if (give_callers(sink, &sample, &state, message, sample.time_ns)) {
        output_add_sample(&sink->output, &sample);
    } else {
        output_announce_held(&sink->output, &sample);
        sink_take_unwound(sink, 0);
    }
}

// ---- Waits ----

void sink_store_wait(void *context, struct pm_sample record, struct user_state state,
                     const struct buffer *message) {
    struct sink *sink = context;
    if (record.ip != (uint64_t)PM_NO_STACK && !(record.event & PM_WAIT_GOES_ON)) {
        struct pm_sample seen = {.time_ns = sink->time_ns, .pid = record.pid, .tid = record.tid};
        output_announce_held(&sink->output, &seen);
    }
    if (give_callers(sink, &record, &state, message, sink->time_ns))
        output_add_wait(&sink->output, &record);
    else
        sink_take_unwound(sink, 0);
}

static void take_stack_of_switch(struct sink *sink, const struct ring *ring,
                                 const struct sampling_event *event) {
    struct pm_sample sample;
    struct user_state state = {0};
    if (!parse_sample(ring->record, 1, event->fields, &sample, &state)) {
        sink->counts.malformed++;
        return;
    }
    sample.cpu = ring->cpu;
    if (has_pid(sample.pid))
        switches_take_stack(&sink->waits, sample, &state);
}

// ---- The probe's stacks ----

static void hold_stack(struct sink *sink, struct ring *ring, const struct sampling_event *event) {
    struct pm_occasion occasion;
    struct pm_sample sample;
    struct user_state state;
    struct span rest;
    if (!event || !parse_stack(ring->record, event->fields, &occasion, &rest, &sample, &state)) {
        sink->counts.malformed++;
        return;
    }
    sample.cpu = ring->cpu;
    ring->stack_ns = sample.time_ns;
    if (occasion.call != PM_CALL_WAIT && occasion.call != PM_CALL_WAKING)
        sink->counts.lost_map_stacks +=
            !held_stacks_add(&sink->held_stacks, &occasion, &sample, &state);
    else if (has_pid(sample.pid))
        sink->counts.malformed += !waits_hold(&sink->waits, &occasion, rest, sample, state);
}

// After a fatal fault a JVM writes a report and aborts. By then its names could not be read.
static void rehearse(struct sink *sink, const struct held_stack *held) {
    struct pm_sample sample = held->sample;
    struct user_state state = held->state;
    sample.is_rehearsal = true;
    if (!sink->unwinder.must_hurry && sample.ip &&
        !give_callers(sink, &sample, &state, &held->message, sink->time_ns))
        sink->unwinder.is_due = true;
}

// In a ring of stacks, a runtime's frames follow the stack that they belong to.
static void hold_message(struct sink *sink, struct ring *ring) {
    struct held_stack *held = held_stack_at(&sink->held_stacks, ring->message_tid, ring->stack_ns);
    const struct waiting_thread *waiting = waits_find(&sink->waits, ring->message_tid);
    if (waiting && waiting->held && waiting->held->sample.time_ns == ring->stack_ns)
        held = waiting->held;
    if (!held || !ring->message.size)
        return;
    buffer_clear(&held->message);
    buffer_add(&held->message, ring->message.bytes, ring->message.size);
    const struct pm_java_stack *java = java_message_in(ring->message.bytes, ring->message.size);
    if (java && java->is_last && held->occasion.call == PM_CALL_HANDLED_FAULT)
        rehearse(sink, held);
}

// Stores an entry's stack, if one is held for it, under the entry's own time.
static void store_stack_of(struct sink *sink, const struct pm_entry *entry) {
    struct held_stack *held = held_stack_for(&sink->held_stacks, entry);
    if (!held || !held->sample.ip)
        return;
    struct unwinder *unwinder = &sink->unwinder;
    bool is_crash = entry->kind == PM_CRASHED;
    // Samples come first, for the drain's time and for the room in which they wait.
    if (!is_crash &&
        (unwinder->must_hurry || unwinder->waiting_bytes > PM_MAX_WAITING_BYTES / 4 * 3)) {
        sink->counts.lost_map_stacks++;
        return;
    }
    struct pm_sample sample = held->sample;
    struct user_state state = held->state;
    sample.time_ns = is_crash ? entry->values[PM_CRASHED_NS] : entry->time_ns;
    held->served_ns = held->served_ns ?: entry->time_ns;
    sample.period = entry->time_ns - held->served_ns;  // which tells that one call made both
    sink->counts.map_stacks += !is_crash;
    if (give_callers(sink, &sample, &state, &held->message, entry->time_ns))
        output_add_map_stack(&sink->output, &sample);
}

// ---- Map events ----

// A thread with two sets of events (see thread_table.h) reports everything twice: at once, to the
// same ring, through another event.
static bool is_echo(struct ring *ring, const struct pm_entry *entry) {
    const struct pm_entry *latest = &ring->latest;
    uint64_t id = trailer_event_id(ring->record);
    if (id != ring->latest_id && entry->kind == latest->kind && entry->flags == latest->flags &&
        entry->tid == latest->tid && entry->time_ns - latest->time_ns < ECHO_NS &&
        !memcmp(entry->values, latest->values, sizeof entry->values))
        return true;
    ring->latest = *entry;
    ring->latest_id = id;
    return false;
}

static bool is_part_of_a_launch(const struct pm_entry *entry) {
    if (entry->kind == PM_MMAP)
        return (entry->flags & PROT_EXEC) && entry->values[PM_MMAP_INODE];
    return entry->kind == PM_FORK;
}

static void take_map_event(struct sink *sink, struct ring *ring) {
    struct map_event event;
    if (!parse_map_event(ring->record, ring->time_ns, &event)) {
        sink->counts.malformed++;
        return;
    }
    struct pm_entry entry = event.entry;
    sink->active_ns = entry.time_ns;
    if (event.is_cgroup_migration) {
        sink->counts.cgroup_migrations++;
        sink->wakes_tracker = true;
    }
    if (!entry.kind || !has_pid(entry.pid))
        return;
    if (ring->record->type != PERF_RECORD_SAMPLE && is_echo(ring, &entry))
        return;
    if (entry.kind == PM_OVERLAID) {
        overlays_expect(&sink->overlays, &event);
        return;
    }
    if (entry.kind == PM_MMAP) {
        overlays_correct(&sink->overlays, &event);
        entry = event.entry;
    }

    waits_release(&sink->waits, entry.tid);  // while its code is as it was
    if (entry.kind == PM_EXIT)
        waits_forget(&sink->waits, entry.tid);
    bool is_kept = entry.kind != PM_STACKLESS &&
                   budgets_admit(&sink->budgets, &entry, &sink->unwinder.maps, &sink->output);
    if (is_kept)
        store_stack_of(sink, &entry);
    held_stacks_pass(&sink->held_stacks, &entry);
    if (!is_kept)
        return;
    if (is_part_of_a_launch(&entry))
        sink->launch_ns = entry.time_ns;
    // An exec that gains privileges tells of an exit before it maps anything, and needs new events.
    if (entry.kind == PM_EXIT && !code_maps_so_far(&sink->unwinder.maps, entry.pid))
        output_hurry(&sink->output, URGENT_NEWS);
    thread_table_take_event(&sink->threads, &entry);
    notices_take_event(&sink->notices, entry, event.text, event.text_size);
    code_maps_take_event(&sink->unwinder.maps, &entry, event.text, event.text_size);
    output_add_event(&sink->output, entry, event.text, event.text_size);
    if (sink->unsampled.is_on)
        take_exec_or_exit(sink, ring, &entry);
}

// ---- Any record ----

static void take_loss(struct sink *sink, const struct ring *ring) {
    if (ring->kind == PM_RING_OF_STACKS) {  // BPF counts its own
        sink->waits.counts.lost += sink->switches.price_ns ? lost_count(ring->record) : 0;
        return;
    }
    if (ring->record->type == PERF_RECORD_LOST)
        unsampled_forget_cpu(&sink->unsampled, ring->cpu);
    if (ring->kind == PM_RING_OF_SAMPLES) {
        sink->counts.lost_samples += lost_count(ring->record);
    } else {
        sink->counts.lost_map_events += lost_count(ring->record);
        held_stacks_end_calls(&sink->held_stacks);
    }
}

void sink_take(struct sink *sink, struct ring *ring) {
    uint32_t type = ring->record->type;
    const struct sampling_event *event = NULL;
    sink->time_ns = ring->time_ns > sink->time_ns ? ring->time_ns : sink->time_ns;
    if (ring->kind != PM_RING_OF_MAP_EVENTS && type == PERF_RECORD_SAMPLE)
        event = event_table_find(&sink->events, sample_event_id(ring->record));
    if (event && event->fields & PM_MESSAGES) {
        sink->counts.malformed += !runtime_stage_take(&sink->runtimes, ring);
        if (ring->kind == PM_RING_OF_STACKS)
            hold_message(sink, ring);
        return;
    }
    if (type == PERF_RECORD_LOST || type == PERF_RECORD_LOST_SAMPLES)
        take_loss(sink, ring);
    else if (type == PERF_RECORD_THROTTLE)
        sink->counts.throttles++;
    else if (ring->kind == PM_RING_OF_MAP_EVENTS)
        take_map_event(sink, ring);
    else if (event && event->fields & PM_OF_WAITS)
        take_stack_of_switch(sink, ring, event);
    else if (ring->kind == PM_RING_OF_STACKS && type == PERF_RECORD_SAMPLE)
        hold_stack(sink, ring, event);
    else if (type == PERF_RECORD_SAMPLE)
        take_sample(sink, ring, event);
    else if (type == PERF_RECORD_SWITCH)
        take_switch(sink, ring);
    buffer_clear(&ring->message);
}

struct pm_progress sink_report(const struct sink *sink) {
    struct pm_progress progress = sink->counts;
    progress.lost_notices = sink->notices.lost[PM_FILES];
    progress.lost_generated = sink->notices.lost[PM_GENERATED];
    progress.over_budget = sink->budgets.left_out;
    progress.waiting_samples = sink->unwinder.waiting;
    progress.waiting_data_samples = sink->unwinder.waiting_data;
    progress.stacks = sink->unwinder.counts;
    progress.python = sink->runtimes.python.counts;
    progress.java = sink->unwinder.java.counts;
    progress.waits = sink->waits.counts;
    return progress;
}

void sink_deinit(struct sink *sink) {
    event_table_deinit(&sink->events);
    thread_table_deinit(&sink->threads);
    buffer_deinit(&sink->overlays.waiting);
    runtime_stage_deinit(&sink->runtimes);
    held_stacks_deinit(&sink->held_stacks);
    waits_deinit(&sink->waits);
    unwinder_deinit(&sink->unwinder);
    unsampled_deinit(&sink->unsampled);
    notices_deinit(&sink->notices);
    hot_pages_deinit(&sink->hot_pages);
    output_deinit(&sink->output);
}
