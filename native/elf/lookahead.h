// Makes a rule for code that has no table, by following its instructions from the pc to a return.
//
// Reading back to the prologue would need the function's start, which generated code does not tell.
// Reading ahead needs none, and is as right in a prologue or an epilogue as in the body. It runs
// only in the unprivileged worker.
#pragma once

#include "unwind/rule.h"

struct code {
    const uint8_t *bytes;
    uint64_t size;
    uint64_t function_end;  // no instruction runs on into this offset; 0 if it is not known
    bool is_arm64;
};

// Returns RULE_FRAME_POINTER, RULE_TERMS with RULE_IS_READ, or RULE_UNPROVEN if no return was
// found.
struct rule look_ahead(const struct code *code, uint64_t offset, bool is_return);
