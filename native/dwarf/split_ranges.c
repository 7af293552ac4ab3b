// The addresses that an entry of a split unit covers (DWARF 5, section 2.17).
//
// They are stated as indices into the skeleton's table, which libdw does not know of.
#include <dwarf.h>

#include "dwarf/units.h"

struct reader {
    const struct split_unit *split;
    size_t width;  // of an address
    struct buffer *ranges;
};

static void add(struct reader reader, uint64_t start, uint64_t end) {
    struct range range = {.start = start, .end = end};
    buffer_add(reader.ranges, &range, sizeof range);
}

static bool address_number(struct reader reader, uint64_t index, uint64_t *address) {
    struct span entry = span_from(reader.split->addresses, index * reader.width);
    return take_number(&entry, reader.width, address);
}

static bool take_indexed(struct reader reader, struct span *list, uint64_t *address) {
    uint64_t index;
    return take_varint(list, &index) && address_number(reader, index, address);
}

// Reads one entry of a list. Returns false at its end, and at a kind that needs relocations.
static bool take_entry(struct reader reader, struct span *list, uint64_t *base) {
    uint64_t kind, start, end, size;
    if (!take_number(list, 1, &kind))
        return false;
    if (kind == DW_RLE_base_addressx)
        return take_indexed(reader, list, base);
    if (kind == DW_RLE_startx_endx && take_indexed(reader, list, &start) &&
        take_indexed(reader, list, &end))
        add(reader, start, end);
    else if (kind == DW_RLE_startx_length && take_indexed(reader, list, &start) &&
             take_varint(list, &size))
        add(reader, start, start + size);
    else if (kind == DW_RLE_offset_pair && take_varint(list, &start) && take_varint(list, &end))
        add(reader, *base + start, *base + end);
    else
        return false;
    return true;
}

// An index leads to an offset in the table after the header, and that counts from the table.
static struct span list_number(struct span lists, uint64_t index) {
    uint64_t length, offset;
    struct span header = lists;
    size_t width = take_number(&header, 4, &length) && length == UINT32_MAX ? 8 : 4;
    struct span table = span_from(lists, width == 8 ? 20 : 12);
    struct span entry = span_from(table, index * width);
    return take_number(&entry, width, &offset) ? span_from(table, offset) : (struct span){0};
}

// Before DWARF 5, a list is pairs of addresses in the skeleton's file.
static void add_pairs(struct reader reader, struct span list) {
    uint64_t base = reader.split->base;
    uint64_t highest = reader.width == 8 ? UINT64_MAX : UINT32_MAX;
    uint64_t start, end;
    while (take_number(&list, reader.width, &start) && take_number(&list, reader.width, &end) &&
           (start || end)) {
        if (start == highest)
            base = end;
        else
            add(reader, base + start, base + end);
    }
}

// libdw would look an index up, or check an offset, in a section that the unit's file has not.
static bool raw_number(const struct split_unit *split, Dwarf_Die *die, unsigned name,
                       unsigned *form, uint64_t *number) {
    Dwarf_Attribute attribute;
    uint8_t offset_size = 4;
    if (!dwarf_attr(die, name, &attribute))
        return false;
    dwarf_cu_info(die->cu, NULL, NULL, NULL, NULL, NULL, NULL, &offset_size);
    struct span value = {attribute.valp, split->info.end};
    *form = attribute.form;
    if (*form >= DW_FORM_addrx1 && *form <= DW_FORM_addrx4)
        return take_number(&value, *form - DW_FORM_addrx1 + 1, number);
    if (*form == DW_FORM_sec_offset || *form == DW_FORM_data4)
        return take_number(&value, offset_size, number);
    return (*form == DW_FORM_addrx || *form == DW_FORM_GNU_addr_index ||
            *form == DW_FORM_rnglistx) &&
           take_varint(&value, number);
}

void add_split_ranges(const struct pm_elf *file, const struct split_unit *split, Dwarf_Die *die,
                      struct buffer *ranges) {
    struct reader reader = {split, pointer_size(file), ranges};
    unsigned form;
    uint64_t number, start, size;
    if (raw_number(split, die, DW_AT_low_pc, &form, &number) &&
        address_number(reader, number, &start) && number_of(die, DW_AT_high_pc, &size))
        add(reader, start, start + size);
    if (!raw_number(split, die, DW_AT_ranges, &form, &number))
        return;
    struct span list = form == DW_FORM_rnglistx ? list_number(split->range_lists, number)
                                                : span_from(split->range_lists, number);
    if (split->version < 5)
        add_pairs(reader, list);
    else
        for (uint64_t base = split->base; take_entry(reader, &list, &base);)
            continue;
}
