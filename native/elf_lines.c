// Source files, lines and inlined calls, from DWARF.
#include <dwarf.h>

#include "elf_file.h"

#define DEEPEST 256

struct unit {
    Dwarf_Addr start, end;
    Dwarf_Die die;
};

static int compare_units(const void *left, const void *right) {
    Dwarf_Addr a = ((const struct unit *)left)->start, b = ((const struct unit *)right)->start;
    return (a > b) - (a < b);
}

static int compare_address(const void *address, const void *found) {
    const struct unit *unit = found;
    return *(const uint64_t *)address < unit->start ? -1 : *(const uint64_t *)address >= unit->end;
}

// dwarf_addrdie needs .debug_aranges, which clang and Go leave out.
static void read_units(struct pm_elf *file) {
    file->has_sought_dwarf = true;
    if (file->header.e_type == ET_REL) return;  // its DWARF has yet to be relocated
    if (file->debug) file->dwarf = dwarf_begin_elf(file->debug, DWARF_C_READ, NULL);
    if (!file->dwarf && !(file->dwarf = dwarf_begin_elf(file->elf, DWARF_C_READ, NULL))) return;
    if (file->shared_debug && (file->shared_dwarf = dwarf_begin_elf(file->shared_debug, DWARF_C_READ, NULL)))
        dwarf_setalt(file->dwarf, file->shared_dwarf);
    struct unit unit;
    Dwarf_Addr base;
    for (Dwarf_CU *cu = NULL; !dwarf_get_units(file->dwarf, cu, &cu, NULL, NULL, &unit.die, NULL);)
        for (ptrdiff_t next = 0; (next = dwarf_ranges(&unit.die, next, &base, &unit.start, &unit.end)) > 0;)
            if (unit.start > 1 && unit.start < unit.end)  // the linker puts what it discards at 0 or 1
                buffer_add(&file->units, &unit, sizeof unit);
    if (file->units.size) qsort(file->units.bytes, file->units.size / sizeof unit, sizeof unit, compare_units);
}

// Appends the inlined calls that hold the address, innermost first. Returns whether anything does.
static bool find_calls(Dwarf_Die *parent, uint64_t address, struct buffer *calls, int depth) {
    Dwarf_Die die;
    if (depth > DEEPEST || dwarf_child(parent, &die)) return false;
    do {
        int tag = dwarf_tag(&die);
        if (dwarf_haspc(&die, address) > 0) {
            find_calls(&die, address, calls, depth + 1);
            if (tag == DW_TAG_inlined_subroutine) buffer_add(calls, &die, sizeof die);
            return true;
        }
        bool may_hold_functions = tag == DW_TAG_namespace || tag == DW_TAG_module || tag == DW_TAG_class_type ||
                                  tag == DW_TAG_structure_type || tag == DW_TAG_subprogram;
        if (may_hold_functions && find_calls(&die, address, calls, depth + 1)) return true;
    } while (!dwarf_siblingof(&die, &die));
    return false;
}

static const char *text_of(Dwarf_Die *die, unsigned name) {
    Dwarf_Attribute attribute;
    return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

static bool number_of(Dwarf_Die *die, unsigned name, Dwarf_Word *number) {
    Dwarf_Attribute attribute;
    return !dwarf_formudata(dwarf_attr(die, name, &attribute), number);
}

size_t pm_elf_places(struct pm_elf *file, uint64_t offset, const struct pm_place **places) {
    if (!file->has_sought_dwarf) read_units(file);
    uint64_t address;
    if (!file->units.size || !stated_address(file, offset, &address)) return 0;
    struct unit *unit =
        bsearch(&address, file->units.bytes, file->units.size / sizeof *unit, sizeof *unit, compare_address);
    Dwarf_Line *line = unit ? dwarf_getsrc_die(&unit->die, address) : NULL;
    Dwarf_Files *sources;
    int number;
    if (!line || dwarf_lineno(line, &number) || dwarf_getsrcfiles(&unit->die, &sources, NULL)) return 0;

    struct pm_place place = {
        .folder = text_of(&unit->die, DW_AT_comp_dir), .file = dwarf_linesrc(line, NULL, NULL), .line = (uint32_t)number};
    struct buffer calls = {0};
    find_calls(&unit->die, address, &calls, 0);
    buffer_clear(&file->places);
    for (size_t i = 0; i < calls.size / sizeof(Dwarf_Die); i++) {
        Dwarf_Die *call = (Dwarf_Die *)calls.bytes + i;
        if (!(place.function = text_of(call, DW_AT_linkage_name))) place.function = text_of(call, DW_AT_name);
        buffer_add(&file->places, &place, sizeof place);
        Dwarf_Word word;
        place.file = number_of(call, DW_AT_call_file, &word) ? dwarf_filesrc(sources, word, NULL, NULL) : NULL;
        place.line = number_of(call, DW_AT_call_line, &word) ? (uint32_t)word : 0;
    }
    place.function = NULL;
    buffer_add(&file->places, &place, sizeof place);
    bool is_whole = !calls.failed && !file->places.failed;
    buffer_deinit(&calls);
    *places = (const struct pm_place *)file->places.bytes;
    return is_whole ? file->places.size / sizeof place : 0;
}
