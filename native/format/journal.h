// A journal block in the making: map events, in a form that does not vary with the kernel.
// All zeros is an empty one.
#pragma once

#include "base/intern.h"
#include "format/block.h"

_Static_assert(sizeof(struct pm_entry) == 64, "an entry's size is part of the format");

struct journal {
    struct pm_block block;
    struct buffer entries;
    struct intern texts;
};

struct address_range {
    uint64_t start, end;
};

// Gives the addresses that an entry changes, in ranges that are not empty. Returns how many.
size_t ranges_changed_by(const struct pm_entry *entry, struct address_range ranges[2]);

// Adds an entry, and sets its `text` to stand for these bytes.
void journal_add(struct journal *journal, struct pm_entry entry, const void *text, size_t size);
// Adds a PM_OVERFLOW: map events may be missing from this interval.
void journal_add_overflow(struct journal *journal, uint64_t since_ns, uint64_t until_ns);
size_t journal_size(const struct journal *journal);
// Replaces `plain` with the block's bytes and empties the journal.
void journal_finish(struct journal *journal, struct buffer *plain);
void journal_deinit(struct journal *journal);
