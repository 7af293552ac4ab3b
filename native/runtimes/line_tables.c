#include "runtimes/line_tables.h"

#include <string.h>

#include "runtimes/messages.h"

#define NO_LINE 0

// 3.9: pairs of how far the offset and the line go up, at each instruction that begins a line.
static int64_t by_line_starts(const struct line_table *table, int64_t offset) {
    int64_t line = table->first_line, start = 0;
    for (size_t at = 0; at + 1 < table->size; at += 2) {
        start += table->bytes[at];
        if (start > offset)
            return line;
        line += (int8_t)table->bytes[at + 1];
    }
    return table->is_cut ? NO_LINE : line;
}

// 3.10: pairs of a range's size and how far its line goes up. The lowest step stands for no line.
static int64_t by_ranges(const struct line_table *table, int64_t offset) {
    int64_t line = table->first_line, end = 0;
    for (size_t at = 0; at + 1 < table->size; at += 2) {
        int8_t step = (int8_t)table->bytes[at + 1];
        line += step == INT8_MIN ? 0 : step;
        end += table->bytes[at];
        if (offset < end)
            return step == INT8_MIN ? NO_LINE : line;
    }
    return NO_LINE;
}

// The forms of a location. Those below the first of these keep the line.
enum { SAME_LINE = 10, WITHOUT_COLUMNS = 13, LONG_FORM = 14, NO_LOCATION = 15 };
enum { BEGINS_LOCATION = 128, GOES_ON = 64 };  // bits of a byte

// Reads a number that has six bits to a byte, the lowest first, and its sign in the lowest of all.
static bool read_step(const struct line_table *table, size_t at, int64_t *step) {
    int64_t bits = 0;
    for (unsigned shift = 0; at < table->size && shift < 36; shift += 6) {
        uint8_t byte = table->bytes[at++];
        bits |= (int64_t)(byte % GOES_ON) << shift;
        *step = bits % 2 ? -(bits / 2) : bits / 2;
        if (!(byte & GOES_ON))
            return true;
    }
    return false;
}

// From 3.11: a location for each range. Its first byte has its form, and how many units it covers.
static int64_t by_locations(const struct line_table *table, int64_t offset) {
    int64_t line = table->first_line, end = 0;
    for (size_t at = 0; at < table->size; at++) {
        uint8_t byte = table->bytes[at];
        if (!(byte & BEGINS_LOCATION))
            continue;
        int form = byte >> 3 & 15;
        int64_t step = form > SAME_LINE && form < WITHOUT_COLUMNS ? form - SAME_LINE : 0;
        if ((form == WITHOUT_COLUMNS || form == LONG_FORM) && !read_step(table, at + 1, &step))
            return NO_LINE;
        line += step;
        end += 2 * (byte % 8 + 1);
        if (offset < end)
            return form == NO_LOCATION ? NO_LINE : line;
    }
    return NO_LINE;
}

static int64_t by_pairs(const struct line_table *table, int64_t offset) {
    uint16_t pair[2], line = NO_LINE;
    for (size_t at = 0; at + sizeof pair <= table->size; at += sizeof pair) {
        memcpy(pair, table->bytes + at, sizeof pair);
        if (pair[0] > offset)
            return line;
        line = pair[1];
    }
    return table->is_cut ? NO_LINE : line;
}

int64_t line_at(const struct line_table *table, int32_t offset) {
    if (offset < 0)
        return table->first_line;
    if (table->minor == PM_LINES_IN_PAIRS)
        return offset == PM_WITHOUT_LINE ? NO_LINE : by_pairs(table, offset);
    if (table->minor == 9)
        return by_line_starts(table, offset);
    return table->minor == 10 ? by_ranges(table, offset) : by_locations(table, offset);
}
