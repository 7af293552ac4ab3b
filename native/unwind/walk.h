// Walks one copy of a stack. It knows nothing of files, or of the machine that it runs on.
#pragma once

#include "base/buffer.h"
#include "records.h"
#include "unwind/rule.h"

struct machine {
    uint8_t sp, fp, lr;     // `lr` is 0 where a call pushes its return address
    uint64_t address_mask;  // takes pointer authentication's code off a return address
};

// What a sample holds of its thread's state in user space.
struct user_state {
    uint64_t registers[PC + 1];
    const uint8_t *stack;  // from the stack pointer up
    uint64_t stack_size;
    const uint64_t *chain;  // the return addresses that the kernel found by frame pointers
    uint32_t chain_size;
    uint64_t stamp;  // of its JVM, at that moment. See java/crossing.h
    bool has_stamp;
    bool is_cut;         // the copy filled its room
    bool is_present;     // a kernel thread has none
    bool is_chain_only;  // there is no copy that can be walked, and no register but the pc
    bool is_bad_jump;    // the pc could not be reached, so nothing there has run
};

struct walk;

// Where a walk gets its rules.
struct guide {
    // Returns the rule for a pc, or NULL if it is not known yet. A rule lasts until the walk ends.
    const struct rule *(*find)(void *context, uint64_t pc, bool is_return);
    // Does the same by its instructions, for a pc that `find` calls generated. It is NULL where
    // those are not to be had.
    const struct rule *(*read)(void *context, uint64_t pc, bool is_return);
    bool (*is_code)(void *context, uint64_t address);
    void *context;
    struct machine machine;
    bool is_last_try;  // the stack is to end where a rule is not known
    // If not NULL, it is filled with the stack pointer of each frame, and then with where the last
    // frame ends, as far as those are known. Any beyond the copy is 0.
    struct buffer *bounds;
    // Takes a step for RULE_OF_RUNTIME. See frame.h.
    int (*cross)(void *context, struct walk *w, struct buffer *callers);
};

// Appends the callers, as in pm_sample, and returns one of the endings, or 0 if a rule is awaited.
int walk(const struct guide *guide, const struct user_state *state, struct buffer *callers);
