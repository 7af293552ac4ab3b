// Reads a sample's callers as frames, each with a kind.
//
// Callers are stored as perf_event gives them: addresses, with markers between them that say whose
// addresses follow. records.h lists the markers.
#pragma once

#include "format/api.h"

enum frame_kind {
    FRAME_USER,
    FRAME_KERNEL,
    FRAME_UNKNOWN,  // an address after a marker that is not known, such as a guest's
    FRAME_MARKER,   // no address, but one of PM_ENDS_*
};

struct stack_frame {
    enum frame_kind kind;
    uint64_t address;
    bool is_return;  // or else it was interrupted, and made no call
};

struct frame_reader {
    const uint64_t *at, *end;
    enum frame_kind context;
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

static inline enum frame_kind context_after(uint64_t marker) {
    if (marker == (uint64_t)PM_CONTEXT_USER)
        return FRAME_USER;
    if (marker == (uint64_t)PM_CONTEXT_KERNEL)
        return FRAME_KERNEL;
    return FRAME_UNKNOWN;
}

// Reads the next frame outwards, or returns false at the end.
static inline bool next_frame(struct frame_reader *reader, struct stack_frame *frame) {
    bool is_return = true;
    while (reader->at != reader->end) {
        uint64_t word = *reader->at++;
        if (word < (uint64_t)PM_LOWEST_MARKER) {
            *frame = (struct stack_frame){reader->context, word, is_return};
            return true;
        }
        if (is_ending(word)) {
            *frame = (struct stack_frame){FRAME_MARKER, word, false};
            return true;
        }
        reader->context = context_after(word);
        is_return = false;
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
