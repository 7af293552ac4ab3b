// Names file offsets from an ELF file's own symbol tables. Runs only in the unprivileged worker.
#include <gelf.h>
#include <libiberty/demangle.h>

#include "buffer.h"
#include "perfmapd.h"

struct symbol {
    uint64_t start, end;
    uint64_t section_end;
    uint64_t reach;    // the highest end among this symbol and all before it
    const char *name;  // owned by libelf
    uint8_t binding;
    bool is_function;
};

struct pm_elf {
    Elf *elf;
    struct buffer segments;  // GElf_Phdr, the loadable ones
    struct buffer symbols;   // sorted, one for each start
    bool has_local_functions;
    char *latest_name;
};

static void add_symbols(struct pm_elf *file, Elf_Scn *table, size_t strings, bool thumb) {
    Elf_Data *data = elf_getdata(table, NULL);
    GElf_Sym sym;
    for (int i = 1; data && gelf_getsym(data, i, &sym); i++) {
        int type = GELF_ST_TYPE(sym.st_info), binding = GELF_ST_BIND(sym.st_info);
        bool is_function = type == STT_FUNC || type == STT_GNU_IFUNC;
        if (!is_function && type != STT_NOTYPE) continue;
        if (sym.st_shndx == SHN_UNDEF || sym.st_shndx >= SHN_LORESERVE) continue;
        GElf_Shdr section;
        if (!gelf_getshdr(elf_getscn(file->elf, sym.st_shndx), &section)) continue;
        if (!(section.sh_flags & SHF_EXECINSTR)) continue;
        const char *name = elf_strptr(file->elf, strings, sym.st_name);
        // Arm's $x and $d, and an assembler's .L labels, mark places and name nothing.
        if (!name || !*name || (!is_function && (*name == '$' || !strncmp(name, ".L", 2)))) continue;
        uint64_t start = thumb && is_function ? sym.st_value & ~1ull : sym.st_value;
        struct symbol symbol = {
            .start = start, .end = start + sym.st_size, .section_end = section.sh_addr + section.sh_size,
            .name = name, .binding = (uint8_t)binding, .is_function = is_function,
        };
        buffer_add(&file->symbols, &symbol, sizeof symbol);
        file->has_local_functions |= is_function && binding == STB_LOCAL;
    }
}

#define PREFER(a, b) \
    if ((a) != (b)) return (a) > (b) ? -1 : 1

// By address, and among aliases the one that perf would show first.
static int compare_symbols(const void *left, const void *right) {
    const struct symbol *a = left, *b = right;
    PREFER(b->start, a->start);
    PREFER(a->end > a->start, b->end > b->start);
    PREFER(a->is_function, b->is_function);
    PREFER(a->binding != STB_WEAK, b->binding != STB_WEAK);
    PREFER(a->binding == STB_GLOBAL, b->binding == STB_GLOBAL);
    PREFER(strspn(b->name, "_"), strspn(a->name, "_"));
    PREFER(strlen(a->name), strlen(b->name));
    return strcmp(a->name, b->name);
}

// A symbol with no size is hand-written code, and runs up to the next symbol. That holds only if
// the table is whole: with local functions stripped, it would lend its name to them.
static void settle_ranges(struct pm_elf *file) {
    struct symbol *symbols = (struct symbol *)file->symbols.bytes;
    size_t count = pm_elf_symbol_count(file), kept = 0;
    if (!count) return;
    qsort(symbols, count, sizeof *symbols, compare_symbols);
    uint64_t reach = 0;
    for (size_t i = 0, next; i < count; i = next) {
        struct symbol symbol = symbols[i];
        for (next = i + 1; next < count && symbols[next].start == symbol.start;) next++;
        if (symbol.end == symbol.start && symbol.start >= reach && file->has_local_functions) {
            bool followed = next < count && symbols[next].start < symbol.section_end;
            symbol.end = followed ? symbols[next].start : symbol.section_end;
        }
        if (symbol.end <= symbol.start) continue;
        symbol.reach = reach = symbol.end > reach ? symbol.end : reach;
        symbols[kept++] = symbol;
    }
    file->symbols.size = kept * sizeof *symbols;
}

static bool read_file(struct pm_elf *file) {
    GElf_Ehdr header;
    size_t segment_count;
    if (!gelf_getehdr(file->elf, &header) || elf_getphdrnum(file->elf, &segment_count)) return false;
    GElf_Phdr segment;
    for (size_t i = 0; i < segment_count && gelf_getphdr(file->elf, (int)i, &segment); i++)
        if (segment.p_type == PT_LOAD) buffer_add(&file->segments, &segment, sizeof segment);
    GElf_Shdr section;
    for (Elf_Scn *scn = NULL; (scn = elf_nextscn(file->elf, scn));)
        if (gelf_getshdr(scn, &section) && (section.sh_type == SHT_SYMTAB || section.sh_type == SHT_DYNSYM))
            add_symbols(file, scn, section.sh_link, header.e_machine == EM_ARM);
    settle_ranges(file);
    return file->segments.size && !file->segments.failed && !file->symbols.failed;
}

struct pm_elf *pm_elf_open(int fd) {
    elf_version(EV_CURRENT);
    struct pm_elf *file = calloc(1, sizeof *file);
    if (file && (file->elf = elf_begin(fd, ELF_C_READ_MMAP, NULL)) && read_file(file)) {
        elf_cntl(file->elf, ELF_C_FDDONE);
        return file;
    }
    pm_elf_free(file);
    return NULL;
}

void pm_elf_free(struct pm_elf *file) {
    if (!file) return;
    elf_end(file->elf);
    buffer_deinit(&file->segments);
    buffer_deinit(&file->symbols);
    free(file->latest_name);
    free(file);
}

size_t pm_elf_symbol_count(const struct pm_elf *file) { return file->symbols.size / sizeof(struct symbol); }

// Going by the segment that holds this very byte suits every layout: PIE or prelinked, and lld's,
// whose segments share file pages and each have their own distance between offset and address.
static bool stated_address(const struct pm_elf *file, uint64_t offset, uint64_t *address) {
    const GElf_Phdr *segments = (const GElf_Phdr *)file->segments.bytes;
    for (size_t i = 0; i < file->segments.size / sizeof *segments; i++) {
        if (offset < segments[i].p_offset || offset - segments[i].p_offset >= segments[i].p_filesz) continue;
        *address = segments[i].p_vaddr + (offset - segments[i].p_offset);
        return true;
    }
    return false;
}

// The innermost symbol that holds the address.
static const struct symbol *symbol_at(const struct pm_elf *file, uint64_t address) {
    const struct symbol *symbols = (const struct symbol *)file->symbols.bytes;
    size_t low = 0, high = pm_elf_symbol_count(file);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (symbols[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    while (low-- && symbols[low].reach > address)
        if (symbols[low].end > address) return &symbols[low];
    return NULL;
}

const char *pm_elf_name(struct pm_elf *file, uint64_t offset) {
    uint64_t address;
    const struct symbol *symbol = stated_address(file, offset, &address) ? symbol_at(file, address) : NULL;
    if (!symbol) return NULL;
    free(file->latest_name);
    file->latest_name = strndup(symbol->name, strcspn(symbol->name, "@"));  // less any version
    char *demangled = file->latest_name ? cplus_demangle(file->latest_name, DMGL_AUTO) : NULL;
    if (demangled) {
        free(file->latest_name);
        file->latest_name = demangled;
    }
    return file->latest_name;
}
