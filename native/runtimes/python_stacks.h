// Turns the messages of the BPF program that reads CPython into stacks for the weaver, and counts
// those that fall short.
#pragma once

#include "runtimes/api.h"
#include "runtimes/functions.h"
#include "unwind/weave.h"

struct python_stacks {
    struct functions *functions;  // the owner's
    struct buffer stack;
    struct pm_runtime_counts counts;
};

// Takes a message of that many bytes. One of a stack is copied to `held`, to await its sample.
// Returns false if it is malformed.
bool python_take_message(struct python_stacks *python, const void *message, size_t size,
                         struct buffer *held);
// Returns the stack in a held message, or NULL if it has no frames. It lasts until the next call.
const struct runtime_stack *python_stack_in(struct python_stacks *python, const struct buffer *held,
                                            struct pm_runtime_counts *counts);
void python_stacks_deinit(struct python_stacks *python);
