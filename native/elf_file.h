// One ELF file, with whatever else describes it. Used only in the unprivileged worker.
#pragma once

#include <elfutils/libdw.h>
#include <gelf.h>

#include "buffer.h"
#include "perfmapd.h"

// Addresses are those that the file states. An object file states none, and its offsets serve.
struct symbol {
    uint64_t start, end;
    uint64_t section_end;
    uint64_t reach;    // the highest end among this symbol and all before it
    const char *name;  // owned by libelf
    uint8_t binding;
    bool is_function;
};

struct pm_elf {
    Elf *elf, *debug, *shared_debug, *mini_debug;  // all but the first may be NULL
    GElf_Ehdr header;
    struct buffer segments;  // GElf_Phdr, the loadable ones
    struct buffer symbols;   // sorted, one for each start
    struct buffer stubs;     // symbols too: the PLT's entries, named by their targets
    struct buffer variables;  // likewise, but sorted only when one is first asked for
    bool has_local_functions, has_sorted_variables;

    bool has_sought_dwarf;
    Dwarf *dwarf, *shared_dwarf;
    struct buffer units;   // the address ranges of the compilation units
    struct buffer places;  // the latest answer of pm_elf_places
};

// elf_symbols.c
bool stated_address(const struct pm_elf *file, uint64_t offset, uint64_t *address);
const struct symbol *symbol_at(const struct buffer *symbols, uint64_t address);
void add_symbol(struct pm_elf *file, const GElf_Sym *sym, const char *name, uint64_t base, uint64_t section_end);

// elf_dynamic.c: for a file with no section headers.
void add_dynamic_symbols(struct pm_elf *file);
// elf_plt.c: once the symbols are sorted.
void add_stubs(struct pm_elf *file);
