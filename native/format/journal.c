#include "format/journal.h"

size_t ranges_changed_by(const struct pm_entry *entry, struct address_range ranges[2]) {
    const uint64_t *values = entry->values;
    size_t count = 0;
    switch (entry->kind) {
    case PM_MOVED:
        ranges[count] = (struct address_range){values[PM_MOVED_FROM],
                                               values[PM_MOVED_FROM] + values[PM_MOVED_LENGTH]};
        count += ranges[count].start < ranges[count].end;
        ranges[count] = (struct address_range){values[PM_MOVED_TO],
                                               values[PM_MOVED_TO] + values[PM_MOVED_NEW_LENGTH]};
        break;
    case PM_MMAP:
    case PM_UNMAPPED:
    case PM_DETACHED:
    case PM_IMPLICIT_UNMAP:
    case PM_MAP_FIXED_BEGIN:
    case PM_ADVISED:
        ranges[count] = (struct address_range){values[PM_START], values[PM_END]};
        break;
    default:
        return 0;
    }
    return count + (ranges[count].start < ranges[count].end);
}

void journal_add(struct journal *journal, struct pm_entry entry, const void *text, size_t size) {
    entry.text = intern(&journal->texts, text, size);
    buffer_add(&journal->entries, &entry, sizeof entry);
    block_include(&journal->block, entry.time_ns);
}

void journal_add_overflow(struct journal *journal, uint64_t since_ns, uint64_t until_ns) {
    struct pm_entry overflow = {
        .kind = PM_OVERFLOW,
        .time_ns = since_ns,
        .values = {[PM_OVERFLOW_UNTIL_NS] = until_ns},
    };
    journal_add(journal, overflow, NULL, 0);
}

size_t journal_size(const struct journal *journal) {
    return sizeof(uint32_t) + journal->texts.ends.size + journal->texts.keys.size +
           journal->entries.size;
}

void journal_finish(struct journal *journal, struct buffer *plain) {
    buffer_clear(plain);
    intern_write(&journal->texts, plain);
    buffer_add(plain, journal->entries.bytes, journal->entries.size);
    plain->failed |= journal->entries.failed;
    buffer_clear(&journal->entries);
    intern_clear(&journal->texts);
    journal->block = (struct pm_block){0};
}

void journal_deinit(struct journal *journal) {
    buffer_deinit(&journal->entries);
    intern_deinit(&journal->texts);
}
