// A block's table of callers, as it is stored. Stacks mostly differ from the last only near the
// leaf, and their addresses are few. docs/format.md gives the layout.
#pragma once

#include "base/intern.h"
#include "base/span.h"

// Appends the table. `frames` is for its own use, and is left empty.
void callers_write(const struct intern *stacks, struct intern *frames, struct buffer *to);
// Reads the table. It fills two empty buffers as a table's are. False if the bytes are malformed.
bool callers_read(struct span *from, struct buffer *ends, struct buffer *keys);
