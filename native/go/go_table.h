// Reads the table that Go's runtime names and unwinds by, which stripping leaves in place.
//
// The layout is that of Go 1.18 and later, in the runtime's symtab.go.
#pragma once

#include "base/span.h"
#include "elf/file.h"

// The header's fields, in the order of their words. From GO_NAMES on, each is a subtable's offset.
enum go_field {
    GO_FUNCTION_COUNT,
    GO_FILE_COUNT,
    GO_TEXT_START,
    GO_NAMES,
    GO_UNITS,
    GO_FILES,
    GO_PC_TABLES,
    GO_FUNCTIONS,
};

// The 32-bit fields of a function's record, by their offsets.
enum {
    GO_NAME = 4,
    GO_PCSP = 16,
    GO_PCFILE = 20,
    GO_PCLN = 24,
    GO_PCDATA_COUNT = 28,
    GO_UNIT = 32
};

struct go_function {
    uint64_t record;      // its place in the table
    uint64_t start, end;  // addresses. The end is where the next function begins
};

// Reads a number, or gives 0 for what lies outside the table.
uint64_t go_number(const struct go_table *table, uint64_t at, size_t size);
uint64_t go_field(const struct go_table *table, enum go_field field);
// The string at an offset into GO_NAMES or GO_FILES, or NULL.
const char *go_text(const struct go_table *table, enum go_field subtable, uint64_t offset);

struct go_function go_function_number(const struct go_table *table, uint64_t number);
bool go_function_at(const struct go_table *table, uint64_t address, struct go_function *function);
uint32_t go_attribute(const struct go_table *table, struct go_function function, unsigned field);
uint8_t go_flags(const struct go_table *table, struct go_function function);
// What a function's pc-value table gives for an address, or -1.
int32_t go_value_at(const struct go_table *table, struct go_function function, uint32_t pc_table,
                    uint64_t address);
// Where a function's code ends, without the padding after it.
uint64_t go_code_end(const struct go_table *table, struct go_function function);

// A call that was inlined.
struct go_call {
    const char *name;
    uint64_t address;  // of an instruction that has the place of the call
};

// Finds the innermost inlined call that holds an address. `name` is NULL if it cannot be read.
bool go_call_at(const struct pm_elf *file, struct go_function function, uint64_t address,
                struct go_call *call);
