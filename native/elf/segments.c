// Reads a file by the addresses that it states, as it would be once it is loaded at those.
#include "elf/file.h"

#define MOST_POINTERS 64

// Going by the segment that holds this very byte suits every layout: PIE or prelinked, and lld's,
// whose segments share file pages and each have their own distance between offset and address.
bool pm_elf_address(const struct pm_elf *file, uint64_t offset, uint64_t *address) {
    const GElf_Phdr *segments = (const GElf_Phdr *)file->segments.bytes;
    for (size_t i = 0; i < file->segments.size / sizeof *segments; i++) {
        if (offset < segments[i].p_offset || offset - segments[i].p_offset >= segments[i].p_filesz)
            continue;
        *address = segments[i].p_vaddr + (offset - segments[i].p_offset);
        return true;
    }
    return false;
}

const uint8_t *bytes_from(const struct pm_elf *file, uint64_t address, uint64_t *size) {
    const GElf_Phdr *segments = (const GElf_Phdr *)file->segments.bytes;
    size_t file_size = 0;
    const uint8_t *bytes = (const uint8_t *)elf_rawfile(file->elf, &file_size);
    for (size_t i = 0; bytes && i < file->segments.size / sizeof *segments; i++) {
        uint64_t into = address - segments[i].p_vaddr;
        uint64_t offset = segments[i].p_offset + into;
        if (into >= segments[i].p_filesz || offset >= file_size)
            continue;
        if (*size > file_size - offset)
            *size = file_size - offset;
        return bytes + offset;
    }
    *size = 0;
    return NULL;
}

// lld leaves a pointer 0 in the file, and has its value only in a relative relocation.
struct relocations {
    Elf *elf;
    Elf_Scn *section;
    Elf_Data *data;
    int index;
};

static bool next_relative(struct relocations *all, GElf_Rela *entry) {
    for (;;) {
        while (all->data && gelf_getrela(all->data, all->index++, entry))
            if (!GELF_R_SYM(entry->r_info))
                return true;
        GElf_Shdr header;
        if (!(all->section = elf_nextscn(all->elf, all->section)))
            return false;
        bool is_loaded = gelf_getshdr(all->section, &header) && header.sh_type == SHT_RELA &&
                         header.sh_flags & SHF_ALLOC;
        all->data = is_loaded ? elf_getdata(all->section, NULL) : NULL;
        all->index = 0;
    }
}

void read_pointers(const struct pm_elf *file, uint64_t address, uint64_t *to, size_t count) {
    size_t width = pointer_size(file);
    uint64_t size = count * width;
    const uint8_t *bytes = bytes_from(file, address, &size);
    memset(to, 0, count * sizeof *to);
    for (size_t i = 0; i < size / width; i++)
        memcpy(&to[i], bytes + i * width, width);
    GElf_Rela entry;
    for (struct relocations all = {.elf = file->elf}; next_relative(&all, &entry);)
        if ((entry.r_offset - address) / width < count)
            to[(entry.r_offset - address) / width] = (uint64_t)entry.r_addend;
}

static void add_address(struct buffer *addresses, uint64_t address) {
    if (addresses->size < MOST_POINTERS * sizeof address)
        buffer_add_u64(addresses, address);
}

void find_pointers_to(const struct pm_elf *file, uint64_t target, struct buffer *addresses) {
    GElf_Rela entry;
    for (struct relocations all = {.elf = file->elf}; next_relative(&all, &entry);)
        if ((uint64_t)entry.r_addend == target)
            add_address(addresses, entry.r_offset);
    const GElf_Phdr *segments = (const GElf_Phdr *)file->segments.bytes;
    for (size_t i = 0; i < file->segments.size / sizeof *segments; i++) {
        uint64_t size = segments[i].p_flags & PF_W ? segments[i].p_filesz : 0;
        const uint8_t *bytes = bytes_from(file, segments[i].p_vaddr, &size);
        for (uint64_t at = 0; at < size; at++) {
            const uint8_t *found = memmem(bytes + at, size - at, &target, pointer_size(file));
            if (!found)
                break;
            at = (uint64_t)(found - bytes);
            add_address(addresses, segments[i].p_vaddr + at);
        }
    }
}
