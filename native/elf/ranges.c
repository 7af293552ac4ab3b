// Searches tables of address ranges that may overlap.
#include "elf/file.h"

static int compare_ranges(const void *left, const void *right) {
    uint64_t a = ((const struct range *)left)->start;
    uint64_t b = ((const struct range *)right)->start;
    return (a > b) - (a < b);
}

void sort_ranges(struct buffer *table, size_t item_size) {
    if (table->size)
        qsort(table->bytes, table->size / item_size, item_size, compare_ranges);
    uint64_t reach = 0;
    for (size_t at = 0; at < table->size; at += item_size) {
        struct range *range = (struct range *)(table->bytes + at);
        if (range->end > reach)
            reach = range->end;
        range->reach = reach;
    }
}

void *next_holder(const struct buffer *table, size_t item_size, uint64_t address,
                  const void *previous) {
    size_t low = 0;
    size_t high = table->size / item_size;
    if (previous)
        low = high = (size_t)((const uint8_t *)previous - table->bytes) / item_size;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (((const struct range *)(table->bytes + middle * item_size))->start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    while (low--) {
        struct range *range = (struct range *)(table->bytes + low * item_size);
        if (range->reach <= address)
            break;
        if (range->end > address)
            return range;
    }
    return NULL;
}

bool is_live_code(const struct pm_elf *file, uint64_t start, uint64_t end) {
    return start > 1 && start < end &&
           next_holder(&file->code_sections, sizeof(struct range), start, NULL);
}
