// Crosses a JVM's frames in the course of a walk, and names them.
//
// An answer was read at some other time than the stack. It is believed only once that stack is
// known to be of the answer's epoch: by a later look at the JVM, or by the stamp that came with it.
#pragma once

#include "format/api.h"
#include "java/sites.h"
#include "runtimes/functions.h"
#include "unwind/code_maps.h"
#include "unwind/frame.h"

struct java_stage {
    struct java_sites sites;
    struct functions *functions;  // the owner's
    uint64_t first_function;      // of their younger generation, when the answers were last dropped
    struct pm_runtime_counts counts;
};

// One walk's dealings with its JVM.
struct crossing {
    struct java_stage *stage;
    const struct pm_sample *sample;
    const struct user_state *state;
    const struct code_map *map;
    bool is_last_try;

    bool has_sought_jvm, has_asked_ahead;
    struct jvm *jvm;
    bool is_stamped;                // so that any answer of the epoch holds
    bool lacks_answer, lacks_look;  // either means that the walk has to be made again
    bool has_frames;
    uint8_t shortfall;
};

// Takes what a look has found, and the descriptions of the functions in the answers that follow it.
// Each is after its size as a uint64_t, and padded to that. Returns false if any is malformed.
bool java_tell_look(struct java_stage *stage, uint32_t jvm, const struct pm_java_look *look,
                    const uint8_t *descriptions, size_t size);

static inline void java_begin(struct crossing *crossing, struct java_stage *stage,
                              const struct pm_sample *sample, const struct user_state *state,
                              const struct code_map *map, bool is_last_try) {
    *crossing = (struct crossing){
        .stage = stage, .sample = sample, .state = state, .map = map, .is_last_try = is_last_try};
}

static inline bool java_is_awaited(const struct crossing *crossing) {
    return crossing->lacks_answer || crossing->lacks_look;
}

// Gives when the JVM should be asked what a walk awaits. Large batches are cheaper, but one that is
// waiting when code is freed, or the JVM ends, may be lost. So a calm JVM is asked later.
uint64_t java_due_ns(const struct crossing *crossing);

// Gives the rule for a pc in generated code, or NULL if that is not known yet. It is
// RULE_OF_RUNTIME where `java_cross` is to take the step, and RULE_GENERATED where the code is not
// a JVM's.
const struct rule *java_rule(struct crossing *crossing, uint64_t pc, bool is_return);
// Asks about all in the stack that may be a frame, since to ask one by one would take a turn each.
void java_ask_ahead(struct crossing *crossing);
// Appends the names of the walk's present frame, and takes a step.
int java_cross(struct crossing *crossing, struct walk *w, struct buffer *callers);
// Appends the names of a frame that was found by frame pointers, if it is a JVM's.
void java_name(struct crossing *crossing, uint64_t pc, bool is_return, struct buffer *callers);
// Counts a walk that will not be made again.
void java_count(const struct crossing *crossing, int ending);
