// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Sends what the unwinder needs of a JVM's thread and cannot read later: the counters that change
// when code or classes may be freed, and the part of a deep stack that perf_event does not copy.
#pragma once

#include "maps.h"

#define ATTR_STACK_BYTES 88  // of struct perf_event_attr, which is ABI
#define CHUNK 4096           // a page, or a part of one
#define CHUNKS (PM_JAVA_PIECE_BYTES / CHUNK)
#define LARGEST_STACK (1ull << 30)

_Static_assert(sizeof(struct pm_java_stack) <= sizeof(struct pm_description), "it takes that room");

BPF_HASH(jvms, u32, struct pm_jvm, PM_MOST_JVMS);  // by pid

// Gives how much of the stack perf_event copies with this sample.
INLINE u64 copied_bytes(void *ctx, const struct pm_jvm *jvm) {
    if (!is_for_samples())
        return jvm->copied_by_hooks;
    u64 event = word((u64)ctx + AT_bpf_perf_event_data_kern_event);
    return half(event + AT_perf_event_attr + ATTR_STACK_BYTES);
}

INLINE u64 user_stack_pointer(void) {
#if HAS_USER_REGISTERS
    return word(user_registers_of(typed_current_task()) + AT_pt_regs_sp);
#else
    return 0;
#endif
}

// Sends the stack from `message->address` up to `end`, in pieces. A missing page is zeros.
INLINE void send_pieces(void *ctx, struct pm_java_stack *message, u64 end) {
    ROLLED
    for (int piece = 0; piece < PM_JAVA_PIECES; piece++) {
        u64 address = message->address, size = end - address;
        message->is_last = size <= PM_JAVA_PIECE_BYTES || piece == PM_JAVA_PIECES - 1;
        size = opaque(size);
        if (size > PM_JAVA_PIECE_BYTES)
            size = PM_JAVA_PIECE_BYTES;
#pragma unroll
        for (u64 at = 0; at < CHUNKS * CHUNK; at += CHUNK)
            if (at < size)
                copy_from_target(message->bytes + at, CHUNK, address + at);
        message->size = size;
        u64 header_size = __builtin_offsetof(struct pm_java_stack, bytes) - sizeof(u32);
        if (send_message(ctx, &message->message, header_size + size) || message->is_last)
            return;
        message->address = address + size;
        message->is_first = 0;
    }
}

// Does nothing unless the current process is a JVM.
INLINE void read_jvm(void *ctx, u64 task) {
    u32 pid = process_id(task);
    struct pm_jvm *jvm = jvms.lookup(&pid);
    if (!jvm)
        return;
    struct pm_java_stack *message = (struct pm_java_stack *)room_for_description();
    if (!message)
        return;
    __builtin_memset(message, 0, __builtin_offsetof(struct pm_java_stack, bytes));
    message->message = PM_JAVA_STACK;
    message->is_first = 1;
    long faults = 0;
#pragma unroll
    for (int i = 0; i < PM_JAVA_COUNTERS; i++) {
        u64 count = 0;
        if (i < jvm->counter_count)
            faults |= copy_from_target(&count, sizeof count, jvm->counters[i]);
        message->stamp += count;
    }
    message->has_stamp = !faults;

    // A C library puts a thread's own data just above its stack.
    u64 sp = user_stack_pointer(), copied = copied_bytes(ctx, jvm);
    u64 top = message->top = thread_pointer_of(task), depth = top - sp;
    u64 most = copied * jvm->depth_factor;
    message->address = (sp + copied) & -CHUNK;
    int is_deeper = sp && copied < depth && depth < LARGEST_STACK && copied < most;
    send_pieces(ctx, message, !is_deeper ? message->address : depth < most ? top : sp + most);
}
