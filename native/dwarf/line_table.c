// Runs a unit's line number program (DWARF 2 to 5, section 6.2), and keeps its sequences apart.
//
// libdw merges a unit's rows by address. The rows of a function that the linker discarded begin at
// a tombstone, and so come to lie among those of live code, from which they can then not be told.
#include <dwarf.h>

#include "dwarf/units.h"

struct header {
    uint8_t instruction_size, line_range, opcode_base;
    int8_t line_base;
    const uint8_t *operand_counts;  // of the standard opcodes, from 1 on
};

// Splits off so many bytes, or as many as there are. So reading past the end gives zeros.
static struct span take(struct span *from, uint64_t size) {
    struct span part = *from;
    if (size < (uint64_t)(from->end - from->at))
        part.end = from->at + size;
    from->at = part.end;
    return part;
}

static uint64_t read_fixed(struct span *from, size_t size) {
    struct span part = take(from, size < 8 ? size : 8);
    uint64_t value = 0;
    memcpy(&value, part.at, (size_t)(part.end - part.at));
    return value;
}

static uint64_t read_leb128(struct span *from, bool is_signed) {
    uint64_t value = 0;
    for (unsigned shift = 0; from->at < from->end && shift < 64; shift += 7) {
        uint8_t byte = *from->at++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte & 0x80)
            continue;
        if (is_signed && (byte & 0x40) && shift < 57)
            value |= ~0ull << (shift + 7);
        break;
    }
    return value;
}

// Leaves the span around the program. The tables of folders and files are left to libdw.
static bool read_header(struct span *from, struct header *header) {
    uint64_t size = read_fixed(from, 4);
    size_t offset_size = size == 0xffffffff ? 8 : 4;
    if (offset_size == 8)
        size = read_fixed(from, 8);
    *from = take(from, size);
    uint64_t version = read_fixed(from, 2);
    if (version >= 5)
        take(from, 2);  // address_size, segment_selector_size
    struct span fields = take(from, read_fixed(from, offset_size));
    header->instruction_size = (uint8_t)read_fixed(&fields, 1);
    take(&fields, version >= 4 ? 2 : 1);  // maximum_operations_per_instruction, default_is_stmt
    header->line_base = (int8_t)read_fixed(&fields, 1);
    header->line_range = (uint8_t)read_fixed(&fields, 1);
    header->opcode_base = (uint8_t)read_fixed(&fields, 1);
    header->operand_counts = fields.at;
    return version >= 2 && version <= 5 && header->line_range && header->opcode_base &&
           fields.end - fields.at >= header->opcode_base - 1;
}

enum effect { NO_ROW, ROW, END_OF_SEQUENCE };

static enum effect run_extended(struct span *program, struct row *row) {
    struct span operands = take(program, read_leb128(program, false));
    uint64_t opcode = read_fixed(&operands, 1);
    if (opcode == DW_LNE_set_address)
        row->address = read_fixed(&operands, 8);
    return opcode == DW_LNE_end_sequence ? END_OF_SEQUENCE : NO_ROW;
}

static enum effect run_one(struct span *program, const struct header *header, struct row *row) {
    unsigned opcode = *program->at++;
    if (opcode >= header->opcode_base) {
        unsigned special = opcode - header->opcode_base;
        row->address += special / header->line_range * header->instruction_size;
        row->line += (uint32_t)(header->line_base + (int)(special % header->line_range));
        return ROW;
    }
    switch (opcode) {
    case 0:
        return run_extended(program, row);
    case DW_LNS_copy:
        return ROW;
    case DW_LNS_advance_pc:
        row->address += read_leb128(program, false) * header->instruction_size;
        break;
    case DW_LNS_advance_line:
        row->line += (uint32_t)read_leb128(program, true);
        break;
    case DW_LNS_set_file:
        row->file = (uint32_t)read_leb128(program, false);
        break;
    case DW_LNS_fixed_advance_pc:
        row->address += read_fixed(program, 2);
        break;
    case DW_LNS_const_add_pc:
        row->address +=
            (255u - header->opcode_base) / header->line_range * header->instruction_size;
        break;
    default:
        for (unsigned i = 0; i < header->operand_counts[opcode - 1]; i++)
            read_leb128(program, false);
    }
    return NO_ROW;
}

static struct span program_of(struct pm_elf *file, Dwarf_Die *unit) {
    Elf_Scn *scn = debug_section(dwarf_getelf(file->dwarf), ".debug_line", NULL);
    Dwarf_Word offset;
    if (!number_of(unit, DW_AT_stmt_list, &offset))
        return (struct span){0};
    return span_from(unpacked(file, scn), offset);
}

void read_line_table(struct pm_elf *file, Dwarf_Die *unit, struct buffer *sequences,
                     struct buffer *rows) {
    struct span program = program_of(file, unit);
    struct header header;
    if (!program.at || !read_header(&program, &header))
        return;
    const struct row initial = {.file = 1, .line = 1};
    struct row row = initial;
    size_t first = rows->size / sizeof row;
    while (program.at < program.end) {
        enum effect effect = run_one(&program, &header, &row);
        if (effect == ROW)
            buffer_add(rows, &row, sizeof row);
        if (effect != END_OF_SEQUENCE)
            continue;
        struct sequence sequence = {
            .range.end = row.address, .first = first, .count = rows->size / sizeof row - first};
        if (sequence.count)
            sequence.range.start = ((const struct row *)rows->bytes)[first].address;
        if (sequence.count && !rows->failed &&
            is_live_code(file, sequence.range.start, row.address)) {
            buffer_add(sequences, &sequence, sizeof sequence);
            first += sequence.count;
        }
        rows->size = first * sizeof row;
        row = initial;
    }
}

const struct row *row_at(const struct buffer *rows, const struct sequence *sequence,
                         uint64_t address) {
    const struct row *own = (const struct row *)rows->bytes + sequence->first;
    size_t low = 1;
    size_t high = sequence->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (own[middle].address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return &own[low - 1];
}
