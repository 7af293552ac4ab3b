#include "journal.h"

void journal_add(struct journal *journal, struct entry entry, const void *text, size_t size) {
    entry.text = intern(&journal->texts, text, size);
    buffer_add(&journal->entries, &entry, sizeof entry);
    block_include(&journal->block, entry.time_ns);
}

size_t journal_size(const struct journal *journal) {
    return sizeof(uint32_t) + journal->texts.ends.size + journal->texts.keys.size + journal->entries.size;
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
