// A journal block in the making: map events, in a form that does not vary with the kernel.
// All zeros is an empty one.
#pragma once

#include "block.h"
#include "intern.h"

struct entry {
    uint16_t kind, flags;
    uint32_t pid, tid, text;
    uint64_t time_ns, values[5];
};
_Static_assert(sizeof(struct entry) == 64, "an entry's size is part of the format");

enum { ENTRY_SHARED = 8, ENTRY_HUGE = 16 };  // in a PM_MMAP's flags, above the PROT_* bits

struct journal {
    struct pm_block block;
    struct buffer entries;
    struct intern texts;
};

// Sets the entry's `text` to stand for these bytes.
void journal_add(struct journal *journal, struct entry entry, const void *text, size_t size);
size_t journal_size(const struct journal *journal);
// Replaces `plain` with the block's bytes and empties the journal.
void journal_finish(struct journal *journal, struct buffer *plain);
void journal_deinit(struct journal *journal);
