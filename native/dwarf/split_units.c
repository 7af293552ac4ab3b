// Finds the other half of a skeleton unit, in a .dwo file or a package (DWARF 5, section 7.3).
//
// libdw can do that only by opening paths, which the worker must not, and for packages only from
// 0.191 on. So it is shown the half as a file of its own, whose sections are the unit's shares.
//
// The files come as one ar archive. A .dwo file is named by the first 15 hex digits of its unit's
// id, and a package by zeros.
#include <dwarf.h>

#include "dwarf/units.h"

enum part { INFO, ABBREV, STR_OFFSETS, RNGLISTS, STR, PART_COUNT };

static const struct {
    const char *name;
    uint32_t column;  // its id in a package's index, or 0 if all units share it
} PARTS[PART_COUNT] = {
    [INFO] = {".debug_info.dwo", 1},
    [ABBREV] = {".debug_abbrev.dwo", 3},
    [STR_OFFSETS] = {".debug_str_offsets.dwo", 6},
    [RNGLISTS] = {".debug_rnglists.dwo", 8},
    [STR] = {".debug_str.dwo", 0},
};
#define NAME_ROOM 32

struct member {
    struct range id;  // from the number in its name to the next
    int64_t offset;
};

uint64_t split_id(Dwarf_Die *unit) {
    uint8_t kind;
    uint64_t id;
    bool is_read = !dwarf_cu_info(unit->cu, NULL, &kind, NULL, NULL, &id, NULL, NULL);
    if (is_read && (kind == DW_UT_skeleton || kind == DW_UT_split_compile))
        return id;
    // Before DWARF 5, libdw does not know a skeleton that has children.
    return number_of(unit, DW_AT_GNU_dwo_id, &id) ? id : 0;
}

static void list_members(struct pm_elf *file) {
    Elf *elf;
    for (Elf_Cmd command = ELF_C_READ_MMAP;
         elf_kind(file->splits) == ELF_K_AR && (elf = elf_begin(-1, command, file->splits));) {
        const Elf_Arhdr *header = elf_getarhdr(elf);
        struct member member = {.offset = elf_getaroff(elf)};
        member.id.start = header ? strtoull(header->ar_name, NULL, 16) : 0;
        member.id.end = member.id.start + 1;
        buffer_add(&file->members, &member, sizeof member);
        command = elf_next(elf);
        elf_end(elf);
    }
    sort_ranges(&file->members, sizeof(struct member));
}

static Elf *open_member(struct pm_elf *file, uint64_t id) {
    const struct member *member = next_holder(&file->members, sizeof *member, id >> 4, NULL);
    if (!member || !elf_rand(file->splits, (size_t)member->offset))
        return NULL;
    return elf_begin(-1, ELF_C_READ_MMAP, file->splits);
}

static uint64_t number_in(struct span bytes, uint64_t offset, size_t size) {
    uint64_t number;
    bytes = span_from(bytes, offset);
    take_number(&bytes, size, &number);
    return number;
}

// The row of a package's index that a unit has, counting from 1, or 0.
static uint64_t row_in(struct span index, uint64_t slots, uint64_t id) {
    for (uint64_t slot = 0; slot < slots; slot++)
        if (number_in(index, 16 + 8 * slot, 8) == id)
            return number_in(index, 16 + 8 * slots + 4 * slot, 4);
    return 0;
}

// Cuts each part down to a unit's share. Returns false if the package lacks the unit.
static bool take_shares(struct span index, uint64_t id, struct span parts[PART_COUNT]) {
    uint64_t columns = number_in(index, 4, 4);
    uint64_t units = number_in(index, 8, 4);
    uint64_t slots = number_in(index, 12, 4);
    uint64_t heads = 16 + 12 * slots;
    uint64_t row = heads < (uint64_t)(index.end - index.at) ? row_in(index, slots, id) : 0;
    if (!row || columns > 16)
        return false;
    for (uint64_t column = 0; column < columns; column++) {
        uint64_t offset = number_in(index, heads + 4 * (row * columns + column), 4);
        uint64_t size = number_in(index, heads + 4 * ((row + units) * columns + column), 4);
        for (enum part part = INFO; part < STR; part++) {
            struct span rest = span_from(parts[part], offset);
            if (number_in(index, heads + 4 * column, 4) == PARTS[part].column &&
                !take_span(&rest, size, &parts[part]))
                parts[part] = (struct span){0};
        }
    }
    return true;
}

static bool add_section(Elf *elf, size_t name, uint32_t type, struct span bytes) {
    Elf_Scn *scn = elf_newscn(elf);
    Elf_Data *data = elf_newdata(scn);
    if (!data)
        return false;
    data->d_buf = (void *)bytes.at;
    data->d_size = (size_t)(bytes.end - bytes.at);
    GElf_Shdr section = {.sh_name = (uint32_t)name, .sh_type = type, .sh_size = data->d_size};
    return gelf_update_shdr(scn, &section);
}

// Makes a file that has just these parts, without copying them.
static Elf *view_of(const struct pm_elf *file, const struct span parts[PART_COUNT]) {
    static char names[1 + PART_COUNT * NAME_ROOM];
    Elf *elf = elf_clone(file->elf, ELF_C_EMPTY);
    GElf_Ehdr header = {.e_type = ET_REL, .e_version = EV_CURRENT, .e_shstrndx = 1};
    memcpy(header.e_ident, file->header.e_ident, EI_NIDENT);
    struct span table = {(const uint8_t *)names, (const uint8_t *)names + sizeof names};
    bool is_made = gelf_newehdr(elf, gelf_getclass(file->elf)) && gelf_update_ehdr(elf, &header) &&
                   add_section(elf, 0, SHT_STRTAB, table);
    for (enum part part = INFO; part < PART_COUNT; part++) {
        size_t name = 1 + part * NAME_ROOM;
        strcpy(&names[name], PARTS[part].name);
        is_made = is_made && add_section(elf, name, SHT_PROGBITS, parts[part]);
    }
    if (!is_made)
        elf_end(elf);
    return is_made ? elf : NULL;
}

static bool find_unit(const struct pm_elf *file, const struct span parts[PART_COUNT], uint64_t id,
                      struct split_unit *split) {
    Elf *view = view_of(file, parts);
    Dwarf *dwarf = view ? dwarf_begin_elf(view, DWARF_C_READ, NULL) : NULL;
    for (Dwarf_CU *cu = NULL;
         dwarf && !dwarf_get_units(dwarf, cu, &cu, &split->version, NULL, &split->die, NULL);) {
        if (split->die.cu && split_id(&split->die) == id) {
            split->view = view;
            split->dwarf = dwarf;
            split->info = parts[INFO];
            split->range_lists = parts[RNGLISTS];
            return true;
        }
    }
    dwarf_end(dwarf);
    elf_end(view);
    return false;
}

static bool find_in(struct pm_elf *file, Elf *elf, uint64_t id, struct split_unit *split) {
    struct span parts[PART_COUNT];
    for (enum part part = INFO; part < PART_COUNT; part++)
        parts[part] = unpacked(file, debug_section(elf, PARTS[part].name, NULL));
    struct span index = unpacked(file, debug_section(elf, ".debug_cu_index", NULL));
    if (index.at)
        return take_shares(index, id, parts) && find_unit(file, parts, id, split);
    // Each type unit may have a section of its own, of the same name.
    for (Elf_Scn *scn = NULL; (scn = debug_section(elf, PARTS[INFO].name, scn));) {
        parts[INFO] = unpacked(file, scn);
        if (find_unit(file, parts, id, split))
            return true;
    }
    return false;
}

// The rest of one of the skeleton's sections, from where an attribute says that its share begins.
static struct span share_of(struct pm_elf *file, Dwarf_Die *skeleton, const char *section,
                            unsigned attribute) {
    Dwarf_Word base;
    struct span whole = unpacked(file, debug_section(dwarf_getelf(file->dwarf), section, NULL));
    return span_from(whole, number_of(skeleton, attribute, &base) ? base : 0);
}

bool open_split_unit(struct pm_elf *file, Dwarf_Die *skeleton, struct split_unit *split) {
    if (!file->has_listed_members) {
        file->has_listed_members = true;
        list_members(file);
        file->package = open_member(file, 0);
    }
    uint64_t id = split_id(skeleton);
    split->member = open_member(file, id);
    if (!find_in(file, split->member, id, split) && !find_in(file, file->package, id, split)) {
        close_split_unit(split);
        return false;
    }
    bool is_standard = split->version >= 5;
    split->addresses = share_of(file, skeleton, ".debug_addr",
                                is_standard ? DW_AT_addr_base : DW_AT_GNU_addr_base);
    if (!is_standard)
        split->range_lists = share_of(file, skeleton, ".debug_ranges", DW_AT_GNU_ranges_base);
    if (dwarf_lowpc(skeleton, &split->base))
        split->base = 0;
    return true;
}

void close_split_unit(struct split_unit *split) {
    dwarf_end(split->dwarf);
    elf_end(split->view);
    elf_end(split->member);
    *split = (struct split_unit){0};
}
