// Names code and variables from the symbol tables of an ELF file and of its debug files.
#include "elf/file.h"

#define VERSYM_HIDDEN 0x8000

void add_symbol(struct pm_elf *file, const GElf_Sym *sym, struct symbol known) {
    const char *name = known.name;
    int type = GELF_ST_TYPE(sym->st_info);
    int binding = GELF_ST_BIND(sym->st_info);
    bool is_function = type == STT_FUNC || type == STT_GNU_IFUNC;
    bool is_variable = type == STT_OBJECT;
    if (!is_function && !is_variable && type != STT_NOTYPE)
        return;
    if (sym->st_shndx == SHN_UNDEF || sym->st_shndx >= SHN_LORESERVE)
        return;
    // Arm's $x and $d, and an assembler's .L labels, mark places and name nothing.
    if (!name || !*name || (!is_function && (*name == '$' || !strncmp(name, ".L", 2))))
        return;
    bool is_thumb = file->header.e_machine == EM_ARM && is_function;
    uint64_t start = known.start + (is_thumb ? sym->st_value & ~1ull : sym->st_value);
    struct symbol symbol = {
        .start = start,
        .end = start + sym->st_size,
        .section_end = known.section_end,
        .name = name,
        .source = known.source,
        .binding = (uint8_t)binding,
        .is_function = is_function,
        .is_alias = known.is_alias || type == STT_GNU_IFUNC,
    };
    buffer_add(is_variable ? &file->variables : &file->symbols, &symbol, sizeof symbol);
    file->has_local_functions |= is_function && binding == STB_LOCAL;
}

// The source file that an STT_FILE symbol names, if it is that of the local symbols after it. A
// linker may put the symbols that it has made local after the last one, which is the C runtime's.
static const char *source_named(const char *name) {
    return name && *name && strcmp(name, "crtstuff.c") && strcmp(name, "<artificial>") &&
                   strcmp(name, "ld-temp.o")
               ? name
               : NULL;
}

static void add_table(struct pm_elf *file, Elf *elf, Elf_Scn *table, size_t strings) {
    Elf_Data *data = elf_getdata(table, NULL);
    bool is_object = file->header.e_type == ET_REL;  // its values count from their sections
    GElf_Sym sym;
    GElf_Shdr section = {0};
    const char *source = NULL;
    GElf_Shdr header;
    Elf_Scn *versions = section_named(elf, ".gnu.version", &header);
    Elf_Data *version_data =
        versions && header.sh_link == elf_ndxscn(table) ? elf_getdata(versions, NULL) : NULL;
    for (int i = 1, section_index = -1; data && gelf_getsym(data, i, &sym); i++) {
        if (GELF_ST_TYPE(sym.st_info) == STT_FILE)
            source = source_named(elf_strptr(elf, strings, sym.st_name));
        uint64_t needed = GELF_ST_TYPE(sym.st_info) == STT_OBJECT ? SHF_ALLOC : SHF_EXECINSTR;
        if (sym.st_shndx != section_index && !gelf_getshdr(elf_getscn(elf, sym.st_shndx), &section))
            section.sh_flags = 0;
        section_index = sym.st_shndx;
        if (!(section.sh_flags & needed))
            continue;
        if (is_object && sym.st_value >= section.sh_size)
            continue;
        uint64_t start = is_object ? section.sh_offset : section.sh_addr;
        bool is_static = GELF_ST_BIND(sym.st_info) == STB_LOCAL &&
                         GELF_ST_VISIBILITY(sym.st_other) == STV_DEFAULT;
        GElf_Versym version;
        struct symbol known = {
            .start = is_object ? start : 0,
            .section_end = start + section.sh_size,
            .name = elf_strptr(elf, strings, sym.st_name),
            .source = is_static ? source : NULL,
            .is_alias = gelf_getversym(version_data, i, &version) && (version & VERSYM_HIDDEN),
        };
        add_symbol(file, &sym, known);
    }
}

bool add_symbol_tables(struct pm_elf *file, Elf *elf) {
    bool has_any = false;
    GElf_Shdr section;
    for (Elf_Scn *scn = NULL; (scn = elf_nextscn(elf, scn));) {
        if (!gelf_getshdr(scn, &section) ||
            (section.sh_type != SHT_SYMTAB && section.sh_type != SHT_DYNSYM))
            continue;
        add_table(file, elf, scn, section.sh_link);
        has_any = true;
    }
    return has_any;
}

#define PREFER(a, b) \
    if ((a) != (b))  \
    return (a) > (b) ? -1 : 1

// Orders by address, and puts first the alias that perf would show.
static int compare_symbols(const void *left, const void *right) {
    const struct symbol *a = left;
    const struct symbol *b = right;
    PREFER(b->start, a->start);
    PREFER(a->end > a->start, b->end > b->start);
    PREFER(a->is_function, b->is_function);
    PREFER(a->binding != STB_WEAK, b->binding != STB_WEAK);
    PREFER(a->binding == STB_GLOBAL, b->binding == STB_GLOBAL);
    PREFER(strspn(b->name, "_"), strspn(a->name, "_"));
    PREFER(strlen(a->name), strlen(b->name));
    int order = strcmp(a->name, b->name);
    if (order)
        return order;
    PREFER(a->is_alias, b->is_alias);
    return strcmp(a->source ? a->source : "", b->source ? b->source : "");
}

// qsort alone would take most of the time that a large file does. So this sorts by one byte of the
// address at a time, from the top, and in place.
static void sort_symbols(struct symbol *symbols, size_t count) {
    uint64_t differing = 0;
    for (size_t i = 1; i < count; i++)
        differing |= symbols[i].start ^ symbols[0].start;
    if (count < 32 || !differing) {
        qsort(symbols, count, sizeof *symbols, compare_symbols);
        return;
    }
    int shift = differing >> 8 ? 56 - __builtin_clzll(differing) : 0;
    size_t next[256] = {0};
    size_t ends[256];
    for (size_t i = 0; i < count; i++)
        next[symbols[i].start >> shift & 255]++;
    for (size_t bin = 0, at = 0; bin < 256; at = ends[bin++]) {
        ends[bin] = at + next[bin];
        next[bin] = at;
    }
    for (size_t bin = 0, start = 0; bin < 256; start = ends[bin++]) {
        while (next[bin] < ends[bin]) {
            size_t from = next[bin];
            size_t to = next[symbols[from].start >> shift & 255]++;
            struct symbol symbol = symbols[from];
            symbols[from] = symbols[to];
            symbols[to] = symbol;
        }
        if (ends[bin] - start > 1)
            sort_symbols(symbols + start, ends[bin] - start);
    }
}

void keep_one_for_each_start(struct buffer *table, struct buffer *aliases) {
    struct symbol *symbols = (struct symbol *)table->bytes;
    size_t count = table->size / sizeof *symbols;
    size_t kept = 0;
    if (!count)
        return;
    sort_symbols(symbols, count);
    for (size_t i = 0, next; i < count; i = next) {
        for (next = i + 1; next < count && symbols[next].start == symbols[i].start; next++) {
            const struct symbol *other = &symbols[next];
            bool is_alike =
                other->is_function && other->end == symbols[i].end && other->end > other->start;
            if (aliases && is_alike && compare_symbols(other, other - 1))
                buffer_add(aliases, other, sizeof *other);
        }
        symbols[kept++] = symbols[i];
    }
    table->size = kept * sizeof *symbols;
}

void drop_empty_symbols(struct buffer *table) {
    struct symbol *symbols = (struct symbol *)table->bytes;
    size_t kept = 0;
    uint64_t reach = 0;
    for (size_t i = 0; i < table->size / sizeof *symbols; i++) {
        struct symbol symbol = symbols[i];
        if (symbol.end <= symbol.start)
            continue;
        if (symbol.end > reach)
            reach = symbol.end;
        symbol.reach = reach;
        symbols[kept++] = symbol;
    }
    table->size = kept * sizeof *symbols;
}

void index_symbols(struct buffer *table) {
    keep_one_for_each_start(table, NULL);
    drop_empty_symbols(table);
}

size_t pm_elf_symbol_count(const struct pm_elf *file) {
    return file->symbols.size / sizeof(struct symbol);
}

// The innermost symbol that holds the address.
const struct symbol *symbol_at(const struct buffer *table, uint64_t address) {
    const struct symbol *symbols = (const struct symbol *)table->bytes;
    size_t low = 0;
    size_t high = table->size / sizeof *symbols;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (symbols[middle].start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    while (low-- && symbols[low].reach > address)
        if (symbols[low].end > address)
            return &symbols[low];
    return NULL;
}

static bool comment_has(Elf *elf, const char *word) {
    GElf_Shdr section;
    Elf_Data *data = elf_getdata(section_named(elf, ".comment", &section), NULL);
    return data && data->d_buf && memmem(data->d_buf, data->d_size, word, strlen(word));
}

// A stripped file may have no .comment, but only lld and mold put the unwind table before the code.
enum pm_folding pm_elf_folding(const struct pm_elf *file) {
    if (has_section(file->elf, ".note.gnu.gold-version"))
        return PM_FOLDS_AND_DROPS_STATICS;
    GElf_Shdr text, frames;
    bool is_table_first = section_named(file->elf, ".text", &text) &&
                          section_named(file->elf, ".eh_frame", &frames) &&
                          frames.sh_addr < text.sh_addr;
    bool is_named = comment_has(file->elf, "LLD") || comment_has(file->elf, "mold") ||
                    comment_has(file->elf, "rustc");
    return is_table_first || is_named || has_section(file->elf, ".note.bolt_info")
               ? PM_FOLDS_ANY
               : PM_FOLDS_STATICS;
}

const char *pm_elf_variable(struct pm_elf *file, uint64_t address) {
    if (!file->has_sorted_variables)
        index_symbols(&file->variables);
    file->has_sorted_variables = true;
    const struct symbol *symbol = symbol_at(&file->variables, address);
    return symbol ? symbol->name : NULL;
}
