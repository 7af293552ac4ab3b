// How to get from a frame to its caller's, at one address. The ELF worker makes rules, and the
// drain follows them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Registers have DWARF's numbers. These two come after every machine's.
enum { PC = 32, CFA = 33 };
enum { X86_FP = 6, X86_SP = 7, ARM64_FP = 29, ARM64_LR = 30, ARM64_SP = 31 };

enum rule_kind {
    RULE_UNKNOWN,         // the frame is real, and its caller cannot be found
    RULE_NO_FRAME,        // nothing runs here, or returns here, so the step that led here was wrong
    RULE_OUTERMOST,       // a thread's entry
    RULE_TERMS,           // as `cfa` and `saves` say
    RULE_FRAME_POINTER,   // no table covers it, but the frame pointer points to its record
    RULE_GENERATED,       // there is no file to look at
    RULE_UNPROVEN,        // it may keep a frame pointer, which the stack itself has to bear out
    RULE_CHANGES_STACKS,  // its return address is on another stack, and no register leads there
    RULE_KINDS,           // that the ELF worker may give
    RULE_OF_RUNTIME = RULE_KINDS,  // the guide takes the step, and names the frame
};

enum {
    RULE_IS_SIGNAL = 1,       // what it leads to was interrupted, and made no call
    RULE_HAS_RECORD = 2,      // the caller's frame pointer and the return address lie side by side
    RULE_AFTER_INDIRECT = 4,  // the call was through a pointer
    RULE_IS_LINKED = 8,       // the frame pointer points to that record
    RULE_IS_READ = 16,        // from the instructions. It restores no register but the frame's own
    // It takes a jump for a tail call, so it serves only where the frame pointer will not.
    RULE_IS_GUESS = 32,
};

// base + offset, or the word that is there.
struct term {
    uint8_t target, base, is_load, unused;
    int32_t offset;
};

enum { MAX_SAVES = 18 };

// A rule is sent and kept without its unused saves.
struct rule {
    uint8_t kind, flags;
    uint16_t count;
    int32_t record_offset;  // from the CFA
    int32_t cfa_addend;     // after the load
    struct term cfa;
    // The caller's registers. Others stay, but for its sp, which is the CFA.
    struct term saves[MAX_SAVES];
};

static inline size_t rule_size(const struct rule *rule) {
    return offsetof(struct rule, saves) + rule->count * sizeof(struct term);
}

// Makes the key by which a rule is requested. A return address goes by the last byte of its call.
static inline uint64_t site_of(uint64_t offset, bool is_return) {
    return offset << 1 | is_return;
}
