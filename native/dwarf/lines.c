// Source files, lines and inlined calls, from DWARF.
//
// A linker leaves the DWARF of the code that it discards, and points it at a tombstone: 0, 1, -1 or
// -2, to which gold adds the function's offset in its section. So a range is believed only if it
// lies in a section of code, and a function only if it also begins where a symbol does.
#include <dwarf.h>
#include <search.h>

#include "dwarf/units.h"

#define DEEPEST 256

struct unit_range {
    struct range range;
    size_t unit;
};

struct function {
    struct range range;
    Dwarf_Die die;
};

static void read_code_sections(struct pm_elf *file) {
    Elf *elf = dwarf_getelf(file->dwarf);
    GElf_Shdr section;
    for (Elf_Scn *scn = NULL; (scn = elf_nextscn(elf, scn));) {
        if (!gelf_getshdr(scn, &section) || !(section.sh_flags & SHF_EXECINSTR))
            continue;
        struct range range = {.start = section.sh_addr, .end = section.sh_addr + section.sh_size};
        buffer_add(&file->code_sections, &range, sizeof range);
    }
    sort_ranges(&file->code_sections, sizeof(struct range));
}

// dwarf_addrdie needs .debug_aranges, which clang and Go leave out.
static void read_units(struct pm_elf *file) {
    if (file->has_sought_dwarf)
        return;
    file->has_sought_dwarf = true;
    if (file->header.e_type == ET_REL)
        return;  // its DWARF has yet to be relocated
    if (!(file->dwarf = begin_dwarf(file, file->debug)) &&
        !(file->dwarf = begin_dwarf(file, file->elf)))
        return;
    if ((file->shared_dwarf = begin_dwarf(file, file->shared_debug)))
        dwarf_setalt(file->dwarf, file->shared_dwarf);
    read_code_sections(file);
    struct unit unit = {0};
    Dwarf_Addr base;
    for (Dwarf_CU *cu = NULL;
         !dwarf_get_units(file->dwarf, cu, &cu, NULL, NULL, &unit.die, NULL);) {
        int tag = dwarf_tag(&unit.die);
        if (tag != DW_TAG_compile_unit && tag != DW_TAG_skeleton_unit)
            continue;
        struct unit_range part = {.unit = file->units.size / sizeof unit};
        buffer_add(&file->units, &unit, sizeof unit);
        if (file->units.failed)
            break;
        for (ptrdiff_t next = 0;
             (next = dwarf_ranges(&unit.die, next, &base, &part.range.start, &part.range.end)) > 0;)
            if (is_live_code(file, part.range.start, part.range.end))
                buffer_add(&file->unit_ranges, &part, sizeof part);
    }
    sort_ranges(&file->unit_ranges, sizeof(struct unit_range));
}

// Returns how many ranges an entry of a unit covers. They last until the next call.
static size_t ranges_of(struct pm_elf *file, const struct unit *unit, Dwarf_Die *die,
                        const struct range **ranges) {
    struct range range = {0};
    Dwarf_Addr base;
    buffer_clear(&file->ranges);
    if (unit->split.dwarf)
        add_split_ranges(file, &unit->split, die, &file->ranges);
    else
        for (ptrdiff_t at = 0; (at = dwarf_ranges(die, at, &base, &range.start, &range.end)) > 0;)
            buffer_add(&file->ranges, &range, sizeof range);
    *ranges = (const struct range *)file->ranges.bytes;
    return file->ranges.size / sizeof range;
}

static bool covers(struct pm_elf *file, const struct unit *unit, Dwarf_Die *die, uint64_t address) {
    const struct range *ranges;
    for (size_t i = 0, count = ranges_of(file, unit, die, &ranges); i < count; i++)
        if (ranges[i].start <= address && address < ranges[i].end)
            return true;
    return false;
}

static void add_function(struct pm_elf *file, struct unit *unit, Dwarf_Die *die) {
    const struct range *ranges;
    for (size_t i = 0, count = ranges_of(file, unit, die, &ranges); i < count; i++) {
        struct function function = {ranges[i], *die};
        uint64_t start = ranges[i].start;
        const struct symbol *symbol = symbol_at(&file->symbols, start);
        if (symbol && symbol->start == start && is_live_code(file, start, ranges[i].end))
            buffer_add(&unit->functions, &function, sizeof function);
    }
}

static bool may_hold_functions(int tag) {
    return tag == DW_TAG_namespace || tag == DW_TAG_module || tag == DW_TAG_class_type ||
           tag == DW_TAG_structure_type || tag == DW_TAG_union_type || tag == DW_TAG_subprogram ||
           tag == DW_TAG_lexical_block;
}

static void add_functions(struct pm_elf *file, struct unit *unit, Dwarf_Die *parent, int depth) {
    Dwarf_Die die;
    if (depth > DEEPEST || dwarf_child(parent, &die))
        return;
    do {
        int tag = dwarf_tag(&die);
        if (tag == DW_TAG_subprogram)
            add_function(file, unit, &die);
        if (may_hold_functions(tag))
            add_functions(file, unit, &die, depth + 1);
    } while (!dwarf_siblingof(&die, &die));
}

// Before DWARF 5, libdw takes a skeleton that has children for a split unit, and gives it the files
// of the first line table. So a skeleton's table is asked for by its offset.
static Dwarf_Files *sources_of(struct pm_elf *file, Dwarf_Die *unit) {
    Dwarf_Files *sources;
    Dwarf_Word offset;
    Dwarf_Off next;
    Dwarf_CU *owner = unit->cu;
    if (!split_id(unit) || !dwarf_haschildren(unit))
        return dwarf_getsrcfiles(unit, &sources, NULL) ? NULL : sources;
    bool is_read =
        number_of(unit, DW_AT_stmt_list, &offset) &&
        !dwarf_next_lines(file->dwarf, offset, &next, &owner, &sources, NULL, NULL, NULL);
    return is_read ? sources : NULL;
}

static struct unit *read_unit(struct pm_elf *file, size_t index) {
    struct unit *unit = (struct unit *)file->units.bytes + index;
    if (unit->is_read)
        return unit;
    unit->is_read = true;
    read_line_table(file, &unit->die, &unit->sequences, &unit->rows);
    sort_ranges(&unit->sequences, sizeof(struct sequence));
    unit->lacks_split = split_id(&unit->die) && !open_split_unit(file, &unit->die, &unit->split);
    add_functions(file, unit, unit->split.dwarf ? &unit->split.die : &unit->die, 0);
    sort_ranges(&unit->functions, sizeof(struct function));
    return unit;
}

void free_units(struct pm_elf *file) {
    struct unit *units = (struct unit *)file->units.bytes;
    for (size_t i = 0; i < file->units.size / sizeof *units; i++) {
        buffer_deinit(&units[i].sequences);
        buffer_deinit(&units[i].rows);
        buffer_deinit(&units[i].functions);
        close_split_unit(&units[i].split);
    }
    buffer_deinit(&file->units);
    buffer_deinit(&file->unit_ranges);
    buffer_deinit(&file->code_sections);
    buffer_deinit(&file->all_sequences);
    buffer_deinit(&file->ranges);
    buffer_deinit(&file->members);
    buffer_deinit(&file->skeletons);
    tdestroy(file->qualified_names, free);
    elf_end(file->package);
}

// The row for an address. NULL if the unit has none, or has two that disagree.
static const struct row *only_row(const struct unit *unit, uint64_t address) {
    const struct row *found = NULL;
    FOR_HOLDERS (struct sequence, sequence, &unit->sequences, address) {
        const struct row *row = row_at(&unit->rows, sequence, address);
        if (found && (found->file != row->file || found->line != row->line))
            return NULL;
        found = row;
    }
    return found;
}

// Every unit that had a copy of a COMDAT function may claim the one that was kept, which is the
// first's.
static struct unit *unit_at(struct pm_elf *file, uint64_t address) {
    struct unit *first = NULL;
    FOR_HOLDERS (struct unit_range, part, &file->unit_ranges, address) {
        if (first && first <= (struct unit *)file->units.bytes + part->unit)
            continue;
        struct unit *unit = read_unit(file, part->unit);
        if (next_holder(&unit->sequences, sizeof(struct sequence), address, NULL))
            first = unit;
    }
    return first;
}

// One of gold's tombstones may fall on a symbol by chance, but will hardly end with it too.
static struct function *function_at(const struct pm_elf *file, const struct unit *unit,
                                    uint64_t address) {
    const struct symbol *symbol = symbol_at(&file->symbols, address);
    struct function *found = NULL;
    FOR_HOLDERS (struct function, function, &unit->functions, address) {
        if (symbol && function->range.start == symbol->start && function->range.end == symbol->end)
            return function;
        if (!found)
            found = function;
    }
    return found;
}

// Appends the inlined calls that hold the address, innermost first.
static void find_calls(struct pm_elf *file, const struct unit *unit, Dwarf_Die *parent,
                       uint64_t address, struct buffer *calls, int depth) {
    Dwarf_Die die;
    if (depth > DEEPEST || dwarf_child(parent, &die))
        return;
    do {
        int tag = dwarf_tag(&die);
        if (tag == DW_TAG_subprogram || !covers(file, unit, &die, address))
            continue;
        find_calls(file, unit, &die, address, calls, depth + 1);
        if (tag == DW_TAG_inlined_subroutine)
            buffer_add(calls, &die, sizeof die);
        return;
    } while (!dwarf_siblingof(&die, &die));
}

static bool add_dwarf_places(struct pm_elf *file, uint64_t address) {
    read_units(file);
    struct unit *unit = unit_at(file, address);
    const struct row *row = unit ? only_row(unit, address) : NULL;
    if (row && !unit->sources)
        unit->sources = sources_of(file, &unit->die);
    Dwarf_Files *sources = row ? unit->sources : NULL;
    if (!sources)
        return false;

    struct pm_place place = {.folder = text_of(&unit->die, DW_AT_comp_dir),
                             .file = dwarf_filesrc(sources, row->file, NULL, NULL),
                             .line = row->line};
    struct buffer calls = {0};
    struct function *function = function_at(file, unit, address);
    if (function)
        find_calls(file, unit, &function->die, address, &calls, 0);
    for (size_t i = 0; i < calls.size / sizeof(Dwarf_Die); i++) {
        Dwarf_Die *call = (Dwarf_Die *)calls.bytes + i;
        place.function = qualified_name_of(file, call);
        buffer_add(&file->places, &place, sizeof place);
        Dwarf_Word word;
        place.file = number_of(call, DW_AT_call_file, &word)
                         ? dwarf_filesrc(sources, word, NULL, NULL)
                         : NULL;
        place.line = number_of(call, DW_AT_call_line, &word) ? (uint32_t)word : 0;
    }
    place.function = NULL;
    buffer_add(&file->places, &place, sizeof place);
    bool is_whole = !calls.failed;
    buffer_deinit(&calls);
    return is_whole;
}

// Go's own table comes first. It is what the program's tracebacks show, and needs no unpacking.
size_t pm_elf_places(struct pm_elf *file, uint64_t address, const struct pm_place **places) {
    buffer_clear(&file->places);
    bool is_found = add_go_places(file, address) || add_dwarf_places(file, address);
    *places = (const struct pm_place *)file->places.bytes;
    return is_found && !file->places.failed ? file->places.size / sizeof **places : 0;
}

bool pm_elf_lacks_split_unit(struct pm_elf *file, uint64_t address) {
    const struct unit *unit = unit_at(file, address);
    return unit && unit->lacks_split;
}

size_t pm_elf_skeletons(struct pm_elf *file, const struct pm_skeleton **found) {
    read_units(file);
    struct unit *units = (struct unit *)file->units.bytes;
    buffer_clear(&file->skeletons);
    for (size_t i = 0; i < file->units.size / sizeof *units; i++) {
        Dwarf_Die *die = &units[i].die;
        const char *name = text_of(die, DW_AT_dwo_name);
        struct pm_skeleton skeleton = {split_id(die), text_of(die, DW_AT_comp_dir),
                                       name ? name : text_of(die, DW_AT_GNU_dwo_name)};
        if (skeleton.id)
            buffer_add(&file->skeletons, &skeleton, sizeof skeleton);
    }
    *found = (const struct pm_skeleton *)file->skeletons.bytes;
    return file->skeletons.size / sizeof **found;
}

// Names must not depend on DWARF so large that reading it might end the worker.
static bool has_modest_dwarf(struct pm_elf *file) {
    if (file->has_sought_dwarf)
        return true;
    GElf_Shdr section;
    bool has_any = section_named(file->debug, ".debug_info", &section) ||
                   section_named(file->elf, ".debug_info", &section);
    return has_any && section.sh_size < (section.sh_flags & SHF_COMPRESSED ? 64 << 20 : 512 << 20);
}

size_t pm_elf_static_functions(struct pm_elf *file, uint64_t start, uint64_t size,
                               const struct pm_symbol **found) {
    if (!has_modest_dwarf(file))
        return 0;
    read_units(file);
    buffer_clear(&file->found);
    FOR_HOLDERS (struct unit_range, part, &file->unit_ranges, start) {
        struct unit *unit = read_unit(file, part->unit);
        if (!next_holder(&unit->sequences, sizeof(struct sequence), start, NULL))
            continue;
        Dwarf_Die *whole = unit->split.dwarf ? &unit->split.die : &unit->die;
        FOR_HOLDERS (struct function, function, &unit->functions, start) {
            struct pm_symbol symbol = {.name = name_of(&function->die),
                                       .source = text_of(whole, DW_AT_name),
                                       .start = start,
                                       .size = size};
            bool is_there = function->range.start == start && function->range.end == start + size;
            if (is_there && symbol.name && !dwarf_hasattr_integrate(&function->die, DW_AT_external))
                buffer_add(&file->found, &symbol, sizeof symbol);
        }
    }
    *found = (const struct pm_symbol *)file->found.bytes;
    return file->found.size / sizeof **found;
}

static void read_all_sequences(struct pm_elf *file) {
    file->has_all_sequences = true;
    struct unit *units = (struct unit *)file->units.bytes;
    struct buffer rows = {0};
    for (size_t i = 0; i < file->units.size / sizeof *units; i++) {
        buffer_clear(&rows);
        read_line_table(file, &units[i].die, &file->all_sequences, &rows);
    }
    buffer_deinit(&rows);
    sort_ranges(&file->all_sequences, sizeof(struct sequence));
}

size_t pm_elf_line_sequences(struct pm_elf *file, uint64_t address) {
    if (!has_modest_dwarf(file))
        return 0;
    read_units(file);
    if (!file->has_all_sequences)
        read_all_sequences(file);
    size_t count = 0;
    FOR_HOLDERS (struct sequence, sequence, &file->all_sequences, address)
        count++;
    return count;
}
