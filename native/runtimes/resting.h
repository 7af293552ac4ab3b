// Reads the Python frames of a thread that is not running, and makes the messages that BPF would.
#pragma once

#include "base/buffer.h"
#include "base/other_memory.h"
#include "runtimes/api.h"

struct resting_reader;

struct resting_reader *resting_reader_new(void);  // `free` frees it
// Appends the messages to a buffer, each after its size as a uint64_t, and padded to that.
void resting_read_python(struct resting_reader *reader, struct other_memory *memory,
                         const struct pm_interpreter *python, uint32_t uid, uint64_t thread_pointer,
                         struct buffer *messages);
