// What Python calls in elf/: symbols, source lines and unwind rules from ELF files.
//
// This folder, dwarf/ and go/ parse files that any user may have written. They are a second
// extension module, perfmapd._elf, which only the unprivileged ELF worker loads.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct pm_elf;

// What else describes a file. Any descriptor may be -1.
struct pm_debug_files {
    int own_fd;
    int shared_fd;  // from dwz
    int splits_fd;  // an archive of .dwo and .dwp files, as dwarf/split_units.c describes
    char *mini;     // .gnu_debugdata, unpacked. It must outlive the file
    size_t mini_size;
};

// Opens a file. Returns NULL if it is no ELF executable, library or object file.
struct pm_elf *pm_elf_open(int fd, struct pm_debug_files debug);
void pm_elf_free(struct pm_elf *elf);
size_t pm_elf_symbol_count(const struct pm_elf *elf);
// Turns a file offset into the address that the file states for it. False if it states none.
bool pm_elf_address(const struct pm_elf *elf, uint64_t offset, uint64_t *address);
// Finds where the function that holds an address begins, by the unwind table.
bool pm_elf_function_start(struct pm_elf *elf, uint64_t address, uint64_t *start);

// A function, or a PLT entry with the name of its target. `source` is a static function's file, or
// NULL.
struct pm_symbol {
    const char *name, *source;
    uint64_t start, size;
    uint8_t binding;
    bool is_alias, is_stub;
};

// Each of the next three returns a count. What it has found lasts until any of them is called
// again. The symbols of the code at an address, with the one that perf would show first.
size_t pm_elf_symbols_at(struct pm_elf *elf, uint64_t address, const struct pm_symbol **found);
// The symbols whose names read as this one does when demangled, and any others with the same hash.
size_t pm_elf_namesakes(struct pm_elf *elf, const char *name, const struct pm_symbol **found);
// The static functions that DWARF puts in just this range.
size_t pm_elf_static_functions(struct pm_elf *elf, uint64_t start, uint64_t size,
                               const struct pm_symbol **found);
// How many sequences of the line tables hold an address. Linkers leave one for each function they
// fold.
size_t pm_elf_line_sequences(struct pm_elf *elf, uint64_t address);

// Which identical functions the tools that made a file can fold into one. GNU ld folds none, but
// gcc does.
enum pm_folding { PM_FOLDS_STATICS, PM_FOLDS_ANY, PM_FOLDS_AND_DROPS_STATICS };
enum pm_folding pm_elf_folding(const struct pm_elf *elf);

// The global variable at an address that the file states, or NULL.
const char *pm_elf_variable(struct pm_elf *elf, uint64_t address);

// Any of the texts may be NULL. `file` may be relative to `folder`.
struct pm_place {
    const char *function, *folder, *file;
    uint32_t line;
};

// Where in the source an address is: in each inlined function, innermost first, and last in the one
// that has the symbol. They last until the next call.
size_t pm_elf_places(struct pm_elf *elf, uint64_t address, const struct pm_place **places);
// Whether those lack the inlined functions, for want of a .dwo file.
bool pm_elf_lacks_split_unit(struct pm_elf *elf, uint64_t address);

// A unit whose other half is in a .dwo file. Either text may be NULL.
struct pm_skeleton {
    uint64_t id;
    const char *folder, *file;
};

// Lists them. They last until the next call.
size_t pm_elf_skeletons(struct pm_elf *elf, const struct pm_skeleton **found);

// Writes how to unwind from each site, and returns the size. `to` has PM_RULE_SIZE for each.
enum { PM_RULE_SIZE = 164 };
size_t pm_elf_rules(struct pm_elf *elf, const uint64_t *sites, size_t count, uint8_t *to);

// Writes rules for generated code, whose sites are addresses. The file holds the process's memory
// at the same offsets, from PM_CODE_BEFORE before each site to PM_CODE_AFTER after it.
size_t pm_generated_rules(int fd, const uint64_t *sites, size_t count, uint8_t *to);

// PM_EVERYTHING has return types too, and Rust's hashes.
enum pm_detail { PM_BARE, PM_PARAMETERS, PM_EVERYTHING };
// Demangles a name, or returns NULL if libiberty cannot. The result lasts until the next call.
const char *pm_demangle(const char *name, enum pm_detail detail);
bool pm_is_deleting_destructor(const char *name);
