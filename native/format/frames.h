// Reads a sample's callers as frames, each with a kind.
//
// Callers are stored as perf_event gives them: addresses, with markers between them that say whose
// addresses follow. records.h lists the markers.
#pragma once

#include "format/api.h"

enum frame_kind {
    FRAME_USER,
    FRAME_KERNEL,
    FRAME_NAMED,    // no address, but a function and a line
    FRAME_UNKNOWN,  // an address after a marker that is not known, such as a guest's
    FRAME_MARKER,   // no address, but one of PM_ENDS_*, PM_GAP or PM_RUNTIME_CUT
};

struct stack_frame {
    enum frame_kind kind;
    uint64_t address;
    bool is_return;  // or else it was interrupted, and made no call
    bool replaces;   // the frame before it, which is the evaluator that runs it
};

struct frame_reader {
    const uint64_t *at, *end;
    enum frame_kind context;
    bool is_past_gap;
};

static inline struct frame_reader frames_of(const struct pm_sample *sample) {
    return (struct frame_reader){
        .at = sample->callers,
        .end = sample->depth ? sample->callers + sample->depth : sample->callers,
        .context = sample->in_kernel ? FRAME_KERNEL : FRAME_USER,
    };
}

static inline bool is_ending(uint64_t marker) {
    return marker >= (uint64_t)PM_ENDS_FALLBACK && marker <= (uint64_t)PM_ENDS_AT_ENTRY;
}

static inline bool is_of_runtime(uint64_t marker) {
    return marker >= (uint64_t)PM_RUNTIME_CUT && marker <= (uint64_t)PM_CONTEXT_RUNTIME;
}

static inline enum frame_kind context_after(uint64_t marker) {
    if (marker == (uint64_t)PM_CONTEXT_USER || marker == (uint64_t)PM_CONTEXT_CALLERS)
        return FRAME_USER;
    if (marker == (uint64_t)PM_CONTEXT_KERNEL)
        return FRAME_KERNEL;
    return marker == (uint64_t)PM_CONTEXT_RUNTIME ? FRAME_NAMED : FRAME_UNKNOWN;
}

// Reads the next frame outwards, or returns false at the end.
static inline bool next_frame(struct frame_reader *reader, struct stack_frame *frame) {
    bool is_return = true, replaces = false;
    while (reader->at != reader->end) {
        uint64_t word = *reader->at++;
        if (word < (uint64_t)PM_LOWEST_MARKER) {
            *frame = (struct stack_frame){reader->context, word, is_return, replaces};
            return true;
        }
        if (is_ending(word) || word == (uint64_t)PM_GAP || word == (uint64_t)PM_RUNTIME_CUT) {
            reader->is_past_gap |= word == (uint64_t)PM_GAP;
            *frame = (struct stack_frame){.kind = FRAME_MARKER, .address = word};
            return true;
        }
        reader->context = context_after(word);
        is_return = word == (uint64_t)PM_CONTEXT_CALLERS;
        replaces = reader->context == FRAME_NAMED && !reader->is_past_gap;
    }
    return false;
}

// Returns the address at which the sample's thread was in user space, or 0.
static inline uint64_t user_ip_of(const struct pm_sample *sample) {
    if (!sample->in_kernel)
        return sample->ip;
    struct frame_reader reader = frames_of(sample);
    struct stack_frame frame;
    while (next_frame(&reader, &frame))
        if (frame.kind == FRAME_USER)
            return frame.address;
    return 0;
}
