// Finds the dynamic symbols as a loader does, by the program headers alone.
#include "elf/file.h"

// From an address to the end of its segment.
static Elf_Data *data_at(const struct pm_elf *file, uint64_t address, Elf_Type type) {
    const GElf_Phdr *segments = (const GElf_Phdr *)file->segments.bytes;
    size_t file_size = 0;
    size_t item = gelf_fsize(file->elf, type, 1, EV_CURRENT);
    elf_rawfile(file->elf, &file_size);
    for (size_t i = 0; item && i < file->segments.size / sizeof *segments; i++) {
        uint64_t into = address - segments[i].p_vaddr;
        uint64_t offset = segments[i].p_offset + into;
        if (into >= segments[i].p_filesz || offset >= file_size)
            continue;
        uint64_t size = segments[i].p_filesz - into;
        if (size > file_size - offset)
            size = file_size - offset;
        return elf_getdata_rawchunk(file->elf, (int64_t)offset, size - size % item, type);
    }
    return NULL;
}

// The table has no stated size, but the chain of the highest bucket ends with its last symbol.
static size_t count_by_gnu_hash(const struct pm_elf *file, const Elf_Data *hash) {
    const uint32_t *words = hash->d_buf;
    size_t size = hash->d_size / 4;
    size_t highest = 0;
    if (size < 4)
        return 0;
    size_t buckets = 4 + (size_t)words[2] * (gelf_getclass(file->elf) == ELFCLASS64 ? 2 : 1);
    size_t chains = buckets + words[0];
    size_t first = words[1];
    for (size_t i = buckets; i < chains && i < size; i++)
        if (words[i] > highest)
            highest = words[i];
    if (highest < first)
        return first;
    for (; chains + highest - first < size; highest++)
        if (words[chains + highest - first] & 1)
            return highest + 1;
    return 0;
}

static void add_table(struct pm_elf *file, Elf_Data *dynamic) {
    Elf_Data *table = NULL, *strings = NULL, *hash;
    size_t count = 0;
    GElf_Dyn entry;
    for (int i = 0; gelf_getdyn(dynamic, i, &entry) && entry.d_tag != DT_NULL; i++) {
        uint64_t address = entry.d_un.d_ptr;
        if (entry.d_tag == DT_SYMTAB)
            table = data_at(file, address, ELF_T_SYM);
        if (entry.d_tag == DT_STRTAB)
            strings = data_at(file, address, ELF_T_BYTE);
        if (entry.d_tag == DT_HASH && (hash = data_at(file, address, ELF_T_WORD)) &&
            hash->d_size >= 8)
            count = ((const uint32_t *)hash->d_buf)[1];
        if (entry.d_tag == DT_GNU_HASH && (hash = data_at(file, address, ELF_T_WORD)))
            count = count_by_gnu_hash(file, hash);
    }
    GElf_Sym sym;
    for (int i = 1; table && strings && (size_t)i < count && gelf_getsym(table, i, &sym); i++) {
        if (!sym.st_size || GELF_ST_TYPE(sym.st_info) == STT_NOTYPE ||
            sym.st_name >= strings->d_size)
            continue;
        const char *name = (const char *)strings->d_buf + sym.st_name;
        if (memchr(name, 0, strings->d_size - sym.st_name))
            add_symbol(file, &sym, (struct symbol){.name = name});
    }
}

void add_dynamic_symbols(struct pm_elf *file) {
    GElf_Phdr segment;
    Elf_Data *dynamic;
    for (int i = 0; gelf_getphdr(file->elf, i, &segment); i++)
        if (segment.p_type == PT_DYNAMIC && (dynamic = data_at(file, segment.p_vaddr, ELF_T_DYN)))
            add_table(file, dynamic);
}
