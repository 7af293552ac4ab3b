// A file's compilation units, and what has been read of each.
#pragma once

#include "base/span.h"
#include "elf/file.h"

// A row of a line table.
struct row {
    uint64_t address;
    uint32_t file, line;
};

struct sequence {
    struct range range;
    size_t first, count;  // its rows
};

// The half of a unit that -gsplit-dwarf leaves in a .dwo file, with what its addresses count from.
struct split_unit {
    Elf *member;  // its own .dwo file, or NULL if it is in the package
    Elf *view;    // its share of each section
    Dwarf *dwarf;
    Dwarf_Die die;
    Dwarf_Half version;
    uint64_t base;
    struct span info, addresses, range_lists;
};

// What is known of a unit is read when an address in it is first asked for.
struct unit {
    Dwarf_Die die;
    Dwarf_Files *sources;  // NULL until a place in it is asked for
    bool is_read;
    bool lacks_split;         // it is a skeleton, and its other half is not to be had
    struct split_unit split;  // all zeros if there is none
    struct buffer sequences, rows, functions;
};

// line_table.c: appends the sequences of live code, and their rows.
void read_line_table(struct pm_elf *file, Dwarf_Die *unit, struct buffer *sequences,
                     struct buffer *rows);
const struct row *row_at(const struct buffer *rows, const struct sequence *sequence,
                         uint64_t address);

// packed.c. A section's content, unpacked. It is empty for NULL, and for a damaged section.
struct span unpacked(struct pm_elf *file, Elf_Scn *scn);
// Finds ".debug_line" as that, or as ".zdebug_line". `previous` is NULL for the first of the name.
Elf_Scn *debug_section(Elf *elf, const char *name, Elf_Scn *previous);

// split_units.c. The id of a skeleton's other half, or 0 if the unit is whole.
uint64_t split_id(Dwarf_Die *unit);
bool open_split_unit(struct pm_elf *file, Dwarf_Die *skeleton, struct split_unit *split);
void close_split_unit(struct split_unit *split);

// split_ranges.c: appends a struct range for each that an entry of a split unit covers.
void add_split_ranges(const struct pm_elf *file, const struct split_unit *split, Dwarf_Die *die,
                      struct buffer *ranges);

// die_names.c. A function's mangled name, or else its plain one.
const char *name_of(Dwarf_Die *function);
// The same, but a plain name comes after those of its scopes. It lasts as long as the file.
const char *qualified_name_of(struct pm_elf *file, Dwarf_Die *function);

static inline const char *text_of(Dwarf_Die *die, unsigned name) {
    Dwarf_Attribute attribute;
    return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

static inline bool number_of(Dwarf_Die *die, unsigned name, Dwarf_Word *number) {
    Dwarf_Attribute attribute;
    return !dwarf_formudata(dwarf_attr(die, name, &attribute), number);
}

// What is left of some bytes from an offset on, which may be nothing.
static inline struct span span_from(struct span whole, uint64_t offset) {
    return offset < (uint64_t)(whole.end - whole.at) ? (struct span){whole.at + offset, whole.end}
                                                     : (struct span){0};
}

// Reads a little-endian number of up to eight bytes.
static inline bool take_number(struct span *from, size_t size, uint64_t *number) {
    struct span part;
    *number = 0;
    return take_span(from, size, &part) && memcpy(number, part.at, size);
}
