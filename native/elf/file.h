// One ELF file, with whatever else describes it. Used only in the unprivileged worker.
#pragma once

#include <elfutils/libdw.h>
#include <gelf.h>

#include "base/buffer.h"
#include "elf/api.h"
#include "unwind/rule.h"

// Where BOLT leaves the unwind table of the functions that it has not moved.
#define BOLT_FRAMES ".bolt.org.eh_frame"

// Addresses are those that the file states. An object file states none, and its offsets serve.
struct symbol {
    uint64_t start, end;
    uint64_t section_end;
    uint64_t reach;      // the highest end among this symbol and all before it
    const char *name;    // owned by libelf
    const char *source;  // the file that a local symbol is from, or NULL
    uint8_t binding;
    bool is_function;
    bool is_alias;  // an ifunc, which has its resolver's address, or a version from .symver
};

// The first member of each item of a table that is searched by address, in which items may overlap.
struct range {
    uint64_t start, end;
    uint64_t reach;  // as a symbol's
};

// Go's pclntab.
struct go_table {
    const uint8_t *bytes;  // NULL if the file has none
    uint64_t size, address;
    uint64_t texts_end;  // any string that begins before this ends within the table
    uint64_t text_start;
    uint64_t gofunc;  // the address that trees of inlined calls count from, or 0
};

struct pm_elf {
    Elf *elf, *debug, *shared_debug, *mini_debug;  // all but the first may be NULL
    Elf *splits, *package;  // likewise: an archive of split DWARF, and its .dwp file
    Elf *unbolted;          // likewise: the file, with BOLT_FRAMES for its unwind table
    struct buffer owned;    // pointers that are freed with it
    GElf_Ehdr header;
    struct buffer segments;   // GElf_Phdr, the loadable ones
    struct buffer symbols;    // sorted, one for each start
    struct buffer aliases;    // sorted: the other functions that have a symbol's start and size
    struct buffer stubs;      // symbols too: the PLT's entries, named by their targets
    struct buffer variables;  // likewise, but sorted only when one is first asked for
    bool has_local_functions, has_sorted_variables;

    struct buffer name_entries;  // a hash table of the functions, made when it is first needed
    uint32_t *name_chains;
    struct buffer found;  // the latest answer that is made of struct pm_symbol

    bool has_sought_dwarf, has_all_sequences, has_listed_members;
    Dwarf *dwarf, *shared_dwarf;
    struct buffer units, unit_ranges, code_sections, all_sequences;
    struct buffer members;                    // of `splits`
    void *qualified_names;                    // a tree for tsearch
    struct buffer places, skeletons, ranges;  // the latest answer of each kind

    bool has_sought_frames, has_sought_debug_frames, has_sought_fdes;
    struct buffer fdes;  // ranges
    // Go's .debug_frame says nothing of frame pointers or of changing stacks, and is not used.
    bool is_go;
    struct go_table go;
    Dwarf_CFI *frames, *unbolted_frames;
    Dwarf *frames_dwarf;
};

// A pc, as the file states it and as an offset into the file.
struct site {
    uint64_t address, offset;
    bool is_return;
};

static inline bool is_arm64(const struct pm_elf *file) {
    return file->header.e_machine == EM_AARCH64;
}

static inline size_t pointer_size(const struct pm_elf *file) {
    return file->header.e_ident[EI_CLASS] == ELFCLASS64 ? 8 : 4;
}

// Has memory freed with the file, and returns it.
static inline void *own(struct pm_elf *file, void *memory) {
    buffer_add(&file->owned, &memory, sizeof memory);
    return memory;
}

static inline bool is_plt(const char *section) {
    return !strncmp(section, ".plt", 4) || !strcmp(section, ".iplt");
}

// Returns the next section that has a header and a name.
static inline Elf_Scn *next_section(Elf *elf, Elf_Scn *scn, GElf_Shdr *header, const char **name) {
    size_t names;
    if (elf_getshdrstrndx(elf, &names))
        return NULL;
    while ((scn = elf_nextscn(elf, scn)))
        if (gelf_getshdr(scn, header) && (*name = elf_strptr(elf, names, header->sh_name)))
            break;
    return scn;
}

// Finds a section by name. Returns NULL if there is none with any content.
static inline Elf_Scn *section_named(Elf *elf, const char *sought, GElf_Shdr *header) {
    const char *name;
    Elf_Scn *scn = NULL;
    while ((scn = next_section(elf, scn, header, &name)))
        if (header->sh_type != SHT_NOBITS && !strcmp(name, sought))
            break;
    return scn;
}

static inline bool has_section(Elf *elf, const char *name) {
    GElf_Shdr header;
    return section_named(elf, name, &header);
}

// segments.c
// The file's bytes from an address on. Lowers `size` to what there is.
const uint8_t *bytes_from(const struct pm_elf *file, uint64_t address, uint64_t *size);
// Reads pointers as they are once relocated. Those that the file lacks are 0.
void read_pointers(const struct pm_elf *file, uint64_t address, uint64_t *to, size_t count);
// Appends the address of each pointer in writable data that has this value, up to a few dozen.
void find_pointers_to(const struct pm_elf *file, uint64_t target, struct buffer *addresses);

// fdes.c: the sorted ranges that the unwind table has entries for.
const struct buffer *fdes_of(struct pm_elf *file);

// symbols.c
const struct symbol *symbol_at(const struct buffer *symbols, uint64_t address);
// `known` has the name and what else the table's entry does not say. Its start is what values count
// from.
void add_symbol(struct pm_elf *file, const GElf_Sym *sym, struct symbol known);
// Adds the symbols of .symtab and .dynsym. Returns whether there was either.
bool add_symbol_tables(struct pm_elf *file, Elf *elf);
// Sorts the table. Other names for the same function go to `aliases`, unless that is NULL.
void keep_one_for_each_start(struct buffer *table, struct buffer *aliases);
// Makes a sorted table fit for symbol_at.
void drop_empty_symbols(struct buffer *table);
// Does both of those.
void index_symbols(struct buffer *table);

// extents.c: once the symbols are sorted, and there is one for each start. `is_whole` says that
// the file still has local symbols. A symbol that is not believed keeps its size of 0.
void guess_sizes(struct pm_elf *file, bool is_whole);

// ranges.c, for tables whose items begin with a struct range.
void sort_ranges(struct buffer *table, size_t item_size);
// Returns the next item of a sorted table that holds the address. `previous` is NULL for the first.
void *next_holder(const struct buffer *table, size_t item_size, uint64_t address,
                  const void *previous);
// Whether a range from DWARF lies in a section of code, and is no linker's tombstone.
bool is_live_code(const struct pm_elf *file, uint64_t start, uint64_t end);

#define FOR_HOLDERS(type, item, table, address) \
    for (type *item = NULL; (item = next_holder(table, sizeof *item, address, item));)

// dwarf/
void free_units(struct pm_elf *file);
// Opens a file's DWARF, however it is packed. Returns NULL if it has none, or is NULL.
Dwarf *begin_dwarf(struct pm_elf *file, Elf *elf);

// dynamic.c: for a file with no section headers.
void add_dynamic_symbols(struct pm_elf *file);
// plt.c: once the symbols are sorted.
void add_stubs(struct pm_elf *file);

// go/
void find_go_table(struct pm_elf *file);
// Names the functions that no symbol does, once those are sorted.
void add_go_symbols(struct pm_elf *file);
// Fills `places`, or returns false and leaves it empty.
bool add_go_places(struct pm_elf *file, uint64_t address);
bool from_go_table(const struct pm_elf *file, struct site site, struct rule *rule);

// heuristics.c
uint64_t bytes_at(const struct pm_elf *file, struct site site, int64_t distance, size_t size);
void add_load(struct rule *rule, unsigned target, unsigned base, int32_t offset);
void as_leaf(const struct pm_elf *file, int32_t pushed, struct rule *rule);
bool is_in_arm64_prologue(const struct pm_elf *file, struct site site);
bool for_sigreturn(const struct pm_elf *file, struct site site, struct rule *rule);
bool follows_x86_syscall(const struct pm_elf *file, struct site site);
bool is_at_arm64_landing_pad(const struct pm_elf *file, struct site site);
void for_bare_code(const struct pm_elf *file, struct site site, struct rule *rule);
void check_call(const struct pm_elf *file, struct site site, struct rule *rule);
