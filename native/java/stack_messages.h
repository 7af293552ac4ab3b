// Takes BPF's messages about a JVM's thread, and gives what they hold to the copy of its stack.
#pragma once

#include "runtimes/messages.h"
#include "unwind/walk.h"

// Returns the message in some bytes, or NULL if it is of another kind or is malformed.
const struct pm_java_stack *java_message_in(const void *bytes, size_t size);
// Joins a piece to the one that is held, if it follows from that, and else holds it alone.
void java_hold_message(struct buffer *held, const struct pm_java_stack *piece);
// Gives a state its stamp, and the rest of its stack. That lies in `room`, until the next call.
void java_complete_state(struct user_state *state, uint64_t sp, const struct pm_java_stack *message,
                         struct buffer *room);
