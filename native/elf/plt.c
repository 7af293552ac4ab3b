// Names each PLT entry by the slot that it jumps through. Counting entries would be simpler, but
// their order and size vary with the linker, and with control-flow protection.
#include "elf/file.h"

struct slot {
    uint64_t address;
    const char *name;
};

struct jump {
    uint64_t slot;
    size_t size;  // of the entry; 0 if there is none here
};

static uint32_t word_at(const uint8_t *code) {
    uint32_t word;
    memcpy(&word, code, sizeof word);
    return word;
}

static struct jump decode_x86(const uint8_t *code, size_t room, uint64_t address, bool is_wide,
                              uint64_t got) {
    size_t at = room >= 16 && !memcmp(code, "\xf3\x0f\x1e", 3) ? 4 : 0;  // endbr
    // mold's entry puts its number in r11 or ecx, where others push it.
    if (room >= 16 && (is_wide ? !memcmp(&code[at], "\x41\xbb", 2) : code[at] == 0xb9))
        at += is_wide ? 6 : 5;
    // lld's retpoline loads the slot into r11. A lazy one then calls, and goes on with a push.
    if (room >= 16 && is_wide && !memcmp(code, "\x4c\x8b\x1d", 3))
        return (struct jump){address + 7 + (int32_t)word_at(&code[3]), code[7] == 0xe8 ? 32 : 16};
    bool is_long = at;
    at += room > at && code[at] == 0xf2;  // bnd
    if (room < at + 6 || code[at] != 0xff)
        return (struct jump){0};
    int32_t operand = (int32_t)word_at(&code[at + 2]);
    // A lazy entry goes on with a push.
    size_t size = is_long || (room > at + 6 && code[at + 6] == 0x68) ? 16 : 8;
    if (code[at + 1] == 0x25)
        return (struct jump){is_wide ? address + at + 6 + operand : (uint32_t)operand, size};
    return code[at + 1] == 0xa3 && !is_wide ? (struct jump){(uint32_t)(got + operand), size}
                                            : (struct jump){0};
}

// [bti c]; adrp x16; ldr x17, [x16, #n]; add x16; [autia1716]; br x17
static struct jump decode_arm64(const uint8_t *code, size_t room, uint64_t address) {
    size_t at = room >= 4 && word_at(code) == 0xd503245f ? 4 : 0;
    if (room < at + 16)
        return (struct jump){0};
    uint32_t adrp = word_at(&code[at]);
    uint32_t ldr = word_at(&code[at + 4]);
    if ((adrp & 0x9f00001f) != 0x90000010 || (ldr & 0xffc003ff) != 0xf9400211)
        return (struct jump){0};
    int64_t pages = (int32_t)((adrp >> 5 << 2 | (adrp >> 29 & 3)) << 11) >> 11;
    uint64_t slot =
        ((address + at) & ~0xfffull) + (uint64_t)(pages * 4096) + (ldr >> 10 & 0xfff) * 8;
    return (struct jump){slot, at + (word_at(&code[at + 12]) == 0xd503219f ? 20 : 16)};
}

static int compare_slots(const void *left, const void *right) {
    uint64_t a = ((const struct slot *)left)->address;
    uint64_t b = ((const struct slot *)right)->address;
    return (a > b) - (a < b);
}

static bool get_relocation(Elf_Data *data, int index, GElf_Rela *to) {
    GElf_Rel plain;
    if (data->d_type == ELF_T_RELA)
        return gelf_getrela(data, index, to);
    if (!gelf_getrel(data, index, &plain))
        return false;
    *to = (GElf_Rela){plain.r_offset, plain.r_info, 0};
    return true;
}

static void add_slots(const struct pm_elf *file, Elf_Scn *scn, const GElf_Shdr *section,
                      struct buffer *slots) {
    Elf_Scn *table = elf_getscn(file->elf, section->sh_link);
    Elf_Data *data = elf_getdata(scn, NULL);
    Elf_Data *symbols = elf_getdata(table, NULL);
    uint64_t indirect =
        file->header.e_machine == EM_AARCH64 ? R_AARCH64_IRELATIVE : R_X86_64_IRELATIVE;
    GElf_Shdr table_header;
    GElf_Rela entry;
    GElf_Sym sym;
    for (int i = 0; data && get_relocation(data, i, &entry); i++) {
        struct slot slot = {entry.r_offset, NULL};
        if (GELF_R_TYPE(entry.r_info) == indirect) {  // the addend is the function that picks one
            const struct symbol *picker = symbol_at(&file->symbols, (uint64_t)entry.r_addend);
            if (picker && picker->start == (uint64_t)entry.r_addend)
                slot.name = picker->name;
        } else if (GELF_R_SYM(entry.r_info) && gelf_getshdr(table, &table_header) &&
                   gelf_getsym(symbols, (int)GELF_R_SYM(entry.r_info), &sym)) {
            slot.name = elf_strptr(file->elf, table_header.sh_link, sym.st_name);
        }
        if (slot.name && *slot.name)
            buffer_add(slots, &slot, sizeof slot);
    }
}

static void add_entries(struct pm_elf *file, Elf_Scn *scn, uint64_t start,
                        const struct buffer *slots, uint64_t got) {
    Elf_Data *data = elf_getdata(scn, NULL);
    int machine = file->header.e_machine;
    for (size_t at = 0; data && data->d_buf && at < data->d_size;) {
        const uint8_t *code = (const uint8_t *)data->d_buf + at;
        struct jump jump = machine == EM_AARCH64 ? decode_arm64(code, data->d_size - at, start + at)
                                                 : decode_x86(code, data->d_size - at, start + at,
                                                              machine == EM_X86_64, got);
        const struct slot *slot = bsearch(&(struct slot){.address = jump.slot}, slots->bytes,
                                          slots->size / sizeof *slot, sizeof *slot, compare_slots);
        if (jump.size && slot) {
            struct symbol stub = {
                .start = start + at, .end = start + at + jump.size, .name = slot->name};
            buffer_add(&file->stubs, &stub, sizeof stub);
        }
        size_t alignment = machine == EM_AARCH64 ? 4 : 8;
        at += jump.size ? jump.size : alignment;
    }
}

// Tells by the first entry, since a stripped file may have no .comment: endbr32; push ecx.
static bool is_from_mold(const struct pm_elf *file) {
    GElf_Shdr section;
    Elf_Data *data = elf_getdata(section_named(file->elf, ".plt", &section), NULL);
    return data && data->d_buf && data->d_size >= 5 &&
           !memcmp(data->d_buf, "\xf3\x0f\x1e\xfb\x51", 5);
}

void add_stubs(struct pm_elf *file) {
    int machine = file->header.e_machine;
    if (machine != EM_X86_64 && machine != EM_386 && machine != EM_AARCH64)
        return;
    struct buffer slots = {0};
    uint64_t got = 0;  // what ebx points to
    const char *got_name = is_from_mold(file) ? ".got" : ".got.plt";
    GElf_Shdr section;
    const char *name;
    for (Elf_Scn *scn = NULL; (scn = next_section(file->elf, scn, &section, &name));) {
        if (!strcmp(name, got_name) || (!got && !strcmp(name, ".got")))
            got = section.sh_addr;
        if ((section.sh_type == SHT_RELA || section.sh_type == SHT_REL) &&
            (section.sh_flags & SHF_ALLOC))
            add_slots(file, scn, &section, &slots);
    }
    if (slots.size)
        qsort(slots.bytes, slots.size / sizeof(struct slot), sizeof(struct slot), compare_slots);
    for (Elf_Scn *scn = NULL; slots.size && (scn = next_section(file->elf, scn, &section, &name));)
        if (is_plt(name))
            add_entries(file, scn, section.sh_addr, &slots, got);
    buffer_deinit(&slots);
}
