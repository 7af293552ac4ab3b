// Reads the line tables of CPython's code objects and of Java's methods. They are a process's own
// bytes, and may be cut short or be rubbish.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct line_table {
    const uint8_t *bytes;
    size_t size;
    int32_t first_line;
    uint8_t minor;  // of the version, which decides the format
    bool is_cut;
};

// Returns the line of the instruction at an offset in bytes. It is 0 or less if there is none.
int64_t line_at(const struct line_table *table, int32_t offset);
